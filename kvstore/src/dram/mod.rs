//! The state of the DRAM tier. Each frame is free, being written, pinned or cached:
//!
//! ```text
//! free ──take──▶ writing ──insert──▶ cached ◀──unpin / pin──▶ pinned
//!   ▲──give_back──┘   ▲──────take──────┘
//! ```

pub(crate) mod arena;

use std::{collections::BTreeSet, sync::Arc};

pub(crate) use arena::Frame;

use crate::{
    BlockId, BlockKey, Tier,
    catalog::{Catalog, Standing},
};

pub(crate) struct Resident {
    /// Shared only with pins and with the save in flight.
    frame: Arc<Frame>,
    pins: usize,
}

pub(crate) struct DramTier {
    catalog: Catalog<Resident>,
    free: Vec<Frame>,
    capacity: usize,
    pinned: usize,
    /// By depth, so that a block reaches the disk after its ancestors.
    unsaved: BTreeSet<(u64, BlockId)>,
    saving: Option<BlockId>,
}

impl DramTier {
    pub fn new(mut frames: Vec<Frame>) -> Self {
        // Low addresses are faulted in first, so they are handed out first.
        frames.reverse();
        Self {
            catalog: Catalog::new(Tier::Dram),
            capacity: frames.len(),
            free: frames,
            pinned: 0,
            unsaved: BTreeSet::new(),
            saving: None,
        }
    }

    pub fn catalog(&self) -> &Catalog<Resident> {
        &self.catalog
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn used(&self) -> usize {
        self.capacity - self.free.len()
    }

    /// The frames that no guard holds.
    pub fn available(&self) -> usize {
        self.free.len() + self.catalog.len() - self.pinned
    }

    pub fn is_pinned(&self, id: &BlockId) -> bool {
        self.catalog.get(id).is_some_and(|entry| entry.value.pins > 0)
    }

    /// A free frame, or that of the first victim if its standing is at most `limit`.
    pub fn take(&mut self, limit: Standing) -> Option<Frame> {
        if let Some(frame) = self.free.pop() {
            return Some(frame);
        }
        let victim = self.catalog.victims().next().filter(|rank| rank.standing <= limit)?;
        let entry = self.catalog.remove(&victim.id)?;
        self.unsaved.remove(&save_order(&entry.key));
        Some(Arc::into_inner(entry.value.frame).expect("only held blocks share their frame"))
    }

    pub fn give_back(&mut self, frame: Frame) {
        self.free.push(frame);
    }

    /// Caches `frame` and returns true, unless the block is here already.
    pub fn insert(&mut self, key: &BlockKey, frame: Frame) -> bool {
        if self.catalog.contains(&key.id()) {
            self.give_back(frame);
            return false;
        }
        let resident = Resident { frame: Arc::new(frame), pins: 0 };
        self.catalog.insert(key.clone(), resident, Standing::Spare);
        true
    }

    pub fn pin(&mut self, id: &BlockId) -> Option<Arc<Frame>> {
        let resident = self.catalog.value_mut(id)?;
        resident.pins += 1;
        let frame = resident.frame.clone();
        if resident.pins == 1 {
            self.pinned += 1;
            self.update_standing(id);
        }
        Some(frame)
    }

    /// Takes back what [`pin`](Self::pin) gave.
    pub fn unpin(&mut self, id: &BlockId, frame: Arc<Frame>) {
        drop(frame);
        let resident = self.catalog.value_mut(id).expect("a pinned block is never evicted");
        resident.pins -= 1;
        if resident.pins == 0 {
            self.pinned -= 1;
            self.catalog.touch(id);
            self.update_standing(id);
        }
    }

    /// Queues a block for write-behind, unless it is being saved right now.
    pub fn mark_unsaved(&mut self, id: &BlockId) {
        if let Some(entry) = self.catalog.get(id).filter(|_| self.saving != Some(*id)) {
            self.unsaved.insert(save_order(&entry.key));
            self.update_standing(id);
        }
    }

    pub fn is_all_saved(&self) -> bool {
        self.unsaved.is_empty() && self.saving.is_none()
    }

    /// Holds the next unsaved block until [`end_save`](Self::end_save).
    pub fn begin_save(&mut self) -> Option<(BlockKey, Arc<Frame>)> {
        debug_assert!(self.saving.is_none());
        let (_, id) = self.unsaved.pop_first()?;
        self.saving = Some(id);
        self.update_standing(&id);
        let entry = self.catalog.get(&id).expect("eviction takes a block off the queue");
        Some((entry.key.clone(), entry.value.frame.clone()))
    }

    /// Takes back what [`begin_save`](Self::begin_save) gave.
    pub fn end_save(&mut self, frame: Arc<Frame>) {
        drop(frame);
        if let Some(id) = self.saving.take() {
            self.update_standing(&id);
        }
    }

    fn update_standing(&mut self, id: &BlockId) {
        let Some(entry) = self.catalog.get(id) else { return };
        let standing = if entry.value.pins > 0 || self.saving == Some(*id) {
            Standing::Held
        } else if self.unsaved.contains(&save_order(&entry.key)) {
            Standing::Unsaved
        } else {
            Standing::Spare
        };
        self.catalog.set_standing(id, standing);
    }
}

fn save_order(key: &BlockKey) -> (u64, BlockId) {
    (key.link().depth, key.id())
}
