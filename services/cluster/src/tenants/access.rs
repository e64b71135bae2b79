//! The tenants and operators as configured. A key has exactly one owner, and no error repeats it.

use std::collections::HashSet;

use super::Rate;

/// Everyone who may call a gateway.
#[derive(Clone, Default, PartialEq)]
pub struct Access {
    /// With none, every caller is let in as the tenant `default`.
    pub tenants: Vec<Tenant>,
    /// Any of these opens the operator's commands, and nothing else.
    pub operator_keys: Vec<String>,
}

/// A party whose sessions and cache are its own.
#[derive(Clone, Default, PartialEq)]
pub struct Tenant {
    /// Part of the key of each of its blocks and sessions.
    pub name: String,
    /// Any of these keys identifies the tenant.
    pub api_keys: Vec<String>,
    /// Its share of the pool.
    pub quota: Quota,
    /// `None` is no limit.
    pub rate: Option<Rate>,
}

/// How much of the cluster's pool a tenant may have. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    /// All of its blocks.
    pub pool_bytes: Option<u64>,
    /// The bound on its blocks that are pinned or leased.
    pub pin_bytes: Option<u64>,
}

/// What is wrong with an [`Access`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TenantsError {
    /// A name is empty or holds a control character.
    #[error("the tenant `name` {0:?} is empty or has a control character")]
    BadName(String),
    /// Two tenants have one name.
    #[error("two tenants have the `name` {0:?}")]
    RepeatedName(String),
    /// A tenant could never call.
    #[error("tenant {0:?} has no key in `api_keys` or `api_keys_file`")]
    NoKeys(String),
    /// A key could not be sent in a header. Holds where it is listed.
    #[error("one of {0} is empty, or is not printable ASCII without spaces")]
    BadKey(String),
    /// A key is listed twice. Holds the second place.
    #[error("one of {0} is already in use")]
    RepeatedKey(String),
    /// A tenant could never reach its quota of pins.
    #[error("tenant {0:?} has more `pin_bytes` than `pool_bytes`")]
    PinsOverPool(String),
    /// A reload would take away the need for a key.
    #[error("no {0} would be left, which lets anyone in; that takes a restart")]
    WouldOpen(&'static str),
}

impl Access {
    pub(super) fn check(&self) -> Result<(), TenantsError> {
        let (mut names, mut keys) = (HashSet::new(), HashSet::new());
        for Tenant { name, api_keys, quota, .. } in &self.tenants {
            if name.is_empty() || name.contains(char::is_control) {
                return Err(TenantsError::BadName(name.clone()));
            }
            if !names.insert(name) {
                return Err(TenantsError::RepeatedName(name.clone()));
            }
            if api_keys.is_empty() {
                return Err(TenantsError::NoKeys(name.clone()));
            }
            if quota.pool_bytes.is_some() && quota.pin_bytes > quota.pool_bytes {
                return Err(TenantsError::PinsOverPool(name.clone()));
            }
            check_keys(api_keys, &format!("the `api_keys` of tenant {name:?}"), &mut keys)?;
        }
        check_keys(&self.operator_keys, "the `operator_keys`", &mut keys)
    }
}

fn check_keys<'a>(
    keys: &'a [String],
    place: &str,
    seen: &mut HashSet<&'a str>,
) -> Result<(), TenantsError> {
    for key in keys {
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(TenantsError::BadKey(place.to_owned()));
        }
        if !seen.insert(key) {
            return Err(TenantsError::RepeatedKey(place.to_owned()));
        }
    }
    Ok(())
}
