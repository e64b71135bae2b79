//! The threads that copy new blocks to disk, a batch at a time. Nothing else writes there.
//!
//! A block's bytes are written before its record, and it is listed after both. A failed job is tried
//! again for as long as the pool is open, and costs only cache meanwhile.

use std::{
    io::{self, IoSlice},
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use super::{disk::Drives, shared::State};
use crate::{
    BlockId,
    ledger::{Job, Outcome, Save},
    nvme::Growth,
    space::{bytes_of, pages_for},
};

const BATCH_BYTES: usize = 4 << 20;
/// How long one batch gives way to reads, which are on a request's path.
const YIELD: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// How a job went on each drive that it touched.
type Results = Vec<(usize, io::Result<()>)>;

pub(super) struct WriteBehind {
    drives: Arc<Drives>,
    failing: Vec<AtomicBool>,
    /// Near the limit, room comes and goes with every file on the disk.
    room_warning: Once,
}

impl WriteBehind {
    pub fn new(drives: Arc<Drives>) -> Self {
        let failing = (0..drives.count()).map(|_| AtomicBool::new(false)).collect();
        Self { drives, failing, room_warning: Once::new() }
    }

    pub fn run(&self) {
        while let Some(job) = self.next_job() {
            let results = match job {
                Job::Grow(growth) => vec![(growth.drive, self.grow(growth))],
                Job::Write(saves) => self.save(saves),
                Job::Commit { drive } => vec![(drive, self.drives.commit(drive, &[]))],
            };
            self.end_job(&results);
        }
    }

    /// Waits for something to do. `None` once the pool closes.
    fn next_job(&self) -> Option<Job> {
        let shared = &self.drives.shared;
        let mut state = shared.state.lock();
        let mut yield_ends = None;
        loop {
            let now = Instant::now();
            let mut resume_at = state.pacer.as_ref().and_then(|pacer| pacer.blocked_until(now));
            if state.ledger.dram.has_unsaved() && state.restoring > 0 && state.starved == 0 {
                let end = *yield_ends.get_or_insert(now + YIELD);
                resume_at = resume_at.max((end > now).then_some(end));
            }
            let may_write = resume_at.is_none() && !state.closing;
            if let Some(job) = plan(&mut state, may_write, now) {
                state.running_jobs += 1;
                shared.offer_work(&state);
                return Some(job);
            }
            match resume_at {
                _ if state.closing => return None,
                Some(time) => drop(shared.work.wait_until(&mut state, time)),
                None => shared.work.wait(&mut state),
            }
        }
    }

    /// A drive that failed rests, and this thread with it.
    fn end_job(&self, results: &Results) {
        for (drive, result) in results {
            match (result, self.failing[*drive].swap(result.is_err(), Ordering::Relaxed)) {
                (Err(error), false) => {
                    tracing::warn!(%error, drive, "cannot write to an NVMe drive")
                }
                (Ok(()), true) => tracing::info!(drive, "writing to an NVMe drive again"),
                _ => {}
            }
        }
        let failed =
            || results.iter().filter(|(_, result)| result.is_err()).map(|(drive, _)| *drive);
        let shared = &self.drives.shared;
        let mut state = shared.state.lock();
        state.running_jobs -= 1;
        state.stalled = failed().next().is_some();
        shared.progress.notify_all();
        if state.stalled {
            state.failed_writes += 1;
            failed().for_each(|drive| state.nvme().set_resting(drive, true));
            shared.offer_work(&state);
            shared.closed.wait_while_for(&mut state, |state| !state.closing, RETRY_AFTER);
            let closing = state.closing;
            failed().for_each(|drive| state.nvme().set_resting(drive, closing));
        }
    }

    fn grow(&self, growth: Growth) -> io::Result<()> {
        let Growth { drive, from, needed, wanted } = growth;
        let mut grown = [wanted, needed].into_iter().filter_map(|pages| {
            self.drives[drive].slab.grow(from, pages).map(|grew| grew.then_some(pages)).transpose()
        });
        let grown = grown.next().transpose();
        if let Ok(None) = grown {
            let warn =
                || tracing::warn!("a disk is nearly full; the NVMe tier evicts instead of growing");
            self.room_warning.call_once(warn);
        }
        // An error is not a lack of room: the next try should grow the file, not evict.
        let file_pages = *grown.as_ref().unwrap_or(&Some(from));
        self.drives.shared.state.lock().nvme().end_growth(drive, file_pages);
        grown.map(drop)
    }

    fn save(&self, saves: Vec<Save>) -> Results {
        let mut saves: Vec<_> = saves.into_iter().map(|save| (self.weigh(&save), save)).collect();
        let mut wanted: Vec<_> = saves
            .iter()
            .filter(|(outcome, _)| *outcome != Outcome::Covered)
            .map(|(_, save)| save)
            .collect();
        wanted.sort_unstable_by_key(|save| (save.place.drive, save.place.page));
        let by_drive = wanted.chunk_by(|one, next| one.place.drive == next.place.drive);
        let results: Results =
            by_drive.map(|saves| (saves[0].place.drive, self.write(saves))).collect();

        for (drive, _) in results.iter().filter(|(_, result)| result.is_err()) {
            let failed = saves.iter_mut().filter(|(_, save)| save.place.drive == *drive);
            failed.for_each(|(outcome, _)| *outcome = Outcome::Failed);
        }
        let ledger = &mut self.drives.shared.state.lock().ledger;
        saves.into_iter().for_each(|(outcome, save)| ledger.end_save(save, outcome));
        results
    }

    /// What will come of a save if nothing fails. The disk keeps only the longest copy of a tail.
    fn weigh(&self, save: &Save) -> Outcome {
        let key = &save.block.key;
        let mut covers: Option<BlockId> = None;
        for pair in save.has_siblings.then(|| self.drives.neighbours(key)).into_iter().flatten() {
            if pair.after.is_some_and(|after| after.covers(key)) {
                return Outcome::Covered;
            }
            covers = covers.or(pair.before.filter(|before| key.covers(before)).map(|key| key.id()));
        }
        Outcome::Written { covers }
    }

    /// Takes the saves of one drive, in address order.
    fn write(&self, saves: &[&Save]) -> io::Result<()> {
        let drive = saves[0].place.drive;
        let records: Vec<_> = saves.iter().map(|save| save.record()).collect();
        for run in saves.chunk_by(|one, next| one.place.adjoins(&next.place)) {
            let blocks = run.iter().map(|save| IoSlice::new(save.block.frame.padded()));
            self.drives[drive].slab.write(run[0].place.page, &mut blocks.collect::<Vec<_>>())?;
        }
        self.drives.commit(drive, &records)
    }
}

fn plan(state: &mut State, may_write: bool, now: Instant) -> Option<Job> {
    let most_bytes =
        state.pacer.as_ref().map_or(BATCH_BYTES, |pacer| pacer.batch_bytes().min(BATCH_BYTES));
    let job = may_write.then(|| state.ledger.begin_saves(most_bytes)).flatten();
    if let (Some(Job::Write(saves)), Some(pacer)) = (&job, &mut state.pacer) {
        pacer.charge(
            saves.iter().map(|save| bytes_of(pages_for(save.place.block_bytes))).sum(),
            now,
        );
    }
    // A running write may take the removals along.
    let drive = state.nvme().drive_to_commit().filter(|_| state.running_jobs == 0);
    job.or(drive.map(|drive| Job::Commit { drive }))
}
