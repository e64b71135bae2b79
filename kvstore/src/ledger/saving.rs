//! What write-behind does next. Each job is planned and ended under the lock, and run outside it.

use std::sync::Arc;

use super::Ledger;
use crate::{
    BlockId, Departure,
    dram::Block,
    nvme::{Growth, Place, Record, Refusal},
};

/// Bounds the time that planning holds the lock.
const MOST_BLOCKS: usize = 128;

pub(crate) enum Job {
    Grow(Growth),
    /// Empty if the blocks at the front of the queue were not worth writing.
    Write(Vec<Save>),
    /// Removals that no write to this drive has taken along.
    Commit {
        drive: usize,
    },
}

/// A block on its way to disk. Its memory and its place are held until [`Ledger::end_save`].
pub(crate) struct Save {
    pub block: Arc<Block>,
    pub place: Place,
    pub used_at: u64,
    /// So one on disk may cover it, or be covered by it.
    pub has_siblings: bool,
}

impl Save {
    /// It may take the checksum, so it is not called under the lock.
    pub fn record(&self) -> Record {
        Record {
            page: self.place.page,
            key: self.block.key.clone(),
            block_bytes: self.place.block_bytes as u32,
            checksum: self.block.checksum(),
            used_at: self.used_at,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Written {
        covers: Option<BlockId>,
    },
    /// The block was not written, because a longer sibling is on disk.
    Covered,
    Failed,
}

impl Ledger {
    /// Whether write-behind has nothing left to do.
    pub fn is_durable(&self) -> bool {
        self.dram.is_all_saved() && self.nvme.as_ref().is_none_or(|nvme| nvme.is_committed())
    }

    /// A batch that ends with the block that reaches `most_bytes`, or what must be done before one.
    /// `None` if nothing can be done until a job ends or a block arrives.
    pub fn begin_saves(&mut self, most_bytes: usize) -> Option<Job> {
        let nvme = self.nvme.as_mut()?;
        let (mut saves, mut bytes, mut taken) = (Vec::new(), 0, 0);
        while taken < MOST_BLOCKS
            && bytes < most_bytes
            && let Some(block) = self.dram.next_unsaved()
        {
            let key = &block.key;
            // Parents go first, so one that is in DRAM alone was refused.
            let in_dram = self.dram.catalog.tree();
            let parent = in_dram.find(&key.id()).and_then(|handle| in_dram.parent(handle));
            let was_refused = |id| in_dram.find(&id).is_some() && nvme.tree().find(&id).is_none();
            let reserved = if parent.is_some_and(was_refused) || self.dram.catalog.has_longer(key) {
                Err(Refusal::Pointless)
            } else {
                nvme.reserve(key, block.frame.block().len())
            };
            match reserved {
                Ok((place, used_at)) => {
                    self.dram.begin_save(&block);
                    if self.dram.is_in_use(&key.id()) {
                        nvme.hold(&key.id());
                    }
                    bytes += place.block_bytes;
                    let has_siblings =
                        key.has_tokens() && nvme.tree().children(&key.link().parent) > 1;
                    saves.push(Save { block, place, used_at, has_siblings });
                }
                Err(Refusal::Pointless) => self.dram.skip_save(block),
                Err(Refusal::Grow(growth)) if taken == 0 => {
                    nvme.begin_growth(growth);
                    return Some(Job::Grow(growth));
                }
                Err(Refusal::Grow(_) | Refusal::Busy) => break,
            }
            taken += 1;
        }
        (taken > 0).then(|| {
            nvme.end_batch();
            Job::Write(saves)
        })
    }

    /// Lists the block on disk or, if its write failed, queues it again.
    pub fn end_save(&mut self, save: Save, outcome: Outcome) {
        let id = save.block.key.id();
        self.dram.end_save(save.block);
        let Some(nvme) = &mut self.nvme else { return };
        match outcome {
            Outcome::Written { covers } => {
                nvme.confirm(&id);
                covers.iter().for_each(|covered| nvme.discard(covered, Departure::Superseded));
            }
            Outcome::Covered => nvme.abandon(&id),
            Outcome::Failed => {
                nvme.abandon(&id);
                self.dram.mark_unsaved(&id);
            }
        }
    }
}
