//! Takes a purged tenant or session out of the gateway's memory.
//!
//! Prompts and tools have no single owner, so they stay if a turn of another session still uses
//! them.

use std::collections::HashSet;

use hearth_cluster::Purges;

use super::{Key, Memory, Visit};
use crate::auth::TenantName;

impl Memory {
    pub fn forget_purged(&self, tenant: &TenantName, purges: &Purges) {
        let (root, purged) = (Key::root(tenant), purges.purged());
        let (mut used, mut ids) = (HashSet::new(), HashSet::new());
        self.turns.retain(root, |_, turn| {
            let stays = !purged.covers(&turn.outline.scope.owner());
            if stays {
                used.extend([turn.prompt_key, root.then_text(&turn.session)]);
                ids.insert(turn.id);
            }
            stays
        });
        self.links.retain(root, |_, link| {
            let stays = !purged.covers(&link.owner);
            used.extend(stays.then_some(link.setup.first_tools));
            stays
        });
        self.authors.retain(root, |_, id| ids.contains(id));
        self.prompts.retain(root, |key, _| used.contains(&key));
        self.tools.retain(root, |key, _| used.contains(&key));
        self.ledger.retain(root, |key| used.contains(&key));
    }
}

/// A turn that was running when its purge came leaves nothing behind either.
impl Drop for Visit {
    fn drop(&mut self) {
        if self.purges.covers(&self.owner) {
            self.memory.forget_purged(&self.tenant, &self.purges);
        }
    }
}
