//! Reads many blocks at once: neighbours in one call, and the calls on several threads.
//!
//! The caller reads too, and idle readers join it. So a single block needs no other thread, and a
//! short list never waits behind a long one.

use std::{
    mem,
    sync::{Arc, Weak, mpsc::Receiver},
    vec,
};

use parking_lot::{Condvar, Mutex};

use super::disk::{Disk, Drives};
use crate::{
    BlockId,
    dram::Room,
    nvme::{Place, Record},
};

/// Merging further would leave the other threads idle, and nothing to check during a read.
const MOST_RUN_BYTES: usize = 1 << 20;
/// For each drive. With more, a block leaves the CPU's cache before its checksum is taken.
const BYTES_IN_FLIGHT: usize = 8 << 20;

/// A block to read, and memory for it.
pub(super) struct Claim {
    /// Its position in the caller's list.
    pub position: usize,
    pub id: BlockId,
    pub place: Place,
    pub room: Room,
}

/// A finished read. It has the block's record if the block came back intact.
pub(super) type Loaded = (Claim, Option<Record>);

/// Reads that are waited for together.
pub(super) struct Errand {
    blocks: usize,
    /// Each holds blocks that lie back to back.
    runs: Mutex<vec::IntoIter<Vec<Claim>>>,
    loaded: Mutex<Vec<Loaded>>,
    progress: Condvar,
}

impl Disk {
    /// Sets idle readers to work.
    pub fn begin_reads(&self, claims: Vec<Claim>) -> Arc<Errand> {
        let bytes: usize = claims.iter().map(|claim| claim.place.block_bytes).sum();
        let (blocks, runs) = (claims.len(), into_runs(claims));
        let in_flight = BYTES_IN_FLIGHT * self.drives.count() * runs.len() / bytes.max(1);
        let helpers = if runs.len() > 1 { in_flight.clamp(2, runs.len()) } else { 0 };
        let errand = Arc::new(Errand {
            blocks,
            runs: Mutex::new(runs.into_iter()),
            loaded: Mutex::default(),
            progress: Condvar::new(),
        });
        self.call_readers(&errand, helpers);
        errand
    }

    /// Reads what they have not, and returns the claims by position.
    pub fn end_reads(&self, errand: &Errand) -> Vec<Loaded> {
        self.drives.run(errand);
        let mut loaded = errand.loaded.lock();
        errand.progress.wait_while(&mut loaded, |loaded| loaded.len() < errand.blocks);
        loaded.sort_unstable_by_key(|(claim, _)| claim.position);
        mem::take(&mut loaded)
    }
}

impl Drives {
    /// The life of a reader.
    pub fn answer_calls(&self, calls: &Mutex<Receiver<Weak<Errand>>>) {
        let next = || calls.lock().recv();
        while let Ok(call) = next() {
            if let Some(errand) = call.upgrade() {
                self.run(&errand);
            }
        }
    }

    fn run(&self, errand: &Errand) {
        let next = || errand.runs.lock().next();
        let mut loaded = Vec::new();
        while let Some(mut run) = next() {
            let drive = &self[run[0].place.drive];
            let blocks = run.iter_mut().map(|claim| (claim.id, claim.place, &mut claim.room.frame));
            let records = drive.read(&mut blocks.collect::<Vec<_>>());
            loaded.extend(run.into_iter().zip(records));
        }
        errand.loaded.lock().append(&mut loaded);
        errand.progress.notify_one();
    }
}

/// In the order in which they were asked for, which passes from drive to drive.
fn into_runs(mut claims: Vec<Claim>) -> Vec<Vec<Claim>> {
    claims.sort_unstable_by_key(|claim| (claim.place.drive, claim.place.page));
    let mut runs: Vec<Vec<Claim>> = Vec::new();
    let mut run_bytes = 0;
    for claim in claims {
        let bytes = claim.room.frame.padded().len();
        run_bytes += bytes;
        let adjoins =
            |run: &[Claim]| run.last().is_some_and(|last| last.place.adjoins(&claim.place));
        match runs.last_mut() {
            Some(run) if run_bytes <= MOST_RUN_BYTES && adjoins(run) => run.push(claim),
            _ => {
                runs.push(vec![claim]);
                run_bytes = bytes;
            }
        }
    }
    runs.sort_by_key(|run| run[0].position);
    runs
}
