//! Reports each tenant's part of the pool, and removes what a quota or a purge says must go.
//!
//! None of it is on a request's path. A search takes a tier's lock for one slice at a time, and a
//! block that a guard holds is left for a later call.

use std::{cmp::Reverse, collections::BinaryHeap, io, ops::Range, sync::Arc};

use super::{
    Pool,
    disk::Drives,
    lifecycle::{TIERS, with_tier, with_tree},
};
use crate::{BlockId, Departure, Purged, TenantId, Tier, TierReport};

const SLICE_BLOCKS: usize = 2048;
const REMOVALS_AT_ONCE: usize = 256;

impl Pool {
    /// Each tier, fastest first.
    pub fn report(&self) -> Vec<TierReport> {
        let reports = self.usage().into_iter().filter_map(|usage| {
            with_tree!(self, usage.tier, |tree| TierReport {
                usage,
                tenants: tree.accounts.holdings(),
                evictions: tree.departures.counts(),
            })
        });
        reports.collect()
    }

    /// How many writes to the NVMe tier have failed.
    pub fn failed_writes(&self) -> u64 {
        self.shared.state.lock().failed_writes
    }

    /// Evicts a tenant's blocks from `tier`, in the tier's own order, until it holds `most_bytes`.
    pub fn limit_bytes(&self, tenant: TenantId, tier: Tier, most_bytes: u64) {
        let mut ends = BinaryHeap::new();
        for places in self.slices(tier) {
            let found = with_tree!(self, tier, |tree| tree.ends_of(tenant, places));
            ends.extend(found.into_iter().flatten().map(Reverse));
        }
        while !ends.is_empty() {
            with_tier!(self, tier, |blocks| for _ in 0..REMOVALS_AT_ONCE {
                let Some(Reverse((_, id))) = ends.pop() else { break };
                let tree = blocks.tree_mut();
                if tree.accounts.holding(tenant).used_bytes <= most_bytes {
                    ends.clear();
                } else if let Some(end) = tree.find(&id)
                    && tree.as_end_of(tenant, end).is_some()
                {
                    let parent = tree.parent(end);
                    blocks.discard(&id, Departure::Quota);
                    let tree = blocks.tree_mut();
                    let parent = parent.and_then(|parent| tree.find(&parent));
                    ends.extend(parent.and_then(|at| tree.as_end_of(tenant, at)).map(Reverse));
                }
            });
        }
        self.shared.offer_work(&self.shared.state.lock());
    }

    /// Ends a tenant's leases, the soonest to end first, until they cover at most `most_bytes`.
    pub fn limit_leases(&self, tenant: TenantId, most_bytes: u64) {
        with_tree!(self, self.slowest_tier(), |tree| tree.limit_leases(tenant, most_bytes));
    }

    /// Condemns the blocks that `purged` covers, those yet to arrive too. [`sweep`](Self::sweep)
    /// removes them.
    pub fn condemn(&self, purged: &Arc<Purged>) {
        for tier in TIERS {
            with_tree!(self, tier, |tree| tree.accounts.set_purged(Arc::clone(purged)));
        }
    }

    /// Removes the condemned blocks from every tier, and erases their bytes and tokens on disk. Returns
    /// whether none is left. It costs nothing if there are none, and otherwise waits for the disk.
    pub fn sweep(&self) -> io::Result<bool> {
        let is_clean = |tier| {
            with_tree!(self, tier, |tree| tree.accounts.purged_blocks())
                .is_none_or(|left| left == 0)
        };
        for tier in TIERS.into_iter().filter(|&tier| !is_clean(tier)) {
            for places in self.slices(tier) {
                with_tree!(self, tier, |tree| tree.rescue_shared(places));
            }
            match &self.disk {
                Some(disk) if tier == Tier::Nvme => self.sweep_disk(&disk.drives)?,
                _ => self.sweep_memory(tier),
            }
        }
        Ok(TIERS.into_iter().all(is_clean))
    }

    fn sweep_memory(&self, tier: Tier) {
        for places in self.slices(tier) {
            with_tier!(self, tier, |blocks| for id in blocks.tree_mut().purged(places) {
                blocks.discard(&id, Departure::Purged);
            });
        }
    }

    fn sweep_disk(&self, drives: &Drives) -> io::Result<()> {
        let (mut result, mut has_removed) = (Ok(()), false);
        for places in self.slices(Tier::Nvme) {
            let ids = self.shared.state.lock().nvme().tree().purged(places);
            has_removed |= !ids.is_empty();
            for ids in ids.chunks(REMOVALS_AT_ONCE) {
                result = result.and(self.erase(drives, ids));
            }
        }
        for drive in (0..drives.count()).filter(|_| has_removed) {
            result = result.and(drives.commit(drive, &[]));
            drives[drive].compact();
        }
        result
    }

    /// Each block's place is held as for a read, so that nothing is written there meanwhile.
    fn erase(&self, drives: &Drives, ids: &[BlockId]) -> io::Result<()> {
        let mut state = self.shared.state.lock();
        let held = ids.iter().filter_map(|id| Some((state.nvme().begin_read(id)?, id)));
        let mut held: Vec<_> = held.collect();
        drop(state);
        held.sort_unstable_by_key(|(place, _)| (place.drive, place.page));
        let mut result = Ok(());
        for run in held.chunk_by(|(one, _), (next, _)| one.adjoins(next)) {
            let (first, last) = (run[0].0, run[run.len() - 1].0);
            result = result.and(drives[first.drive].slab.erase(first.page..last.end()));
        }
        let mut state = self.shared.state.lock();
        for (_, id) in held {
            state.nvme().end_read(id);
            state.nvme().discard(id, Departure::Purged);
        }
        self.shared.loaded.notify_all();
        result
    }

    fn slices(&self, tier: Tier) -> impl Iterator<Item = Range<usize>> {
        let places = with_tree!(self, tier, |tree| tree.places()).unwrap_or(0);
        (0..places).step_by(SLICE_BLOCKS).map(|start| start..start + SLICE_BLOCKS)
    }
}
