//! The levels of the pool, and what they report.

use std::fmt;

use crate::BlockId;

/// A level of the pool. Faster tiers sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// Accelerator memory.
    Hbm,
    /// Host memory.
    Dram,
    /// Local disk.
    Nvme,
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Hbm => "hbm",
            Self::Dram => "dram",
            Self::Nvme => "nvme",
        })
    }
}

/// The size and use of one tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TierUsage {
    /// The tier that is described.
    pub tier: Tier,
    /// The tier's configured size.
    pub capacity_bytes: u64,
    /// Cached, pinned or being written.
    pub used_bytes: u64,
    /// Held by a guard, and so not evictable now.
    pub pinned_bytes: u64,
}

/// A block entered or left one tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockEvent {
    /// The block, whole or partial.
    pub id: BlockId,
    /// The tier that changed. The block may be in others too.
    pub tier: Tier,
    /// Whether it left.
    pub removed: bool,
}
