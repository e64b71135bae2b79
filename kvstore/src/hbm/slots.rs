//! The state of the HBM tier, as a synchronous machine. Each slot is free, being written, pinned or
//! cached:
//!
//! ```text
//! free ──take──▶ writing ──insert──▶ cached ◀──let_go / hold──▶ pinned
//!   ▲──give_back──┘   ▲──────take──────┘
//! ```
//!
//! A block that is only being copied down counts as cached, yet is not evicted until the copy ends.

use std::collections::BTreeSet;

use crate::{
    BlockId, BlockKey, Departure, Tier,
    catalog::{Catalog, Entry, Footprint, Standing, Tree},
};

/// An index into the slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot(pub usize);

/// Why a block is held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    /// For a user, for any length of time.
    Pin,
    /// For a copy to DRAM, which ends soon and counts as no use.
    Copy,
}

pub(crate) struct Resident {
    slot: Slot,
    /// By [`Hold`].
    holds: [usize; 2],
    is_unsaved: bool,
    slot_bytes: u32,
}

impl Footprint for Resident {
    fn bytes(&self) -> u64 {
        self.slot_bytes.into()
    }
}

pub(crate) struct Slots {
    pub catalog: Catalog<Resident>,
    capacity: usize,
    slot_bytes: u32,
    free: Vec<Slot>,
    pinned: usize,
    copying: usize,
    /// Blocks that may be on no lower tier. By depth, so that a block follows its ancestors.
    unsaved: BTreeSet<(u64, BlockId)>,
}

impl Slots {
    pub(super) fn new(capacity: usize, slot_bytes: usize) -> Self {
        Self {
            catalog: Catalog::new(Tier::Hbm),
            capacity,
            slot_bytes: slot_bytes as u32,
            free: (0..capacity).rev().map(Slot).collect(),
            pinned: 0,
            copying: 0,
            unsaved: BTreeSet::new(),
        }
    }

    pub(super) fn used(&self) -> usize {
        self.capacity - self.free.len()
    }

    /// The slots that are neither being written nor pinned.
    pub(super) fn available(&self) -> usize {
        self.free.len() + self.catalog.tree().len() - self.pinned
    }

    /// A free slot, or that of the first victim if its standing is at most `limit`.
    pub(super) fn take(&mut self, limit: Standing) -> Option<Slot> {
        self.free.pop().or_else(|| self.evict(limit))
    }

    pub(super) fn evict(&mut self, limit: Standing) -> Option<Slot> {
        let tree = self.catalog.tree();
        let victim = tree.victims().next().filter(|victim| victim.standing <= limit)?;
        self.forget(&tree.id(victim.handle), Departure::Evicted)
    }

    pub fn tree_mut(&mut self) -> &mut Tree<Entry<Resident>> {
        self.catalog.tree_mut()
    }

    /// Drops a block, unless it is held.
    pub fn discard(&mut self, id: &BlockId, why: Departure) {
        if self.catalog.get(id).is_some_and(|entry| entry.value.holds == [0; 2]) {
            let slot = self.forget(id, why);
            self.free.extend(slot);
        }
    }

    fn forget(&mut self, id: &BlockId, why: Departure) -> Option<Slot> {
        let entry = self.catalog.remove(id, why)?;
        self.unsaved.remove(&save_order(&entry.key));
        Some(entry.value.slot)
    }

    pub(super) fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    /// Caches `slot` and returns true, unless the block is here already.
    pub(super) fn insert(&mut self, key: BlockKey, slot: Slot) -> bool {
        if self.catalog.contains(&key.id()) {
            self.give_back(slot);
            return false;
        }
        let resident =
            Resident { slot, holds: [0; 2], is_unsaved: false, slot_bytes: self.slot_bytes };
        self.tree_mut().departures.note_return(&key.id());
        self.catalog.insert(key, resident, Standing::Spare);
        true
    }

    pub(super) fn hold(&mut self, id: &BlockId, hold: Hold) -> Option<(BlockKey, Slot)> {
        self.change(id, |resident| resident.holds[hold as usize] += 1);
        self.catalog.get(id).map(|entry| (entry.key.clone(), entry.value.slot))
    }

    pub(super) fn let_go(&mut self, id: &BlockId, hold: Hold) {
        if hold == Hold::Pin {
            self.catalog.touch(id);
        }
        self.change(id, |resident| resident.holds[hold as usize] -= 1);
    }

    /// Queues a block for write-through.
    pub(super) fn mark_unsaved(&mut self, key: &BlockKey) {
        if self.catalog.contains(&key.id()) {
            self.unsaved.insert(save_order(key));
            self.change(&key.id(), |resident| resident.is_unsaved = true);
        }
    }

    pub(super) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn is_all_saved(&self) -> bool {
        self.unsaved.is_empty() && self.copying == 0
    }

    /// Takes the next block off the queue, held for a copy.
    pub(super) fn begin_save(&mut self) -> Option<(BlockKey, Slot)> {
        let (_, id) = self.unsaved.pop_first()?;
        let held = self.hold(&id, Hold::Copy);
        self.change(&id, |resident| resident.is_unsaved = false);
        held
    }

    /// The one place where counts and standings follow a block's state.
    fn change(&mut self, id: &BlockId, change: impl FnOnce(&mut Resident)) {
        let Some(resident) = self.catalog.value_mut(id) else { return };
        let is_held = |resident: &Resident| resident.holds.map(|count| usize::from(count > 0));
        let [was_pinned, was_copying] = is_held(resident);
        change(resident);
        let [is_pinned, is_copying] = is_held(resident);
        self.pinned = self.pinned + is_pinned - was_pinned;
        self.copying = self.copying + is_copying - was_copying;
        let standing = match (is_pinned + is_copying, resident.is_unsaved) {
            (0, false) => Standing::Spare,
            (0, true) => Standing::Unsaved,
            _ => Standing::Held,
        };
        self.catalog.set_standing(id, standing);
    }
}

fn save_order(key: &BlockKey) -> (u64, BlockId) {
    (key.link().depth, key.id())
}
