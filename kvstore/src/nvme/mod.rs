//! The state of the NVMe tier: which block is in which slot, and what the index has yet to learn.
//!
//! Nothing here does I/O, and nothing relies on the files being right: a slot that is stale, torn
//! or reused under a reader fails its checksum.

mod folder;
mod index;
mod record;
mod slabs;

use std::{cmp::Reverse, collections::BTreeSet, mem};

pub(crate) use folder::Folder;
pub(crate) use index::{Change, Index};
pub(crate) use record::{Checksum, Location, Record};
pub(crate) use slabs::{Slabs, Slot, WriteError};

use crate::{
    BlockId, BlockKey, Tier,
    catalog::{Catalog, Position, Standing},
};

pub(crate) struct NvmeTier {
    catalog: Catalog<Location>,
    capacity: u64,
    /// Slots from here on are unused. They go last, so that the files grow only when they must.
    frontier: u64,
    free: BTreeSet<Slot>,
    /// The files could not grow, so the next reservation evicts. The one after tries again.
    cramped: bool,
    next_sequence: u64,
    /// Bounded by the catalog's size: no block is saved while any are waiting.
    uncommitted: Vec<Change>,
}

impl NvmeTier {
    /// Resumes from the index, less what a smaller capacity or a reused slot has made void.
    pub fn new(capacity: u64, mut records: Vec<Record>) -> Self {
        records.sort_by_key(|record| Reverse(record.location.sequence));
        let mut taken = BTreeSet::new();
        let (kept, void): (Vec<_>, Vec<_>) = records.into_iter().partition(|record| {
            record.location.slot.0 < capacity && taken.insert(record.location.slot)
        });
        let frontier = taken.last().map_or(0, |slot| slot.0 + 1);
        let mut tier = Self {
            catalog: Catalog::new(Tier::Nvme),
            capacity,
            frontier,
            free: (0..frontier).map(Slot).filter(|slot| !taken.contains(slot)).collect(),
            cramped: false,
            next_sequence: kept.first().map_or(0, |newest| newest.location.sequence + 1),
            uncommitted: void.iter().map(|record| Change::Delete(record.key.id())).collect(),
        };
        for record in kept.into_iter().rev() {
            tier.catalog.insert(record.key, record.location, Standing::Spare);
        }
        tier
    }

    pub fn catalog(&self) -> &Catalog<Location> {
        &self.catalog
    }

    /// Where to read a block. This counts as a use, so that it is not evicted under the read.
    pub fn locate(&mut self, id: &BlockId) -> Option<Location> {
        self.catalog.touch(id);
        self.catalog.get(id).map(|entry| entry.value)
    }

    /// Keeps a block that is in use in DRAM from being evicted here.
    pub fn hold(&mut self, id: &BlockId) {
        self.catalog.set_standing(id, Standing::Held);
    }

    /// Ends a [`hold`](Self::hold), and counts it as a use.
    pub fn release(&mut self, id: &BlockId) {
        self.catalog.touch(id);
        self.catalog.set_standing(id, Standing::Spare);
    }

    /// Finds a slot for `key`, or `None` if storing it would gain nothing.
    pub fn reserve(&mut self, key: &BlockKey) -> Option<Slot> {
        let cramped = mem::take(&mut self.cramped);
        // The block was computed although it is listed, which is what follows damage to a block
        // before it. This copy may be damaged too, so it is replaced.
        if let Some(slot) = self.remove(&key.id()) {
            return Some(slot);
        }
        let unreachable = key.parent().is_some_and(|parent| !self.catalog.contains(&parent));
        if unreachable || self.catalog.has_longer(key) {
            return None;
        }
        if !cramped && let Some(slot) = self.take_unused() {
            return Some(slot);
        }
        // A chain longer than the tier keeps its head.
        let victim = self.catalog.victims().find(|rank| Some(rank.id) != key.parent())?;
        if matches!(victim.position, Position::Inner { .. }) {
            return None;
        }
        self.remove(&victim.id)
    }

    /// Frees a reserved slot that could not be written.
    pub fn abandon(&mut self, slot: Slot, error: &WriteError) {
        self.free.insert(slot);
        self.cramped = matches!(error, WriteError::NoRoom);
    }

    /// Lists a written block. A partial one that it covers leaves the index in the same commit.
    pub fn insert(&mut self, key: BlockKey, slot: Slot, checksum: Checksum) {
        if let Some(covered) = self.catalog.before(&key).filter(|before| key.covers(before)) {
            self.discard(&covered.id());
        }
        let location = Location { slot, checksum, sequence: self.next_sequence };
        self.next_sequence += 1;
        self.catalog.insert(key.clone(), location, Standing::Spare);
        self.uncommitted.push(Change::Put(Record { key, location }));
    }

    /// Drops a copy that did not read back. Returns false if it was evicted or replaced meanwhile.
    pub fn condemn(&mut self, id: &BlockId, location: Location) -> bool {
        let current = self.catalog.get(id).is_some_and(|entry| entry.value == location);
        if current {
            self.discard(id);
        }
        current
    }

    pub fn uncommitted(&self) -> &[Change] {
        &self.uncommitted
    }

    /// Notes that the index has the first `count` uncommitted changes.
    pub fn committed(&mut self, count: usize) {
        self.uncommitted.drain(..count);
    }

    /// The lowest, which is the likeliest to be inside the files already.
    fn take_unused(&mut self) -> Option<Slot> {
        if self.free.is_empty() && self.frontier < self.capacity {
            self.frontier += 1;
            return Some(Slot(self.frontier - 1));
        }
        self.free.pop_first()
    }

    fn discard(&mut self, id: &BlockId) {
        let slot = self.remove(id);
        self.free.extend(slot);
    }

    fn remove(&mut self, id: &BlockId) -> Option<Slot> {
        let entry = self.catalog.remove(id)?;
        self.uncommitted.push(Change::Delete(*id));
        Some(entry.value.slot)
    }
}
