//! Whose a block is. The owner is in no id: it travels beside the key, so that any pool can count a
//! tenant's blocks and find a purged session's.

use std::fmt;

use hashbrown::HashMap;
use twox_hash::XxHash3_64;

/// A tenant, as pools know it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u64);

impl TenantId {
    /// The tenant of blocks that were stored before keys had owners.
    pub const UNKNOWN: Self = Self(0);
    /// The tenant of the global blocks, which all tenants read.
    pub const SHARED: Self = Self(1);

    /// The id of the tenant called `name`. Every process derives the same one.
    pub fn of(name: &str) -> Self {
        Self(XxHash3_64::oneshot(name.as_bytes()).max(2))
    }
}

impl fmt::Display for TenantId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UNKNOWN => formatter.pad("(unknown)"),
            Self::SHARED => formatter.pad("(shared)"),
            Self(digest) => write!(formatter, "({digest:016x})"),
        }
    }
}

/// The turn that first computed a block. The default stands for a client with no gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Writer {
    /// The [`digest`](Self::digest) of the session's name.
    pub session: u64,
    /// That of the latest purge of its session or tenant, as far as its gateway knew.
    pub purge_stamp: u64,
}

impl Writer {
    /// Stands for a session's name.
    pub fn digest(session: &str) -> u64 {
        XxHash3_64::oneshot(session.as_bytes()).max(1)
    }
}

/// Who is charged for a block, and whose purge removes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the types say it all")]
pub struct Owner {
    pub tenant: TenantId,
    pub writer: Writer,
}

impl Owner {
    pub(super) fn of(tenant: TenantId) -> Self {
        Self { tenant, writer: Writer::default() }
    }
}

/// The stamp of the latest purge of each tenant and session. Stamps are only compared with their own
/// copies, so no two clocks need agree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Purged(HashMap<(TenantId, Option<u64>), u64>);

impl Purged {
    /// Notes a purge of one session, or with `None` of the whole tenant.
    pub fn add(&mut self, tenant: TenantId, session: Option<u64>, stamp: u64) {
        let latest = self.0.entry((tenant, session)).or_default();
        *latest = stamp.max(*latest);
    }

    /// The stamp of the latest purge that covers `session`, or the tenant if that is `None`. It is
    /// 0 if there has been no such purge.
    pub fn stamp(&self, tenant: TenantId, session: Option<u64>) -> u64 {
        let of = |session| self.0.get(&(tenant, session)).copied().unwrap_or(0);
        of(None).max(of(session))
    }

    /// Whether a purge has come since `owner` wrote. A block of nobody known may be anybody's.
    pub fn covers(&self, owner: &Owner) -> bool {
        match owner.tenant {
            TenantId::UNKNOWN => !self.0.is_empty(),
            tenant => owner.writer.purge_stamp < self.stamp(tenant, Some(owner.writer.session)),
        }
    }
}
