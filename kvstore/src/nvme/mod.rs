//! The state of the NVMe tier: which block is where, and what the indexes have yet to learn. Keys
//! and checksums stay in the indexes, so that a block costs little memory.
//!
//! ```text
//! reserve ──▶ writing ──confirm──▶ stored ◀──end_read / begin_read──▶ reading
//! ```
//!
//! Nothing here does I/O, and nothing relies on the files being right: a copy that is stale or torn
//! fails its checksum.

mod drive;
mod folder;
#[cfg_attr(not(feature = "nvme"), path = "absent.rs")]
mod index;
mod record;
mod reserve;
mod slab_file;

use std::ops::Range;

pub(crate) use drive::{Drive, Neighbours};
pub(crate) use record::{Record, Removal, Summary};
pub(crate) use reserve::{Growth, Refusal};

use crate::{
    BlockEvent, BlockId, Departure, Tier, TierUsage,
    catalog::{Footprint, Standing, Tree},
    journal::Journal,
    slab::Handle,
    space::{Extent, Pages, Space, Trend, bytes_of, pages_for},
};

/// The most folders in one tier.
pub(crate) const MOST_DRIVES: usize = 64;

/// Where one copy of a block is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub drive: usize,
    pub page: Pages,
    pub block_bytes: usize,
}

impl Place {
    /// Whether one transfer can cover this block and `next`.
    pub fn adjoins(&self, next: &Self) -> bool {
        self.drive == next.drive && self.end() == next.page
    }

    /// The page after its last.
    pub fn end(&self) -> Pages {
        self.page + pages_for(self.block_bytes)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Writing,
    Stored,
    Reading,
}

pub(crate) struct Stored {
    extent: Extent,
    block_bytes: u32,
    drive: u8,
    phase: Phase,
    has_tokens: bool,
    /// The block is in use in DRAM, which keeps it here too.
    in_use: bool,
}

impl Footprint for Stored {
    fn bytes(&self) -> u64 {
        bytes_of(pages_for(self.block_bytes as usize))
    }
}

/// One drive's part of the tier.
#[derive(Default)]
struct Share {
    /// The space that the drive's file covers so far.
    space: Space,
    /// Bounded by the number of blocks: no record is added without clearing these.
    removals: Vec<Removal>,
    growing: bool,
    /// The file could not grow, so the next batch evicts. The one after tries again.
    cramped: bool,
    /// A write has just failed.
    resting: bool,
}

pub(crate) struct NvmeTier {
    tree: Tree<Stored>,
    pub journal: Journal,
    shares: Vec<Share>,
    capacity_bytes: u64,
    /// The capacity of each drive.
    share_pages: Pages,
    trend: Trend,
    /// The drive that is offered the next batch first.
    turn: usize,
    writing: usize,
}

impl NvmeTier {
    pub fn new(capacity_bytes: u64, share_pages: Pages, drives: usize) -> Self {
        Self {
            tree: Tree::new(),
            journal: Journal::default(),
            shares: (0..drives).map(|_| Share::default()).collect(),
            capacity_bytes,
            share_pages,
            trend: Trend::default(),
            turn: 0,
            writing: 0,
        }
    }

    /// Takes the next of a drive's records, which come in address order. One that lies outside the
    /// file, overlaps another or repeats an id is void.
    pub fn resume(&mut self, drive: usize, file_pages: Pages, record: Summary) {
        let Summary { page, id, attachment, owner, block_bytes, has_tokens, used_at } = record;
        let share = &mut self.shares[drive];
        let end = page.checked_add(pages_for(block_bytes as usize));
        let fits = |end: &Pages| page >= share.space.pages() && *end <= file_pages;
        let Some(end) = end.filter(fits).filter(|_| self.tree.find(&id).is_none()) else {
            return share.removals.push(Removal { page, has_tokens });
        };
        share.space.grow_to(page);
        let (extent, phase) = (share.space.append(end), Phase::Stored);
        let copy =
            Stored { extent, block_bytes, drive: drive as u8, phase, has_tokens, in_use: false };
        let handle = self.tree.insert(id, attachment, owner, copy, Standing::Spare);
        self.tree.date(handle, used_at);
        share.space.assign(extent, handle);
    }

    pub fn tree(&self) -> &Tree<Stored> {
        &self.tree
    }

    pub fn tree_mut(&mut self) -> &mut Tree<Stored> {
        &mut self.tree
    }

