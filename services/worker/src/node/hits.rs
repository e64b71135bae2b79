//! How much of each tenant's prompts this worker found in the cache. A prompt counts once, on the
//! worker that looked it up.

use std::{collections::HashMap, sync::Arc};

use hearth_kvstore::TenantId;
use hearth_proto::v1;
use parking_lot::Mutex;

/// Past this many tenants, the others are counted together.
const MOST_TENANTS: usize = 16_384;

#[derive(Clone, Default)]
pub struct Hits(Arc<Mutex<HashMap<TenantId, v1::Hits>>>);

impl Hits {
    pub fn count(&self, tenant: TenantId, usage: &v1::PromptUsage) {
        let mut tenants = self.0.lock();
        let has_room = tenants.len() < MOST_TENANTS || tenants.contains_key(&tenant);
        tenants.entry(if has_room { tenant } else { TenantId::UNKNOWN }).or_default().count(usage);
    }

    pub fn rows(&self) -> Vec<v1::TenantUsage> {
        let row = |(tenant, hits): (&TenantId, &v1::Hits)| v1::TenantUsage {
            id: tenant.0,
            hits: Some(*hits),
            ..Default::default()
        };
        self.0.lock().iter().map(row).collect()
    }
}
