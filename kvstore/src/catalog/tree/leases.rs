//! Soft leases: a leased chain leaves after every other, and the one whose lease ends first goes first.
//!
//! A lease is on the last block of a chain, and passes to the parent when that block leaves. It pins
//! nothing, so a full tier still makes room. It covers the block's ancestors too, and each covered
//! block counts once toward its tenant's leased bytes.

use std::{collections::BTreeSet, time::Duration};

use hashbrown::{HashMap, hash_map::Entry};

use super::Tree;
use crate::{BlockId, LONGEST_LEASE, TenantId, catalog::Footprint, slab::Handle};

/// Past this many, the lease that would end first ends now.
const MOST_LEASES: usize = 1 << 17;

/// Times are on the tree's clock.
#[derive(Default)]
pub(super) struct Leases {
    ends: HashMap<BlockId, u64>,
    by_end: BTreeSet<(u64, BlockId)>,
    /// For each covered node: its covered children, and one more if it is here and has a lease.
    reasons: HashMap<Handle, u32>,
}

impl Leases {
    pub fn end_of(&self, id: &BlockId) -> Option<u64> {
        self.ends.get(id).copied()
    }

    pub fn covers(&self, handle: Handle) -> bool {
        self.reasons.contains_key(&handle)
    }
}

impl<V: Footprint> Tree<V> {
    /// The chain's last blocks may be yet to arrive.
    pub fn lease(&mut self, chain: &[BlockId], time: Duration) {
        let end = self.clock + time.min(LONGEST_LEASE).as_nanos() as u64;
        let held = chain.partition_point(|id| self.find(id).is_some());
        let bearers = [chain[..held].last(), chain.last()];
        for id in bearers.into_iter().flatten() {
            self.extend_lease(*id, end);
        }
        // The new lease covers these, and will pass through their blocks.
        for id in chain {
            if self.leases.end_of(id).is_some_and(|earlier| earlier <= end)
                && !bearers.contains(&Some(id))
            {
                self.end_lease(id);
            }
        }
        self.end_leases();
    }

    /// How many leading blocks of `chain` a lease covers.
    pub fn leased_blocks(&self, chain: &[BlockId]) -> usize {
        chain.partition_point(|id| self.find(id).is_some_and(|handle| self.leases.covers(handle)))
    }

    /// Ends every lease on a block of `chain`.
    pub fn end_leases_on(&mut self, chain: &[BlockId]) {
        for id in chain {
            self.end_lease(id);
        }
    }

    /// Ends a tenant's leases, the soonest to end first, until they cover at most `most_bytes`.
    pub fn limit_leases(&mut self, tenant: TenantId, most_bytes: u64) {
        let is_within = |tree: &Self| tree.accounts.holding(tenant).leased_bytes <= most_bytes;
        if is_within(self) {
            return;
        }
        let is_theirs =
            |id: &BlockId| self.find(id).is_some_and(|at| self.owner(at).tenant == tenant);
        let leased: Vec<_> =
            self.leases.by_end.iter().map(|(_, id)| *id).filter(is_theirs).collect();
        for id in leased {
            if !is_within(self) {
                self.end_lease(&id);
            }
        }
    }

    pub(super) fn end_leases(&mut self) {
        while let Some(&(end, id)) = self.leases.by_end.first()
            && (end <= self.clock || self.leases.ends.len() > MOST_LEASES)
        {
            self.end_lease(&id);
        }
    }

    /// For a block that has just come, once it is linked to its parent.
    pub(super) fn meet_leases(&mut self, handle: Handle) {
        if self.leases.covers(handle) {
            *self.leased_bytes(handle) += self.value(handle).bytes();
            self.cover(self.nodes[handle].parent);
        }
        if self.leases.end_of(&self.id(handle)).is_some() {
            self.cover(Some(handle));
        }
    }

    /// Hands the lease of a block that is about to leave to its parent.
    pub(super) fn pass_lease(&mut self, handle: Handle) {
        let id = self.id(handle);
        if let Some(end) = self.leases.end_of(&id) {
            self.parent(handle).into_iter().for_each(|parent| self.extend_lease(parent, end));
            self.end_lease(&id);
        }
        if self.leases.covers(handle) {
            *self.leased_bytes(handle) -= self.value(handle).bytes();
            self.uncover(self.nodes[handle].parent);
        }
    }

    fn extend_lease(&mut self, id: BlockId, end: u64) {
        let earlier = self.leases.end_of(&id);
        match earlier {
            Some(earlier) => drop(self.leases.by_end.remove(&(earlier, id))),
            None => self.cover(self.find(&id)),
        }
        let end = end.max(earlier.unwrap_or(0));
        self.leases.ends.insert(id, end);
        self.leases.by_end.insert((end, id));
        self.find(&id).into_iter().for_each(|handle| self.rerank(handle));
    }

    fn end_lease(&mut self, id: &BlockId) {
        let Some(end) = self.leases.ends.remove(id) else { return };
        self.leases.by_end.remove(&(end, *id));
        if let Some(handle) = self.find(id) {
            self.uncover(Some(handle));
            self.rerank(handle);
        }
    }

    /// Adds a reason to a node, and so to its ancestors as far as they were not covered.
    fn cover(&mut self, mut next: Option<Handle>) {
        while let Some(handle) = next {
            let reasons = self.leases.reasons.entry(handle).or_default();
            *reasons += 1;
            let Some(value) = self.nodes[handle].value.as_ref().filter(|_| *reasons == 1) else {
                return;
            };
            *self.leased_bytes(handle) += value.bytes();
            next = self.nodes[handle].parent;
        }
    }

    /// Reverses [`cover`](Self::cover).
    fn uncover(&mut self, mut next: Option<Handle>) {
        while let Some(handle) = next
            && let Entry::Occupied(mut reasons) = self.leases.reasons.entry(handle)
        {
            *reasons.get_mut() -= 1;
            if *reasons.get() > 0 {
                return;
            }
            reasons.remove();
            let Some(value) = &self.nodes[handle].value else { return };
            *self.leased_bytes(handle) -= value.bytes();
            next = self.nodes[handle].parent;
        }
    }

    fn leased_bytes(&mut self, handle: Handle) -> &mut u64 {
        &mut self.accounts.holding_mut(self.nodes[handle].account).leased_bytes
    }
}
