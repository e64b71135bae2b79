//! The pool as its users see it: a thin, thread-safe shell around the ledger.

mod disk;
mod guard;
mod lookup;
mod restore;
mod shared;
mod watch;
mod write_behind;

use std::{fmt, sync::Arc};

use disk::Disk;
pub use guard::{Pinned, Writing};
pub use lookup::{Hit, Prefix};
use shared::Shared;
pub use watch::{Changes, Watch};

use crate::{
    BlockId, OpenError, PoolConfig, PoolFull, Tier, TierUsage,
    dram::{DramTier, Frame, arena},
    ledger::Ledger,
};

/// KV blocks in DRAM and, behind that, on NVMe. Clones share one pool.
///
/// Dropping the last clone stops write-behind and releases the folder; [`flush`](Self::flush)
/// first to keep the newest blocks. Guards stay valid after that.
#[derive(Clone)]
pub struct Pool {
    shared: Arc<Shared>,
    disk: Option<Arc<Disk>>,
    config: Arc<PoolConfig>,
    incarnation: u64,
}

impl Pool {
    /// Maps the arena, and resumes from whatever is readable in the NVMe folder.
    pub fn open(config: PoolConfig) -> Result<Self, OpenError> {
        let dram = DramTier::new(arena::map(&config)?);
        let shared = Arc::new(Shared::new(Ledger { dram, nvme: None }));
        let disk = match &config.nvme {
            Some(nvme) => Some(Arc::new(Disk::attach(&shared, nvme, config.block_bytes)?)),
            None => None,
        };
        Ok(Self { shared, disk, config: Arc::new(config), incarnation: rand::random() })
    }

    /// Takes a slot with arbitrary contents, evicting a block if it must.
    ///
    /// If every candidate is still waiting for write-behind, this waits up to 200 ms and then
    /// drops one unsaved. It fails if guards hold every slot, or all but the one that a stalled
    /// disk is still writing.
    pub fn allocate(&self) -> Result<Writing, PoolFull> {
        Writing::allocate(&self.shared)
    }

    /// Pins a block, if it is in DRAM.
    pub fn pin(&self, id: &BlockId) -> Option<Pinned> {
        Pinned::find(&self.shared, id)
    }

    /// The number of DRAM slots.
    pub fn capacity_blocks(&self) -> usize {
        self.shared.state.lock().ledger.dram.capacity()
    }

    /// The DRAM slots that no [`Writing`] or [`Pinned`] guard holds.
    pub fn available_blocks(&self) -> usize {
        self.shared.state.lock().ledger.dram.available()
    }

    /// The size and use of each tier, fastest first.
    pub fn usage(&self) -> Vec<TierUsage> {
        let slot_bytes = Frame::padded_bytes(self.config.block_bytes) as u64;
        let usage = |tier, capacity_bytes, used: usize, pinned: usize| TierUsage {
            tier,
            capacity_bytes,
            used_bytes: used as u64 * slot_bytes,
            pinned_bytes: pinned as u64 * slot_bytes,
        };
        let Ledger { dram, nvme } = &self.shared.state.lock().ledger;
        let guarded = dram.capacity() - dram.available();
        let mut tiers = vec![usage(Tier::Dram, self.config.dram_bytes, dram.used(), guarded)];
        if let Some((nvme, config)) = nvme.as_ref().zip(self.config.nvme.as_ref()) {
            tiers.push(usage(Tier::Nvme, config.capacity_bytes, nvme.catalog().len(), 0));
        }
        tiers
    }

    /// A number drawn when the pool opened, which tells it from other pools and from its own past.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// Follows which blocks the pool holds.
    pub fn watch(&self) -> Watch {
        Watch::new(self.shared.clone())
    }

    /// Waits until write-behind has caught up, or a write has failed.
    pub fn flush(&self) {
        let mut state = self.shared.state.lock();
        let failed_writes = state.failed_writes;
        self.shared.progress.wait_while(&mut state, |state| {
            !state.ledger.is_durable() && state.failed_writes == failed_writes
        });
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pool").field("config", &self.config).finish_non_exhaustive()
    }
}
