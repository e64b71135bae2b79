//! Who may call a gateway, and how much. The set may be replaced while calls are being checked.
//!
//! Only digests of the keys are kept. A shown key is compared with every one of them, in constant
//! time, so the time of an answer tells nothing about any key.

mod access;
mod rate;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

pub use self::access::{Access, Quota, Tenant, TenantsError};
use self::rate::Meter;
pub use self::rate::{OverRate, Rate};

/// Whom every caller is taken for when no tenants are configured.
const DEFAULT_TENANT: &str = "default";

/// The tenants and operators of the moment. Clones share them.
#[derive(Clone, Default)]
pub struct Tenants {
    table: Arc<RwLock<Table>>,
}

#[derive(Default)]
struct Table {
    /// Each with its tenant's name.
    api_keys: Vec<(blake3::Hash, String)>,
    operator_keys: Vec<blake3::Hash>,
    accounts: BTreeMap<String, Account>,
}

struct Account {
    quota: Quota,
    rate: Option<Rate>,
    meter: Mutex<Meter>,
}

impl Tenants {
    /// Checks `access`.
    pub fn new(access: &Access) -> Result<Self, TenantsError> {
        let tenants = Self::default();
        tenants.replace(access)?;
        Ok(tenants)
    }

    /// Checks `access`, and applies it to all later calls. What a tenant has used of an unchanged
    /// rate stays used.
    pub fn replace(&self, access: &Access) -> Result<(), TenantsError> {
        access.check()?;
        let mut table = self.table.write();
        if access.tenants.is_empty() && !table.accounts.is_empty() {
            return Err(TenantsError::WouldOpen("[[tenant]]"));
        }
        let mut next =
            Table { operator_keys: digests(&access.operator_keys).collect(), ..Table::default() };
        for Tenant { name, api_keys, quota, rate } in &access.tenants {
            next.api_keys.extend(digests(api_keys).map(|digest| (digest, name.clone())));
            let earlier = table.accounts.get(name).filter(|earlier| earlier.rate == *rate);
            let meter =
                Mutex::new(earlier.map(|earlier| *earlier.meter.lock()).unwrap_or_default());
            next.accounts.insert(name.clone(), Account { quota: *quota, rate: *rate, meter });
        }
        if next.is_open() && !table.is_open() {
            return Err(TenantsError::WouldOpen("`operator_keys`"));
        }
        *table = next;
        drop(table);
        Ok(())
    }

    /// Whether no tenants are configured, so that clients need no key.
    pub fn is_empty(&self) -> bool {
        self.table.read().accounts.is_empty()
    }

    /// The name of the tenant that owns `key`.
    pub fn authenticate(&self, key: Option<&str>) -> Option<String> {
        let table = self.table.read();
        if table.accounts.is_empty() {
            return Some(DEFAULT_TENANT.to_owned());
        }
        let shown = blake3::hash(key?.as_bytes());
        let mut owner = None;
        for (digest, tenant) in &table.api_keys {
            if *digest == shown {
                owner = Some(tenant);
            }
        }
        owner.cloned()
    }

    /// Whether `key` is an operator's. Where nobody has a key, everybody is an operator.
    pub fn is_operator(&self, key: Option<&str>) -> bool {
        let table = self.table.read();
        let Some(key) = key else { return table.is_open() };
        let shown = blake3::hash(key.as_bytes());
        let digests = table.operator_keys.iter();
        digests.fold(table.is_open(), |is_known, digest| is_known | (*digest == shown))
    }

    /// Counts one request against the tenant's rate.
    pub fn admit(&self, name: &str, now: Instant) -> Result<(), OverRate> {
        match self.table.read().accounts.get(name) {
            Some(Account { rate: Some(rate), meter, .. }) => meter.lock().take(*rate, now),
            _ => Ok(()),
        }
    }

    /// A tenant that is not configured has no limits.
    pub fn quota(&self, name: &str) -> Quota {
        self.table.read().accounts.get(name).map(|account| account.quota).unwrap_or_default()
    }

    /// Every configured tenant, in order of name.
    pub fn quotas(&self) -> Vec<(String, Quota)> {
        let table = self.table.read();
        table.accounts.iter().map(|(name, account)| (name.clone(), account.quota)).collect()
    }
}

impl Table {
    fn is_open(&self) -> bool {
        self.accounts.is_empty() && self.operator_keys.is_empty()
    }
}

/// Digests have one length, and their `==` takes constant time.
fn digests(keys: &[String]) -> impl Iterator<Item = blake3::Hash> {
    keys.iter().map(|key| blake3::hash(key.as_bytes()))
}
