//! Tells every tier about turns and sessions, and finds chains to bring up before they are needed.
//!
//! Each tier follows the turns by itself, under its own lock, so none waits for another.

use std::time::{Duration, Instant};

use super::Pool;
use crate::{
    BlockId, Departure, Eviction, Hint, Prospect, Tier, TierUsage,
    retention::Worth,
    space::{bytes_of, pages_for},
};

/// Evaluates `$body` with `$blocks` bound to a tier's state, whose type differs from tier to tier.
/// `None` if the pool has no such tier.
macro_rules! with_tier {
    ($pool:expr, $tier:expr, |$blocks:ident| $body:expr) => {
        match $tier {
            Tier::Hbm => $pool.hbm().get().map(|hbm| {
                let $blocks = &mut hbm.state.lock().slots;
                $body
            }),
            Tier::Dram => {
                let $blocks = &mut $pool.shared.state.lock().ledger.dram;
                Some($body)
            }
            Tier::Nvme => $pool.shared.state.lock().ledger.nvme.as_mut().map(|$blocks| $body),
        }
    };
}

/// As `with_tier`, but the body gets the tier's tree.
macro_rules! with_tree {
    ($pool:expr, $tier:expr, |$tree:ident| $body:expr) => {
        with_tier!($pool, $tier, |blocks| {
            let $tree = blocks.tree_mut();
            $body
        })
    };
}

pub(super) use {with_tier, with_tree};

pub(super) const TIERS: [Tier; 3] = [Tier::Hbm, Tier::Dram, Tier::Nvme];

impl Pool {
    /// Changes the order in which blocks are evicted, and nothing else: no hint pins or drops one.
    pub fn hint(&self, hint: Hint, now: Instant) {
        if self.config.eviction != Eviction::Lru {
            for tier in TIERS {
                with_tree!(self, tier, |tree| tree.hint(hint, self.age(now)));
            }
        }
    }

    /// Makes `chain` the last to leave the slowest tier for `time`. The faster tiers go on holding
    /// what is needed soonest.
    pub fn lease(&self, chain: &[BlockId], time: Duration, now: Instant) {
        if self.takes_leases() {
            with_tree!(self, self.slowest_tier(), |tree| {
                tree.advance(self.age(now));
                tree.lease(chain, time);
            });
        }
    }

    /// False under plain LRU.
    pub fn takes_leases(&self) -> bool {
        self.config.eviction != Eviction::Lru
    }

    /// How many leading blocks of `chain` a lease covers.
    pub fn leased_blocks(&self, chain: &[BlockId]) -> usize {
        with_tree!(self, self.slowest_tier(), |tree| tree.leased_blocks(chain)).unwrap_or(0)
    }

    /// Ends every lease on a block of `chain`.
    pub fn end_leases(&self, chain: &[BlockId]) {
        with_tree!(self, self.slowest_tier(), |tree| tree.end_leases_on(chain));
    }

    /// The slowest tier that a block has recently left, and why it last did.
    pub fn departure(&self, id: &BlockId) -> Option<(Tier, Departure)> {
        let mut tiers = TIERS.into_iter().rev();
        tiers.find_map(|tier| {
            Some((tier, with_tree!(self, tier, |tree| tree.departures.last(id))??))
        })
    }

    /// Lets the turns that wait grow older. Call it about once a second.
    pub fn advance(&self, now: Instant) {
        for tier in TIERS {
            with_tree!(self, tier, |tree| tree.advance(self.age(now)));
        }
    }

    /// What is known of the chain that ends with this block.
    pub fn prospect(&self, end: &BlockId) -> Prospect {
        let on_tier = |tier| with_tree!(self, tier, |tree| tree.prospect(end))?;
        TIERS.into_iter().find_map(on_tier).unwrap_or(Prospect::Unknown)
    }

    /// A chain, root first, that is expected back soon and is worth much more than what it would
    /// displace in `tier`. Whatever `tier` lacks of it is in the tier just below.
    pub fn worth_prefetching(&self, tier: Tier) -> Option<Vec<BlockId>> {
        let due = with_tree!(self, tier, |tree| tree.due())?;
        due.into_iter().find_map(|(end, worth)| self.plan_prefetch(tier, end, worth))
    }

    fn plan_prefetch(&self, tier: Tier, end: BlockId, worth: Worth) -> Option<Vec<BlockId>> {
        let chain = self.shared.state.lock().ledger.chain_to(end);
        let mut lacking = 0;
        for found in self.locate(&chain) {
            match (tier, found?) {
                (Tier::Hbm, Tier::Nvme) => return None,
                (_, found) => lacking += usize::from(found > tier),
            }
        }
        let TierUsage { capacity_bytes, used_bytes, .. } =
            self.usage().into_iter().find(|usage| usage.tier == tier)?;
        let free = (capacity_bytes - used_bytes) / bytes_of(pages_for(self.block_bytes()?));
        let displaced = lacking.saturating_sub(free as usize);
        let approved = lacking > 0
            && with_tree!(self, tier, |tree| tree.approve_prefetch(&end, displaced, worth))?;
        approved.then_some(chain)
    }

    pub(super) fn slowest_tier(&self) -> Tier {
        if self.config.nvme.is_some() { Tier::Nvme } else { Tier::Dram }
    }

    fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.opened)
    }
}
