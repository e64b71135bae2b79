//! Finds out who is calling, and whether they are within their rate. gRPC metadata are HTTP
//! headers, so this serves both protocols.

use std::time::Instant;

use axum::http::{HeaderMap, header::AUTHORIZATION};
use hearth_cluster::Tenants;

use crate::{Gateway, error::Error};

/// A tenant whose key has been checked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TenantName(String);

/// The owner of a key. Of a caller who shows both kinds, the operator's counts.
pub enum Identity {
    Operator,
    Tenant(TenantName),
}

impl TenantName {
    pub fn authenticate(tenants: &Tenants, headers: &HeaderMap) -> Result<Self, Error> {
        let name = keys(headers).into_iter().find_map(|key| tenants.authenticate(key));
        name.map(Self).ok_or(Error::Unauthenticated)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// For a name that was checked before it was stored.
    pub fn unchecked(name: &str) -> Self {
        Self(name.to_owned())
    }
}

impl Identity {
    pub fn authenticate(tenants: &Tenants, headers: &HeaderMap) -> Result<Self, Error> {
        if keys(headers).into_iter().any(|key| tenants.is_operator(key)) {
            return Ok(Self::Operator);
        }
        TenantName::authenticate(tenants, headers).map(Self::Tenant)
    }
}

impl Gateway {
    /// Counts a client's request against its tenant's rate.
    pub(crate) fn admit(&self, tenant: &TenantName) -> Result<(), Error> {
        tracing::Span::current().record("tenant", tenant.as_str());
        self.tenants.admit(tenant.as_str(), Instant::now()).map_err(|over| {
            self.metrics.count_rate_limited(tenant);
            Error::OverRate(over)
        })
    }
}

/// A key may be in either header, since some clients fill the other with a placeholder.
fn keys(headers: &HeaderMap) -> [Option<&str>; 2] {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = header(AUTHORIZATION.as_str())
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, key)| key.trim());
    [bearer, header("x-api-key")]
}
