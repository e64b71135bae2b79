//! Which pools hold which blocks, and in which tiers.
//!
//! One hash table serves all pools. Writers take turns and change it in place, while any number of
//! readers search it and wait for nobody. To grow it, shrink it or forget a pool, the writer builds
//! another table on the side and swaps it in.
//!
//! A block that is not being changed always reads right. One that is may read wrong, in that query.

mod holders;
mod matches;
mod numbers;
mod search;
mod table;
mod words;
mod writer;

use std::sync::{Arc, PoisonError};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard};
use hearth_kvstore::{BlockId, Tier};
pub use holders::MOST_POOLS;
pub(crate) use holders::PoolNumber;
pub use matches::{Held, Matches};
pub use numbers::IndexedPool;
use parking_lot::Mutex;

use self::{
    holders::{Change, Lane},
    numbers::Numbers,
    table::Table,
    writer::{BATCH, Writer},
};

/// A prefix index over many pools.
pub struct Index {
    /// Locked for writing only to swap tables. Each thread reads through a lock of its own.
    table: ShardedLock<Table>,
    writer: Mutex<Writer>,
    numbers: Arc<Mutex<Numbers>>,
}

impl Default for Index {
    fn default() -> Self {
        Self {
            table: ShardedLock::new(Writer::empty_table()),
            writer: Mutex::default(),
            numbers: Arc::default(),
        }
    }
}

impl Index {
    /// An empty pool, which is forgotten when it is dropped. `None` past [`MOST_POOLS`].
    pub(crate) fn add_pool(&self) -> Option<IndexedPool> {
        IndexedPool::new(&self.numbers).or_else(|| {
            self.sweep(&mut self.writer.lock());
            IndexedPool::new(&self.numbers)
        })
    }

    /// Notes that blocks entered a tier. It waits for other writers, and may rebuild the table.
    pub fn insert(&self, pool: &IndexedPool, tier: Tier, fingerprints: &[u64]) {
        self.write(pool, tier, false, fingerprints);
    }

    /// Notes that blocks left a tier, at the same cost as [`insert`](Self::insert).
    pub fn remove(&self, pool: &IndexedPool, tier: Tier, fingerprints: &[u64]) {
        self.write(pool, tier, true, fingerprints);
    }

    /// Finds how much of `prompt` each pool holds. [`Held`] says what that means where a pool's
    /// blocks have holes.
    pub fn find(&self, prompt: &[BlockId], matches: &mut Matches) {
        search::find(&self.table(), prompt, matches);
    }

    fn table(&self) -> ShardedLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, pool: &IndexedPool, tier: Tier, removed: bool, fingerprints: &[u64]) {
        let change = Change { lane: Lane { pool: pool.number(), tier }, removed };
        let mut writer = self.writer.lock();
        self.sweep(&mut writer);
        for batch in fingerprints.chunks(BATCH) {
            if !writer.fits(&self.table(), pool.number()) {
                self.rebuild(&mut writer);
            }
            let copies = writer.apply(&self.table(), change, batch);
            pool.count(copies);
        }
    }

    /// Nobody can ask about a dropped pool, so its blocks stay until they are worth a rebuild.
    fn sweep(&self, writer: &mut Writer) {
        let due = self.numbers.lock().sweep_is_due(writer.copies());
        if due {
            self.rebuild(writer);
        }
    }

    fn rebuild(&self, writer: &mut Writer) {
        let (dropped, issued) = {
            let mut numbers = self.numbers.lock();
            (numbers.take_dropped(), numbers.issued())
        };
        let mut table = writer.rebuild(&self.table(), &dropped, issued);
        // The old table is freed after the lock is, which keeps readers from waiting for that.
        std::mem::swap(
            &mut *self.table.write().unwrap_or_else(PoisonError::into_inner),
            &mut table,
        );
        self.numbers.lock().recycle(dropped);
    }
}

#[cfg(test)]
mod tests;
