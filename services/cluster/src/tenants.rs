//! Who may call a gateway. A key belongs to exactly one tenant, and no error repeats it.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Deserialize;

/// Whom every caller is taken for when no tenants are configured.
const DEFAULT_TENANT: &str = "default";

/// A party whose sessions and cache are its own.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenant {
    /// Part of the key of each of its blocks and sessions.
    pub name: String,
    /// Any of these identifies it.
    pub api_keys: Vec<String>,
}

/// What is wrong with a list of tenants.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TenantsError {
    /// A name is empty or holds a control character.
    #[error("the tenant name {0:?} is empty or has a control character")]
    BadName(String),
    /// Two tenants have one name.
    #[error("two tenants are named {0:?}")]
    RepeatedName(String),
    /// A tenant could never call.
    #[error("tenant {0:?} has no api_keys")]
    NoKeys(String),
    /// A key could not be sent in a header.
    #[error("an API key of tenant {0:?} is empty, or is not printable ASCII without spaces")]
    BadKey(String),
    /// A key is listed twice.
    #[error("an API key of tenant {0:?} is already in use")]
    RepeatedKey(String),
}

/// The configured tenants, found by API key.
#[derive(Clone, Default)]
pub struct Tenants {
    credentials: Arc<[Credential]>,
}

struct Credential {
    /// Digests have one length and compare in constant time.
    key_digest: blake3::Hash,
    tenant: String,
}

impl Tenants {
    /// Checks `tenants`. With none, every caller is let in as `default`.
    pub fn new(tenants: Vec<Tenant>) -> Result<Self, TenantsError> {
        let mut names = HashSet::new();
        let mut keys = HashSet::new();
        let mut credentials = Vec::new();
        for Tenant { name, api_keys } in tenants {
            if name.is_empty() || name.contains(char::is_control) {
                return Err(TenantsError::BadName(name));
            }
            if !names.insert(name.clone()) {
                return Err(TenantsError::RepeatedName(name));
            }
            if api_keys.is_empty() {
                return Err(TenantsError::NoKeys(name));
            }
            for key in api_keys {
                if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
                    return Err(TenantsError::BadKey(name));
                }
                let key_digest = blake3::hash(key.as_bytes());
                if !keys.insert(key_digest) {
                    return Err(TenantsError::RepeatedKey(name));
                }
                credentials.push(Credential { key_digest, tenant: name.clone() });
            }
        }
        Ok(Self { credentials: credentials.into() })
    }

    /// Whether no tenants are configured, so that callers need no key.
    pub fn is_empty(&self) -> bool {
        self.credentials.is_empty()
    }

    /// The name of the tenant that owns `key`. Its timing tells nothing about any configured key.
    pub fn authenticate(&self, key: Option<&str>) -> Option<&str> {
        if self.is_empty() {
            return Some(DEFAULT_TENANT);
        }
        let shown = blake3::hash(key?.as_bytes());
        let mut owner = None;
        for credential in self.credentials.iter() {
            if credential.key_digest == shown {
                owner = Some(credential.tenant.as_str());
            }
        }
        owner
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tenant(name: &str, keys: &[&str]) -> Tenant {
        Tenant { name: name.into(), api_keys: keys.iter().map(|&key| key.into()).collect() }
    }

    #[test]
    fn a_key_names_its_tenant_and_nothing_else_gets_in() {
        let tenants =
            Tenants::new(vec![tenant("red", &["r1", "r2"]), tenant("blue", &["b1"])]).unwrap();
        assert_eq!(tenants.authenticate(Some("r2")), Some("red"));
        assert_eq!(tenants.authenticate(Some("b1")), Some("blue"));
        for key in [None, Some(""), Some("r"), Some("r11"), Some("red")] {
            assert_eq!(tenants.authenticate(key), None);
        }
    }

    #[test]
    fn without_tenants_everyone_is_the_default_one() {
        let tenants = Tenants::new(Vec::new()).unwrap();
        assert_eq!(tenants.authenticate(None), Some("default"));
        assert_eq!(tenants.authenticate(Some("anything")), Some("default"));
    }

    #[test]
    fn ambiguous_or_unusable_tenants_are_refused() {
        let cases = [
            (tenant("", &["k"]), TenantsError::BadName(String::new())),
            (tenant("red", &["k"]), TenantsError::RepeatedName("red".into())),
            (tenant("blue", &[]), TenantsError::NoKeys("blue".into())),
            (tenant("blue", &[""]), TenantsError::BadKey("blue".into())),
            (tenant("blue", &["k "]), TenantsError::BadKey("blue".into())),
            (tenant("blue", &["r1"]), TenantsError::RepeatedKey("blue".into())),
        ];
        for (second, expected) in cases {
            assert_eq!(Tenants::new(vec![tenant("red", &["r1"]), second]).err(), Some(expected));
        }
    }
}
