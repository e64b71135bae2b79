//! Finds the blocks that a purge or a quota removes. Each search covers a slice of
//! [`Tree::places`], so that its caller can let go of the lock in between.

use std::ops::Range;

use super::Tree;
use crate::{
    BlockId, Owner, TenantId,
    catalog::{Footprint, Position, Rank},
    slab::Handle,
};

impl<V: Footprint> Tree<V> {
    /// Gives each purged block that a later block builds on to that one's owner. Those tokens are in
    /// the heir's prompt too, as with a system prompt that the purged session happened to compute.
    pub fn rescue_shared(&mut self, places: Range<usize>) {
        let heirs: Vec<_> = self.handles(places).filter(|&heir| !self.is_purged(heir)).collect();
        for heir in heirs {
            let (owner, mut child) = (self.owner(heir), heir);
            while let Some(parent) = self.nodes[child].parent
                && self.is_purged(parent)
                && [owner.tenant, TenantId::UNKNOWN].contains(&self.owner(parent).tenant)
            {
                self.transfer(parent, owner);
                child = parent;
            }
        }
    }

    /// The purged blocks that nothing holds.
    pub fn purged(&self, places: Range<usize>) -> Vec<BlockId> {
        let is_due = |&handle: &Handle| self.is_purged(handle) && self.victim(handle).is_some();
        self.handles(places).filter(is_due).map(|handle| self.id(handle)).collect()
    }

    /// The ends of a tenant's chains that nothing holds.
    pub fn ends_of(&self, tenant: TenantId, places: Range<usize>) -> Vec<(Rank, BlockId)> {
        let ends = self.handles(places).filter(|&handle| !self.has_children(handle));
        ends.filter_map(|handle| self.as_end_of(tenant, handle)).collect()
    }

    /// `None` unless the block is one of the [`ends_of`](Self::ends_of) the tenant.
    pub fn as_end_of(&self, tenant: TenantId, handle: Handle) -> Option<(Rank, BlockId)> {
        let rank = self.victim(handle).filter(|rank| rank.position != Position::Inner)?;
        (self.owner(handle).tenant == tenant).then(|| (rank, self.id(handle)))
    }

    pub(super) fn owner(&self, handle: Handle) -> Owner {
        self.accounts.owner(self.nodes[handle].account)
    }

    fn is_purged(&self, handle: Handle) -> bool {
        let node = &self.nodes[handle];
        node.value.is_some() && self.accounts.is_purged(node.account)
    }

    fn transfer(&mut self, handle: Handle, owner: Owner) {
        let bytes = self.value(handle).bytes();
        let leased_bytes = if self.leases.covers(handle) { bytes } else { 0 };
        let account = &mut self.nodes[handle].account;
        self.accounts.holding_mut(*account).leased_bytes -= leased_bytes;
        self.accounts.refund(*account, bytes);
        *account = self.accounts.charge(owner, bytes);
        self.accounts.holding_mut(*account).leased_bytes += leased_bytes;
    }

    fn handles(&self, places: Range<usize>) -> impl Iterator<Item = Handle> {
        let handles = (places.start..places.end.min(self.places())).map(Handle::at);
        handles.filter(|&handle| self.nodes[handle].value.is_some())
    }
}
