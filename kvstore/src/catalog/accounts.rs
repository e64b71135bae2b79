//! What each owner holds in one tier. A block names its account in four bytes, and an account lasts
//! as long as it has blocks.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::{
    Holding, Owner, Purged, TenantId,
    slab::{Handle, Slab},
};

/// The value that a tier keeps for a block.
pub(crate) trait Footprint {
    /// The room that the block takes.
    fn bytes(&self) -> u64;
}

struct Account {
    owner: Owner,
    blocks: usize,
    is_purged: bool,
}

#[derive(Default)]
pub(crate) struct Accounts {
    accounts: Slab<Account>,
    by_owner: HashMap<Owner, Handle>,
    tenants: HashMap<TenantId, Holding>,
    purged: Arc<Purged>,
    purged_blocks: usize,
}

impl Accounts {
    /// Charges a block to `owner`, and returns the account.
    pub(super) fn charge(&mut self, owner: Owner, bytes: u64) -> Handle {
        let handle = *self.by_owner.entry(owner).or_insert_with(|| {
            self.accounts.insert(Account {
                owner,
                blocks: 0,
                is_purged: self.purged.covers(&owner),
            })
        });
        let account = &mut self.accounts[handle];
        account.blocks += 1;
        self.purged_blocks += usize::from(account.is_purged);
        self.tenants.entry(owner.tenant).or_default().used_bytes += bytes;
        handle
    }

    /// Reverses [`charge`](Self::charge).
    pub(super) fn refund(&mut self, handle: Handle, bytes: u64) {
        let holding = self.holding_mut(handle);
        holding.used_bytes -= bytes;
        let is_last = holding.used_bytes == 0;
        let account = &mut self.accounts[handle];
        account.blocks -= 1;
        self.purged_blocks -= usize::from(account.is_purged);
        if is_last {
            self.tenants.remove(&account.owner.tenant);
        }
        if account.blocks == 0 {
            self.by_owner.remove(&account.owner);
            self.accounts.vacate(handle);
        }
    }

    pub(super) fn holding_mut(&mut self, handle: Handle) -> &mut Holding {
        self.tenants.entry(self.accounts[handle].owner.tenant).or_default()
    }

    pub(super) fn owner(&self, handle: Handle) -> Owner {
        self.accounts[handle].owner
    }

    pub(super) fn is_purged(&self, handle: Handle) -> bool {
        self.accounts[handle].is_purged
    }

    pub fn holding(&self, tenant: TenantId) -> Holding {
        self.tenants.get(&tenant).copied().unwrap_or_default()
    }

    pub fn holdings(&self) -> Vec<(TenantId, Holding)> {
        self.tenants.iter().map(|(tenant, holding)| (*tenant, *holding)).collect()
    }

    pub fn purged(&self) -> &Purged {
        &self.purged
    }

    /// What has been purged stays so, whatever `purged` says.
    pub fn set_purged(&mut self, purged: Arc<Purged>) {
        for handle in self.by_owner.values() {
            let account = &mut self.accounts[*handle];
            if !account.is_purged && purged.covers(&account.owner) {
                account.is_purged = true;
                self.purged_blocks += account.blocks;
            }
        }
        self.purged = purged;
    }

    /// How many blocks are still here although a purge covers them.
    pub fn purged_blocks(&self) -> usize {
        self.purged_blocks
    }
}
