//! Ranks a tree's chains by the turns that may return to them.
//!
//! A turn claims one block: the last of its chain that is in this tier. When that block leaves, the
//! claim passes to its parent, unless the parent has a better one. So a hint costs a few steps
//! however long the chain is, and a shared prefix is ranked by the most valuable turn that uses it.
//! A claim pins nothing.

use std::time::Duration;

use super::Tree;
use crate::{
    BlockId, Hint, Prospect,
    catalog::Footprint,
    retention::{Slot, Worth},
    slab::Handle,
};

/// A use that comes this many nanoseconds after a turn's last hint is somebody else's. Until then it
/// may be the turn's own blocks on their way down the tiers.
pub(super) const GRACE: u64 = 5_000_000_000;

#[derive(Clone, Copy, Default)]
pub(super) struct Claim {
    block: Option<Handle>,
    pub hinted_at: u64,
}

impl<V: Footprint> Tree<V> {
    /// Lets time pass.
    pub fn advance(&mut self, now: Duration) {
        // Capped, so that no run of absurd times reaches the end of the clock.
        let elapsed = self.retention.advance(now).min(Duration::from_secs(1 << 20));
        self.clock += elapsed.as_nanos() as u64;
        self.end_leases();
        self.rerank_revalued();
    }

    pub fn hint(&mut self, hint: Hint, now: Duration) {
        self.advance(now);
        match hint {
            Hint::Begin(id, chain, turn) => {
                let slot = self.retention.begin(id, chain, turn);
                slot.into_iter().for_each(|slot| self.claim_chain(slot, chain));
            }
            Hint::End(id, chain, stop) => {
                let slot = self.retention.end(id, chain, stop);
                slot.into_iter().for_each(|slot| self.claim_chain(slot, chain));
            }
            Hint::Adopt(id, chain, waiting) => {
                let slot = self.retention.adopt(id, chain, waiting);
                slot.into_iter().for_each(|slot| self.claim_chain(slot, chain));
            }
            Hint::Move(id, chain, turn) => self.retention.begin_elsewhere(id, chain, turn),
            Hint::Close(session) => self.retention.close(session),
        }
        for slot in &self.retention.revalued {
            self.claims[slot.index()].hinted_at = self.clock;
        }
        self.rerank_revalued();
    }

    /// That of the chain which ends with this block, if a turn claims it.
    pub fn prospect(&self, end: &BlockId) -> Option<Prospect> {
        let handle = self.find(end).filter(|&handle| self.claim_on(handle).is_some())?;
        Some(self.retention.prospect(self.nodes[handle].claim?))
    }

    /// What a block is worth to the turn that claims it, if that is all that is known of it.
    pub(super) fn claim_on(&self, handle: Handle) -> Option<Worth> {
        let node = &self.nodes[handle];
        let slot = node.claim.filter(|&slot| self.has_last_use(slot, handle))?;
        (!node.is_contested || self.retention.is_live(slot)).then(|| self.retention.worth(slot))
    }

    /// The time of last use that ranks a block as `worth` does.
    pub(super) fn date_of(&self, worth: Worth) -> u64 {
        self.date_before(self.retention.equivalent_seconds(worth))
    }

    /// Gives a block that has just come to the turn whose chain it ends.
    pub(super) fn claim_arrival(&mut self, handle: Handle) {
        if let Some(slot) = self.retention.ending_with(&self.nodes[handle].id) {
            self.drop_claim(slot);
            self.contest(slot, handle);
        }
    }

    /// Passes on the claim of a block that is leaving.
    pub(super) fn bequeath(&mut self, handle: Handle) {
        let node = &mut self.nodes[handle];
        let (claim, parent) = (node.claim.take(), node.parent);
        let was_contested = std::mem::take(&mut node.is_contested);
        let Some(slot) = claim else { return };
        self.claims[slot.index()].block = None;
        if let Some(parent) = parent.filter(|&parent| self.nodes[parent].value.is_some()) {
            self.nodes[parent].is_contested |= was_contested;
            self.contest(slot, parent);
        }
    }

    fn claim_chain(&mut self, slot: Slot, chain: &[BlockId]) {
        if self.claims.len() <= slot.index() {
            self.claims.resize(slot.index() + 1, Claim::default());
        }
        self.drop_claim(slot);
        self.claims[slot.index()].hinted_at = self.clock;
        // Chains leave from their ends, so a tier holds a prefix.
        let held = chain.partition_point(|id| self.find(id).is_some());
        if let Some(handle) = chain[..held].last().and_then(|id| self.find(id)) {
            self.contest(slot, handle);
            self.rerank(handle);
        }
    }

    fn drop_claim(&mut self, slot: Slot) {
        if let Some(handle) = self.claims[slot.index()].block.take() {
            self.nodes[handle].claim = None;
            self.rerank(handle);
        }
    }

    /// Leaves the better claim on a block. If the other was a live session's, the block is noted as
    /// contested: the winner's release then does not release it.
    fn contest(&mut self, slot: Slot, handle: Handle) {
        let mut winner = slot;
        if let Some(rival) = self.nodes[handle].claim {
            let merit = |slot| {
                let retention = &self.retention;
                (retention.is_live(slot), self.has_last_use(slot, handle), retention.worth(slot))
            };
            let loser;
            (winner, loser) =
                if merit(slot) > merit(rival) { (slot, rival) } else { (rival, slot) };
            self.claims[loser.index()].block = None;
            self.nodes[handle].is_contested |= self.retention.is_live(loser);
        }
        self.nodes[handle].claim = Some(winner);
        self.claims[winner.index()].block = Some(handle);
    }

    fn has_last_use(&self, slot: Slot, handle: Handle) -> bool {
        self.nodes[handle].used_at <= self.claims[slot.index()].hinted_at + GRACE
    }

    pub(super) fn date_before(&self, seconds: f32) -> u64 {
        self.clock.saturating_sub((f64::from(seconds) * 1e9) as u64)
    }

    fn rerank_revalued(&mut self) {
        while let Some(slot) = self.retention.revalued.pop() {
            if let Some(handle) = self.claims[slot.index()].block {
                self.rerank(handle);
            }
        }
    }
}
