//! The pool as its users see it: a thin, thread-safe shell around the ledger.

mod batch;
mod disk;
mod guard;
mod lifecycle;
mod lookup;
mod pacer;
mod readers;
mod restore;
mod shared;
mod tenancy;
mod watch;
mod write_behind;

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use disk::Disk;
pub use guard::{Pinned, Writing};
pub use lookup::{Hit, Prefix};
use pacer::Pacer;
use shared::{Deadline, Shared, State};
pub use watch::{Changes, Watch};

use crate::{
    Arena, BlockId, OpenError, PoolConfig, PoolFull, TierUsage,
    dram::{DramTier, Purpose},
    hbm,
    ledger::Ledger,
    nvme::{Drive, NvmeTier},
};

/// KV blocks in DRAM and, behind that, on NVMe. Clones share one pool.
///
/// Dropping the last clone stops write-behind and releases the folders; [`flush`](Self::flush)
/// first to keep the newest blocks. Guards stay valid after that.
#[derive(Clone)]
pub struct Pool {
    shared: Arc<Shared>,
    disk: Option<Arc<Disk>>,
    config: Arc<PoolConfig>,
    incarnation: u64,
    opened: Instant,
}

impl Pool {
    /// Maps the arena, and resumes from whatever is readable in the NVMe folders.
    pub fn open(config: PoolConfig) -> Result<Self, OpenError> {
        let dram = DramTier::open(&config)?;
        let (drives, nvme) = config.nvme.as_ref().map(Drive::open_all).transpose()?.unzip();
        let write_rate = config.nvme.as_ref().and_then(|nvme| nvme.write_bytes_per_second);
        let pacer = write_rate.map(|rate| Pacer::new(rate, Instant::now()));
        let shared = Arc::new(Shared::new(Ledger { dram, nvme }, pacer));
        let disk = drives.map(|drives| Disk::start(shared.clone(), drives)).transpose()?;
        Ok(Self {
            shared,
            disk: disk.map(Arc::new),
            config: Arc::new(config),
            incarnation: rand::random(),
            opened: Instant::now(),
        })
    }

    /// Takes memory for one of the engine's blocks, with arbitrary contents, evicting if it must.
    ///
    /// If every candidate is still waiting for write-behind, this waits up to 200 ms and then
    /// drops one unsaved. It fails if guards hold all memory but what a stalled disk is still
    /// writing, and in a pool that has no engine.
    pub fn allocate(&self) -> Result<Writing, PoolFull> {
        let block_bytes = self.config.block_bytes.ok_or(PoolFull)?;
        let mut state = self.shared.state.lock();
        let room = self.shared.take_room(&mut state, block_bytes, &mut Deadline::default());
        Ok(Writing::new(&self.shared, room.ok_or(PoolFull)?))
    }

    /// Pins a block, if it is in DRAM.
    pub fn pin(&self, id: &BlockId) -> Option<Pinned> {
        let block = self.shared.update(|ledger| ledger.pin(id, Purpose::Use))?;
        Some(Pinned::new(&self.shared, block))
    }

    /// The size of the engine's blocks, if the pool serves an engine.
    pub fn block_bytes(&self) -> Option<usize> {
        self.config.block_bytes
    }

    /// The capacity of DRAM, as configured.
    pub fn dram_bytes(&self) -> u64 {
        self.config.dram_bytes
    }

    /// How many of the engine's blocks DRAM holds.
    pub fn capacity_blocks(&self) -> usize {
        self.shared.state.lock().ledger.dram.capacity_blocks()
    }

    /// How many more of them can be allocated beside the [`Writing`] and [`Pinned`] guards of now.
    /// It is exact while those are all of the engine's size, and otherwise never too high.
    pub fn available_blocks(&self) -> usize {
        self.shared.state.lock().ledger.dram.available_blocks()
    }

    /// The memory that the blocks are in.
    pub fn arena(&self) -> Arena {
        self.shared.state.lock().ledger.dram.arena().clone()
    }

    /// The size and use of each tier, fastest first.
    pub fn usage(&self) -> Vec<TierUsage> {
        let hbm = self.hbm().get().map(|hbm| hbm.usage());
        let Ledger { dram, nvme } = &self.shared.state.lock().ledger;
        hbm.into_iter().chain([dram.usage()]).chain(nvme.as_ref().map(NvmeTier::usage)).collect()
    }

    /// A number drawn when the pool opened, which tells it from other pools and from its own past.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// A number that grows whenever a block enters or leaves DRAM or NVMe.
    pub fn revision(&self) -> u64 {
        let Ledger { dram, nvme } = &self.shared.state.lock().ledger;
        dram.catalog.journal.count() + nvme.as_ref().map_or(0, |nvme| nvme.journal.count())
    }

    /// Follows which blocks the pool holds.
    pub fn watch(&self) -> Watch {
        Watch::new(self.shared.clone())
    }

    /// Waits until write-behind has caught up, at its bounded rate if it has one, or a write has failed.
    pub fn flush(&self) {
        self.flush_within(Duration::MAX);
    }

    /// As [`flush`](Self::flush), but waits for the disk no longer than `patience`. Returns whether
    /// write-behind has caught up.
    pub fn flush_within(&self, patience: Duration) -> bool {
        self.hbm().get().inspect(|hbm| hbm.flush());
        let mut state = self.shared.state.lock();
        let failed_writes = state.failed_writes;
        let is_behind =
            |state: &mut State| !state.ledger.is_durable() && state.failed_writes == failed_writes;
        self.shared.progress.wait_while_for(&mut state, is_behind, patience);
        state.ledger.is_durable()
    }

    pub(crate) fn hbm(&self) -> &OnceLock<Arc<hbm::Shared>> {
        &self.shared.hbm
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pool").field("config", &self.config).finish_non_exhaustive()
    }
}
