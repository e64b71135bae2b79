//! The pool's whole state, as a synchronous machine with no I/O and no clock.
//!
//! It keeps the two tiers in step: a block in use is kept on disk, and is queued for write-behind
//! if it is not there.

use std::sync::Arc;

use crate::{
    BlockId, BlockKey,
    dram::{DramTier, Frame},
    nvme::{Checksum, NvmeTier, Slot, WriteError},
};

/// Where a published block's bytes came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Computed,
    Restored,
}

/// A block on its way to disk. Its frame and its slot are reserved until [`Ledger::end_save`].
pub(crate) struct Save {
    pub key: BlockKey,
    pub frame: Arc<Frame>,
    pub slot: Slot,
}

pub(crate) struct Ledger {
    pub dram: DramTier,
    pub nvme: Option<NvmeTier>,
}

impl Ledger {
    /// Makes a block visible, and pins it.
    pub fn publish(&mut self, key: &BlockKey, frame: Frame, origin: Origin) -> Arc<Frame> {
        let inserted = self.dram.insert(key, frame);
        if inserted && origin == Origin::Computed && self.nvme.is_some() {
            self.dram.mark_unsaved(&key.id());
        }
        self.pin(&key.id()).expect("the block was just inserted")
    }

    pub fn pin(&mut self, id: &BlockId) -> Option<Arc<Frame>> {
        let frame = self.dram.pin(id)?;
        match &mut self.nvme {
            Some(nvme) if nvme.catalog().contains(id) => nvme.hold(id),
            Some(_) => self.dram.mark_unsaved(id),
            None => {}
        }
        Some(frame)
    }

    pub fn unpin(&mut self, id: &BlockId, frame: Arc<Frame>) {
        self.dram.unpin(id, frame);
        if let Some(nvme) = self.nvme.as_mut().filter(|_| !self.dram.is_pinned(id)) {
            nvme.release(id);
        }
    }

    /// Whether write-behind has nothing left to do.
    pub fn is_durable(&self) -> bool {
        let committed = self.nvme.as_ref().is_none_or(|nvme| nvme.uncommitted().is_empty());
        committed && self.dram.is_all_saved()
    }

    /// Takes one block off the queue. `None` if there was none, or it is not worth a write.
    pub fn begin_save(&mut self) -> Option<Save> {
        let nvme = self.nvme.as_mut()?;
        let (key, frame) = self.dram.begin_save()?;
        if !self.dram.catalog().has_longer(&key)
            && let Some(slot) = nvme.reserve(&key)
        {
            return Some(Save { key, frame, slot });
        }
        self.dram.end_save(frame);
        None
    }

    /// Lists the block on disk or, if it was not written, queues it again.
    pub fn end_save(&mut self, save: Save, written: &Result<Checksum, WriteError>) {
        let id = save.key.id();
        self.dram.end_save(save.frame);
        let Some(nvme) = &mut self.nvme else { return };
        match written {
            Ok(checksum) => {
                nvme.insert(save.key, save.slot, *checksum);
                if self.dram.is_pinned(&id) {
                    nvme.hold(&id);
                }
            }
            Err(error) => {
                nvme.abandon(save.slot, error);
                self.dram.mark_unsaved(&id);
            }
        }
    }
}
