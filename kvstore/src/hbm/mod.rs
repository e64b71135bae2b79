//! The top tier: one slab of GPU memory, which the engine attends over in place.
//!
//! Blocks reach it from the engine's kernels or by promotion from the pool, and each new one is
//! written through to DRAM in the background. A slot changes hands between a copy and a kernel only
//! after the event behind the one has fired, or the stream of the other has finished. So no stream
//! ever waits for another, and a copy that fails publishes nothing.

#[cfg(feature = "cuda")]
mod cuda;
mod demote;
mod error;
mod flight;
mod guard;
mod promote;
mod shared;
mod slab;
mod slots;
mod stand_in;
#[cfg(test)]
mod tests;
#[cfg(feature = "cuda")]
mod timing;
mod watch;

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

#[cfg(feature = "cuda")]
pub use self::timing::{CopyRates, time_copies};
use self::{demote::WriteThrough, flight::Flight, shared::State, slots::Hold};
pub use self::{
    error::HbmError,
    guard::{Pinned, Writing},
    promote::Hit,
    slab::Slab,
    stand_in::StandIn,
};
pub(crate) use self::{shared::Shared, watch::Follower};
use crate::{BlockId, Pool, PoolFull, catalog::Standing};

/// About a millisecond of a PCIe link, against the microseconds that starting a batch takes.
const BATCH_BYTES: usize = 64 << 20;
/// Two batches each way leave half of DRAM to others.
const BATCHES_IN_DRAM: usize = 8;

/// A pool's HBM tier. Clones share it, and dropping the last one stops write-through.
#[derive(Clone)]
pub struct Hbm {
    shared: Arc<Shared>,
    pool: Pool,
    _write_through: Arc<WriteThrough>,
}

impl Hbm {
    /// Puts `slab` on top of `pool`, whose DRAM it page-locks. The pool then reports the tier's use
    /// and events, and serves its blocks to peers.
    pub fn attach(pool: &Pool, slab: Slab) -> Result<Self, HbmError> {
        let Slab { mut device, layout } = slab;
        if pool.block_bytes() != Some(layout.block_bytes) || pool.hbm().get().is_some() {
            return Err(HbmError::WrongPool);
        }
        device.register(pool.arena())?;
        let batch_blocks = BATCH_BYTES / layout.slot_bytes;
        let shared = Arc::new(Shared {
            state: Mutex::new(State::new(layout.slots, layout.slot_bytes)),
            work: Condvar::new(),
            progress: Condvar::new(),
            device,
            layout,
            arena_address: pool.arena().address_range().start as u64,
            batch_blocks: batch_blocks.min(pool.capacity_blocks() / BATCHES_IN_DRAM).max(1),
        });
        let write_through = WriteThrough::start(&shared, pool)
            .map_err(|error| HbmError::System(error.to_string()))?;
        pool.hbm().set(shared.clone()).map_err(|_| HbmError::WrongPool)?;
        Ok(Self { shared, pool: pool.clone(), _write_through: Arc::new(write_through) })
    }

    /// The tiers below.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The number of slots.
    pub fn capacity_blocks(&self) -> usize {
        self.shared.layout.slots
    }

    /// The slots that no [`Writing`] or [`Pinned`] guard holds.
    pub fn available_blocks(&self) -> usize {
        self.shared.state.lock().slots.available()
    }

    /// Takes `count` slots with arbitrary contents, evicting blocks if it must.
    ///
    /// If every candidate is still waiting for write-through, this waits up to 20 ms and then drops
    /// them unsaved. It fails if guards hold too many slots, or if the device has failed.
    pub fn allocate(&self, count: usize) -> Result<Vec<Writing>, PoolFull> {
        if count > self.available_blocks() {
            return Err(PoolFull);
        }
        Some(self.shared.take(count)).filter(|slots| slots.len() == count).ok_or(PoolFull)
    }

    /// As [`allocate`](Self::allocate), for one slot that starts as a copy of `source`.
    pub fn duplicate(&self, source: &Pinned) -> Result<Writing, PoolFull> {
        let pair = self.pin(&source.id()).zip(self.allocate(1)?.pop());
        let copied = Flight::across(&self.shared, Vec::from_iter(pair)).land();
        copied.and_then(|mut pairs| pairs.pop()).map(|(_, copy)| copy).ok_or(PoolFull)
    }

    /// Pins a block, if it is in HBM.
    pub fn pin(&self, id: &BlockId) -> Option<Pinned> {
        Pinned::find(&self.shared, id, Hold::Pin)
    }

    /// Pins the leading run of `ids` that is here. It never waits.
    pub fn pin_leading(&self, ids: &[BlockId]) -> Vec<Pinned> {
        let slots = &mut self.shared.state.lock().slots;
        let held = ids.iter().map_while(|id| slots.hold(id, Hold::Pin));
        held.map(|held| Pinned::new(&self.shared, held, Hold::Pin)).collect()
    }

    /// Waits for write-through, and then drops every block that is not pinned.
    pub fn evict_all(&self) {
        self.shared.flush();
        let slots = &mut self.shared.state.lock().slots;
        while let Some(slot) = slots.evict(Standing::Unsaved) {
            slots.give_back(slot);
        }
    }

    /// Asks the device whether it still works. After an error the tier hands out no slot.
    pub fn check(&self) -> Result<(), HbmError> {
        Flight::across(&self.shared, Vec::new()).land();
        self.shared.state.lock().failure.clone().map_or(Ok(()), Err)
    }
}