    pub fn usage(&self) -> TierUsage {
        let used_bytes = self.shares.iter().map(|share| bytes_of(share.space.used())).sum();
        TierUsage {
            tier: Tier::Nvme,
            capacity_bytes: self.capacity_bytes,
            used_bytes,
            pinned_bytes: 0,
        }
    }

    /// Whether the block can be read.
    pub fn contains(&self, id: &BlockId) -> bool {
        self.tree.get(id).is_some_and(|copy| copy.phase != Phase::Writing)
    }

    pub fn is_being_read(&self, id: &BlockId) -> bool {
        self.tree.get(id).is_some_and(|copy| copy.phase == Phase::Reading)
    }

    /// The events that would fill an empty tier with a slice of [`Tree::places`].
    pub fn snapshot(&self, places: Range<usize>) -> impl Iterator<Item = BlockEvent> {
        let readable = self.tree.scan(places).filter(|(_, copy)| copy.phase != Phase::Writing);
        readable.map(|(id, _)| BlockEvent { id, tier: Tier::Nvme, removed: false })
    }

    /// Keeps a block that is in use in DRAM from being evicted here. False if it is not here, nor on
    /// its way.
    pub fn hold(&mut self, id: &BlockId) -> bool {
        let handle = self.tree.find(id);
        handle.inspect(|&handle| self.update(handle, |copy| copy.in_use = true)).is_some()
    }

    /// Ends a [`hold`](Self::hold), and counts it as a use.
    pub fn release(&mut self, id: &BlockId) {
        if let Some(handle) = self.tree.find(id) {
            self.tree.touch(handle);
            self.update(handle, |copy| copy.in_use = false);
        }
    }

    /// Where to read a block that nobody is reading. It stays there until [`end_read`](Self::end_read).
    pub fn begin_read(&mut self, id: &BlockId) -> Option<Place> {
        let handle = self.find_stored(id)?;
        self.update(handle, |copy| copy.phase = Phase::Reading);
        Some(self.place(handle))
    }

    pub fn end_read(&mut self, id: &BlockId) {
        let handle = self.tree.find(id).expect("a block is not evicted under a read");
        self.update(handle, |copy| copy.phase = Phase::Stored);
    }

    /// Drops a block, unless it is being read or written.
    pub fn discard(&mut self, id: &BlockId, why: Departure) {
        if let Some(handle) = self.find_stored(id) {
            let Place { drive, page, .. } = self.place(handle);
            let copy = self.forget(handle, page, why);
            self.shares[drive].space.give_back(copy.extent);
        }
    }

    /// What a drive's index has yet to learn.
    pub fn removals(&self, drive: usize) -> &[Removal] {
        &self.shares[drive].removals
    }

    /// Notes that the index has the first `count` of those.
    pub fn committed(&mut self, drive: usize, count: usize) {
        self.shares[drive].removals.drain(..count);
    }

    pub fn is_committed(&self) -> bool {
        self.shares.iter().all(|share| share.removals.is_empty())
    }

    /// A drive that has removals to commit, and may be tried now.
    pub fn drive_to_commit(&self) -> Option<usize> {
        self.shares.iter().position(|share| !share.resting && !share.removals.is_empty())
    }

    fn find_stored(&self, id: &BlockId) -> Option<Handle> {
        self.tree.find(id).filter(|&handle| self.tree.value(handle).phase == Phase::Stored)
    }

    fn place(&self, handle: Handle) -> Place {
        let copy = self.tree.value(handle);
        let drive = usize::from(copy.drive);
        let page = self.shares[drive].space.range(copy.extent).start;
        Place { drive, page, block_bytes: copy.block_bytes as usize }
    }

    fn update(&mut self, handle: Handle, change: impl FnOnce(&mut Stored)) {
        let copy = self.tree.value_mut(handle);
        change(copy);
        let is_idle = copy.phase == Phase::Stored && !copy.in_use;
        self.tree.set_standing(handle, if is_idle { Standing::Spare } else { Standing::Held });
    }

    /// Removes a stored block from everything but its drive's space.
    fn forget(&mut self, handle: Handle, page: Pages, why: Departure) -> Stored {
        self.journal.push(BlockEvent { id: self.tree.id(handle), tier: Tier::Nvme, removed: true });
        let copy = self.tree.remove(handle, Some(why));
        let removal = Removal { page, has_tokens: copy.has_tokens };
        self.shares[usize::from(copy.drive)].removals.push(removal);
        copy
    }
}
