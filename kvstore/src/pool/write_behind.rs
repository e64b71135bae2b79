//! The thread that copies new blocks to disk, and the only one that writes there.
//!
//! A block's bytes are written before its record. A failed step is tried again for as long as the
//! pool is open, and costs only cache meanwhile.

use std::{io, sync::Arc, time::Duration};

use super::shared::{Shared, State};
use crate::{
    ledger::Save,
    nvme::{Change, Index, Slabs, WriteError},
};

/// How long one write gives way to reads, which are on a request's path.
const YIELD: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_millis(500);

enum Step {
    Commit(Vec<Change>),
    Save(Save),
}

pub(super) struct WriteBehind {
    pub shared: Arc<Shared>,
    pub slabs: Slabs,
    pub index: Index,
    /// The warning is given once: near the limit, room comes and goes with every file.
    pub warned_of_room: bool,
}

impl WriteBehind {
    pub fn run(mut self) {
        let mut failing = false;
        while let Some(step) = self.next_step() {
            let result = match step {
                Step::Commit(changes) => self.commit(&changes),
                Step::Save(save) => self.save(save),
            };
            match &result {
                Err(error) if !failing => {
                    tracing::warn!(%error, "cannot write to the NVMe tier; new blocks stay in DRAM");
                }
                Ok(()) if failing => tracing::info!("writing to the NVMe tier again"),
                _ => {}
            }
            failing = result.is_err();

            let mut state = self.shared.state.lock();
            state.stalled = failing;
            state.failed_writes += u64::from(failing);
            self.shared.progress.notify_all();
            if failing {
                self.shared.work.wait_while_for(&mut state, |state| !state.closing, RETRY_AFTER);
                if state.closing {
                    return;
                }
            }
        }
    }

    /// Waits for something to do. `None` once the pool closes.
    fn next_step(&self) -> Option<Step> {
        let Shared { state, work, progress } = &*self.shared;
        loop {
            let mut state = state.lock();
            work.wait_while(&mut state, |state| state.ledger.is_durable() && !state.closing);
            let changes = state.ledger.nvme.as_ref()?.uncommitted();
            if !changes.is_empty() {
                return Some(Step::Commit(changes.to_vec()));
            }
            if state.closing {
                return None;
            }
            let reads_go_first = |state: &mut State| state.restoring && state.starved == 0;
            work.wait_while_for(&mut state, reads_go_first, YIELD);
            match state.ledger.begin_save() {
                Some(save) => return Some(Step::Save(save)),
                None => drop(progress.notify_all()),
            }
        }
    }

    fn save(&mut self, save: Save) -> io::Result<()> {
        let written = self.slabs.write(&save.key.id(), save.slot, &save.frame);
        self.shared.state.lock().ledger.end_save(save, &written);
        match written {
            Err(WriteError::Failed(error)) => return Err(error),
            Err(WriteError::NoRoom) if !self.warned_of_room => {
                tracing::warn!("the disk is nearly full; the NVMe tier evicts instead of growing");
                self.warned_of_room = true;
            }
            _ => {}
        }
        Ok(())
    }

    fn commit(&mut self, changes: &[Change]) -> io::Result<()> {
        self.index.commit(changes)?;
        if let Some(nvme) = &mut self.shared.state.lock().ledger.nvme {
            nvme.committed(changes.len());
        }
        Ok(())
    }
}
