//! The pool's whole state, as a synchronous machine with no I/O and no clock.
//!
//! It keeps the two tiers in step: a block in use is kept on disk, and is queued for write-behind
//! if it is not there.

mod saving;

use std::iter;

pub(crate) use saving::{Job, Outcome, Save};
use smallvec::SmallVec;

use crate::{
    BlockId, BlockKey, Checksum, Tier, Writer,
    dram::{DramTier, Hold, Purpose, Room},
    nvme::NvmeTier,
};

const PREFETCHED_IDS: usize = 128;

/// Where a published block's bytes came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The engine, or another process.
    New,
    Restored(Purpose),
}

pub(crate) struct Ledger {
    pub dram: DramTier,
    pub nvme: Option<NvmeTier>,
}

impl Ledger {
    /// Makes a block visible, and pins it.
    pub fn publish(
        &mut self,
        room: Room,
        key: BlockKey,
        checksum: Option<Checksum>,
        origin: Origin,
    ) -> Hold {
        let id = key.id();
        if self.dram.insert(room, self.stamped(key, origin), checksum) {
            if origin != Origin::Restored(Purpose::Peek) {
                self.dram.tree_mut().departures.note_return(&id);
            }
            match origin {
                Origin::New if self.nvme.is_some() => self.dram.mark_unsaved(&id),
                Origin::Restored(Purpose::Peek) => self.dram.catalog.chill(&id),
                _ => {}
            }
        }
        let purpose = if let Origin::Restored(purpose) = origin { purpose } else { Purpose::Use };
        self.pin(&id, purpose).expect("the block was just inserted")
    }

    /// A client with no gateway knows of no purge, so its blocks count as written when they arrive.
    fn stamped(&self, key: BlockKey, origin: Origin) -> BlockKey {
        let mut owner = key.owner();
        if origin == Origin::New && owner.writer == Writer::default() {
            let purged = self.dram.catalog.tree().accounts.purged();
            owner.writer.purge_stamp = purged.stamp(owner.tenant, None);
        }
        key.owned_by(owner)
    }

    pub fn pin(&mut self, id: &BlockId, purpose: Purpose) -> Option<Hold> {
        let hold = self.dram.pin(id, purpose)?;
        if purpose == Purpose::Use && self.nvme.as_mut().is_some_and(|nvme| !nvme.hold(id)) {
            self.dram.mark_unsaved(id);
        }
        Some(hold)
    }

    /// Pins the leading run of `ids` that is in DRAM.
    pub fn pin_leading(&mut self, ids: &[BlockId]) -> Vec<Hold> {
        let mut holds = Vec::with_capacity(ids.len());
        for ids in ids.chunks(PREFETCHED_IDS) {
            let tree = self.dram.catalog.tree();
            tree.prefetch(ids);
            self.dram.prefetch(ids.iter().map_while(|id| tree.find(id)));
            self.nvme.iter().for_each(|nvme| nvme.tree().prefetch(ids));
            let wanted = holds.len() + ids.len();
            holds.extend(ids.iter().map_while(|id| self.pin(id, Purpose::Use)));
            if holds.len() < wanted {
                break;
            }
        }
        holds
    }

    pub fn unpin(&mut self, holds: impl IntoIterator<Item = Hold>) {
        let mut holds = holds.into_iter();
        let mut batch = SmallVec::<[Hold; PREFETCHED_IDS]>::new();
        loop {
            batch.extend(holds.by_ref().take(PREFETCHED_IDS));
            if batch.is_empty() {
                return;
            }
            self.dram.prefetch(batch.iter().map(|hold| hold.handle));
            for hold in batch.drain(..) {
                let stored = self.nvme.as_mut().map(|nvme| (nvme, hold.block.key.id()));
                if self.dram.unpin(hold)
                    && let Some((nvme, id)) = stored
                {
                    nvme.release(&id);
                }
            }
        }
    }

    /// The fastest tier that has a block.
    pub fn locate(&self, id: &BlockId) -> Option<Tier> {
        if self.dram.catalog.contains(id) {
            Some(Tier::Dram)
        } else {
            self.is_on_disk(id).then_some(Tier::Nvme)
        }
    }

    /// As [`locate`](Self::locate), but faster in a pool too large for the CPU's caches.
    pub fn locate_many(&self, ids: &[BlockId]) -> Vec<Option<Tier>> {
        let mut tiers = Vec::with_capacity(ids.len());
        for ids in ids.chunks(PREFETCHED_IDS) {
            self.dram.catalog.tree().prefetch(ids);
            self.nvme.iter().for_each(|nvme| nvme.tree().prefetch(ids));
            tiers.extend(ids.iter().map(|id| self.locate(id)));
        }
        tiers
    }

    pub fn is_on_disk(&self, id: &BlockId) -> bool {
        self.nvme.as_ref().is_some_and(|nvme| nvme.contains(id))
    }

    /// The ends of the chains that will leave the pool next. They leave by its lowest tier.
    pub fn coldest(&self, count: usize) -> Vec<BlockId> {
        match &self.nvme {
            Some(nvme) => nvme.tree().coldest(count),
            None => self.dram.catalog.tree().coldest(count),
        }
    }

    /// The ends of the chains that are most worth keeping: those that are whole in DRAM, then those
    /// that end on disk.
    pub fn warmest(&self, count: usize) -> Vec<BlockId> {
        let mut ends = self.dram.catalog.tree().warmest(count);
        if let Some(nvme) = &self.nvme {
            ends.retain(|id| nvme.tree().children(id) == 0);
            let stored = nvme.tree().warmest(count).into_iter();
            ends.extend(stored.filter(|id| !self.dram.catalog.contains(id)));
            ends.truncate(count);
        }
        ends
    }

    /// A block and its ancestors, as far up as the pool has them, root first.
    pub fn chain_to(&self, end: BlockId) -> Vec<BlockId> {
        let (dram, nvme) = (self.dram.catalog.tree(), self.nvme.as_ref().map(NvmeTier::tree));
        let parent = |id: &BlockId| match dram.find(id) {
            Some(handle) => dram.parent(handle),
            None => nvme?.parent(nvme?.find(id)?),
        };
        let ids = iter::successors(Some(end), parent).take_while(|id| self.locate(id).is_some());
        // Neither tier has a cycle, but a client's claims could make one that passes through both.
        let most = dram.len() + nvme.map_or(0, |nvme| nvme.len());
        let mut chain: Vec<_> = ids.take(most).collect();
        chain.reverse();
        chain
    }
}
