//! What a tier tells its operator: who holds it, and what has left it since the pool opened.

use std::time::Duration;

use crate::{TenantId, TierUsage};

/// One tier, at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct TierReport {
    /// Its size and use.
    pub usage: TierUsage,
    /// What each tenant with blocks in the tier holds, in no order.
    pub tenants: Vec<(TenantId, Holding)>,
    /// The blocks that have left the tier, with a row for every reason.
    pub evictions: Vec<(Departure, Evictions)>,
}

impl TierReport {
    /// The bytes that leases cover.
    pub fn leased_bytes(&self) -> u64 {
        self.tenants.iter().map(|(_, holding)| holding.leased_bytes).sum()
    }
}

/// One tenant's part of a tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// Its published blocks.
    pub used_bytes: u64,
    /// The bytes under a lease. A block counts once, however many leases cover it.
    pub leased_bytes: u64,
}

/// Why a block left a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// The tier needed room.
    Evicted,
    /// To make room, before it had been copied to the tier below.
    Unsaved,
    /// A longer or newer copy took its place.
    Superseded,
    /// Its tenant held more than its quota.
    Quota,
    /// Its tenant or session was purged.
    Purged,
    /// It could not be read back.
    Damaged,
}

impl Departure {
    /// Every reason, in the order of their declaration.
    pub(crate) const ALL: [Self; 6] =
        [Self::Evicted, Self::Unsaved, Self::Superseded, Self::Quota, Self::Purged, Self::Damaged];

    /// What labels and tables call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Evicted => "capacity",
            Self::Unsaved => "unsaved",
            Self::Superseded => "superseded",
            Self::Quota => "quota",
            Self::Purged => "purged",
            Self::Damaged => "damaged",
        }
    }
}

/// The blocks that left one tier for one reason.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Evictions {
    /// How many.
    pub blocks: u64,
    /// The room that they took.
    pub bytes: u64,
    /// How many of the blocks entered the tier again while it remembered them.
    pub wanted_again: u64,
    /// The blocks, counted by the time since their last use. Range `n` ends at 2^n seconds, and the
    /// last range has no end.
    pub by_age: [u64; Self::AGE_RANGES],
    /// The sum of those times.
    pub age_seconds: f64,
}

impl Evictions {
    /// The last range starts at three days.
    pub const AGE_RANGES: usize = 20;

    pub(crate) fn count(&mut self, bytes: u64, age: Duration) {
        let range = age.as_secs().checked_ilog2().map_or(0, |power| power as usize + 1);
        self.by_age[range.min(Self::AGE_RANGES - 1)] += 1;
        self.blocks += 1;
        self.bytes += bytes;
        self.age_seconds += age.as_secs_f64();
    }
}
