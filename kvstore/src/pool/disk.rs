//! The life of a pool's NVMe tier. The folders stay locked until the last write has ended.

use std::{
    io,
    ops::Index,
    sync::{Arc, Weak, mpsc},
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;

use super::{readers::Errand, shared::Shared, write_behind::WriteBehind};
use crate::{
    BlockKey, OpenError,
    nvme::{Drive, Neighbours, Record},
};

/// For each drive: enough that it has requests waiting while other blocks are being checked.
const READERS: usize = 32;
const WRITERS: usize = 4;
/// Past this, a caller reads alone.
const MOST_WAITING_CALLS: usize = 4096;

/// What the tier's threads share.
pub(super) struct Drives {
    pub shared: Arc<Shared>,
    drives: Vec<Drive>,
}

impl Drives {
    pub fn count(&self) -> usize {
        self.drives.len()
    }

    /// Adds `records` to a drive's index, after the removals that it has yet to learn.
    pub fn commit(&self, drive: usize, records: &[Record]) -> io::Result<()> {
        let state = &self.shared.state;
        self.drives[drive].commit(
            records,
            || state.lock().nvme().removals(drive).to_vec(),
            |count| state.lock().nvme().committed(drive, count),
        )
    }

    /// On each drive, the readable siblings that sort next to `key`.
    pub fn neighbours(&self, key: &BlockKey) -> impl Iterator<Item = Neighbours> {
        let current = |key: &BlockKey| self.shared.state.lock().ledger.is_on_disk(&key.id());
        self.drives.iter().map(move |drive| drive.neighbours(key, current))
    }
}

impl Index<usize> for Drives {
    type Output = Drive;

    fn index(&self, drive: usize) -> &Drive {
        &self.drives[drive]
    }
}

pub(super) struct Disk {
    pub drives: Arc<Drives>,
    /// Each asks one reader to join an errand. The readers end when it closes.
    calls: Option<mpsc::SyncSender<Weak<Errand>>>,
    threads: Vec<JoinHandle<()>>,
}

impl Disk {
    /// Starts the readers and write-behind.
    pub fn start(shared: Arc<Shared>, drives: Vec<Drive>) -> Result<Self, OpenError> {
        let count = drives.len();
        let drives = Arc::new(Drives { shared, drives });
        let (calls, queue) = mpsc::sync_channel(MOST_WAITING_CALLS);
        let mut disk = Self { drives: drives.clone(), calls: Some(calls), threads: Vec::new() };
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..READERS * count {
            let (drives, queue) = (drives.clone(), queue.clone());
            disk.spawn("kv-read", move || drives.answer_calls(&queue))?;
        }
        let write_behind = Arc::new(WriteBehind::new(drives));
        for _ in 0..WRITERS * count {
            let write_behind = write_behind.clone();
            disk.spawn("kv-write-behind", move || write_behind.run())?;
        }
        Ok(disk)
    }

    /// Asks up to `count` readers to join `errand` once they are free.
    pub fn call_readers(&self, errand: &Arc<Errand>, count: usize) {
        let Some(calls) = &self.calls else { return };
        for _ in 0..count.min(READERS * self.drives.count()) {
            let _ = calls.try_send(Arc::downgrade(errand));
        }
    }

    fn spawn(&mut self, name: &str, run: impl FnOnce() + Send + 'static) -> Result<(), OpenError> {
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        self.threads.push(thread.map_err(OpenError::Thread)?);
        Ok(())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.calls = None;
        self.drives.shared.state.lock().closing = true;
        self.drives.shared.work.notify_all();
        self.drives.shared.closed.notify_all();
        for thread in self.threads.drain(..) {
            if thread.join().is_err() {
                tracing::error!("a thread of the NVMe tier panicked");
            }
        }
    }
}
