//! Finds room on disk for a block: in free space, by growing a file, or by evicting.
//!
//! Drives take turns by the batch, so a batch lies together and a long chain is spread over all of
//! them. Once they are full, a block goes where its victim was.

use super::{NvmeTier, Phase, Place, Stored};
use crate::{
    BlockEvent, BlockId, BlockKey, Departure, Tier,
    catalog::{Position, Standing},
    space::{Extent, Pages, Shape, cheapest_window, pages_for},
};

/// A file grows by this fraction of its capacity, and at most by 256 MiB. Growing stops its I/O.
const GROWTH_DIVISOR: Pages = 32;
const MOST_GROWTH_PAGES: Pages = 65_536;

/// Why a block was given no room.
pub(crate) enum Refusal {
    /// A file should grow first.
    Grow(Growth),
    /// Ask again when a job has ended.
    Busy,
    /// Storing it would gain nothing.
    Pointless,
}

/// A file of `from` pages is to have `wanted`, or at least `needed`.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    pub drive: usize,
    pub from: Pages,
    pub needed: Pages,
    pub wanted: Pages,
}

impl NvmeTier {
    /// Holds room until [`confirm`](Self::confirm) or [`abandon`](Self::abandon). Also returns the time
    /// of use to record.
    pub fn reserve(&mut self, key: &BlockKey, block_bytes: usize) -> Result<(Place, u64), Refusal> {
        if self.shares.iter().all(|share| share.resting) {
            return Err(Refusal::Busy);
        }
        // A block that was computed although it is here is what follows damage to a block before
        // it. This copy may be damaged too, so it is replaced.
        let is_replaced = self.contains(&key.id());
        self.discard(&key.id(), Departure::Superseded);
        let pages = pages_for(block_bytes);
        if self.tree.find(&key.id()).is_some() || pages > self.share_pages {
            return Err(Refusal::Pointless);
        }
        let tier_pages = u64::from(self.share_pages) * self.shares.len() as u64;
        let shape = self.trend.shape(pages, tier_pages);
        let (drive, extent) = match self.take_free(shape)? {
            Some(room) => room,
            None => self.evict(shape, key.parent()).ok_or(if self.writing > 0 {
                Refusal::Busy
            } else {
                Refusal::Pointless
            })?,
        };
        self.trend.record(pages);
        self.writing += 1;
        let copy = Stored {
            extent,
            block_bytes: block_bytes as u32,
            drive: drive as u8,
            phase: Phase::Writing,
            has_tokens: key.has_tokens(),
            in_use: false,
        };
        let attachment = key.link().attachment(key.has_tokens());
        let handle = self.tree.insert(key.id(), attachment, key.owner(), copy, Standing::Held);
        if !is_replaced {
            self.tree.departures.note_return(&key.id());
        }
        self.shares[drive].space.assign(extent, handle);
        Ok((self.place(handle), self.tree.used_at(handle)))
    }

    /// Lists a block whose bytes and record are written.
    pub fn confirm(&mut self, id: &BlockId) {
        let handle = self.tree.find(id).expect("a block is not evicted under a write");
        self.writing -= 1;
        self.update(handle, |copy| copy.phase = Phase::Stored);
        self.journal.push(BlockEvent { id: *id, tier: Tier::Nvme, removed: false });
    }

    /// Frees the room of a block that was not written.
    pub fn abandon(&mut self, id: &BlockId) {
        let handle = self.tree.find(id).expect("a block is not evicted under a write");
        self.writing -= 1;
        let copy = self.tree.remove(handle, None);
        self.shares[usize::from(copy.drive)].space.give_back(copy.extent);
    }

    pub fn end_batch(&mut self) {
        self.turn = (self.turn + 1) % self.shares.len();
        self.shares.iter_mut().for_each(|share| share.cramped = false);
    }

    pub fn begin_growth(&mut self, growth: Growth) {
        self.shares[growth.drive].growing = true;
    }

    /// Notes the length of a drive's file, or with `None` that it could not grow.
    pub fn end_growth(&mut self, drive: usize, file_pages: Option<Pages>) {
        let share = &mut self.shares[drive];
        share.growing = false;
        share.cramped = file_pages.is_none();
        share.space.grow_to(file_pages.unwrap_or(0));
    }

    /// A drive that rests is given no blocks.
    pub fn set_resting(&mut self, drive: usize, resting: bool) {
        self.shares[drive].resting = resting;
    }

    fn take_free(&mut self, shape: Shape) -> Result<Option<(usize, Extent)>, Refusal> {
        for drive in (self.turn..self.shares.len()).chain(0..self.turn) {
            let share = &mut self.shares[drive];
            if share.resting {
                continue;
            }
            if let Some(extent) = share.space.take(shape) {
                return Ok(Some((drive, extent)));
            }
            if share.growing {
                return Err(Refusal::Busy);
            }
            let from = share.space.pages();
            if from < self.share_pages && !share.cramped {
                let step = (self.share_pages / GROWTH_DIVISOR).clamp(1, MOST_GROWTH_PAGES);
                let end = |pages| from.saturating_add(pages).min(self.share_pages);
                let (needed, wanted) = (end(shape.pages), end(step.next_multiple_of(shape.pages)));
                return Err(Refusal::Grow(Growth { drive, from, needed, wanted }));
            }
        }
        Ok(None)
    }

    fn evict(&mut self, shape: Shape, parent: Option<BlockId>) -> Option<(usize, Extent)> {
        // The blocks of a failed drive leave in their turn too, or every search would pass them all.
        loop {
            let first = self.tree.victims().next()?.handle;
            if !self.shares[self.place(first).drive].resting {
                break;
            }
            self.discard(&self.tree.id(first), Departure::Evicted);
        }
        let share = |copy: &Stored| &self.shares[usize::from(copy.drive)];
        // A chain longer than the tier keeps its head.
        let leaves = self.tree.victims().take_while(|rank| rank.position != Position::Inner);
        let victims = leaves.filter(|rank| {
            Some(self.tree.id(rank.handle)) != parent
                && !share(self.tree.value(rank.handle)).resting
        });
        let home = |copy: &Stored| (&share(copy).space, copy.extent);
        let (victim, window) = cheapest_window(&self.tree, victims, home, shape, Standing::Spare)?;
        let drive = self.place(victim).drive;
        let (extent, evicted) = self.shares[drive].space.seize(window);
        for (handle, page) in evicted {
            self.forget(handle, page, Departure::Evicted);
        }
        Some((drive, extent))
    }
}
