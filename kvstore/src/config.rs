//! How large a pool is, and where it keeps its files.

use std::{num::NonZeroU64, path::PathBuf, time::Duration};

use crate::Eviction;

/// The largest block that a pool takes.
pub const MAX_BLOCK_BYTES: usize = 1 << 30;

/// A longer lease is cut to this.
pub const LONGEST_LEASE: Duration = Duration::from_hours(24);

/// What [`Pool::open`](crate::Pool::open) needs.
#[derive(Clone, Debug)]
pub struct PoolConfig {
    /// The size of the engine's blocks, all layers included, if the pool serves an engine. Blocks
    /// of other sizes can live beside them.
    pub block_bytes: Option<usize>,
    /// Bounds all KV in host memory: cached, in use, or on its way to or from the disk.
    pub dram_bytes: u64,
    /// The disk tier. Without one, the cache ends with the process.
    pub nvme: Option<NvmeConfig>,
    /// Backs the memory with a file that other processes can be given to read.
    pub shareable: bool,
    /// Fills freed memory with [`POISON`](crate::POISON), so that a test sees any late reader.
    pub poison: bool,
    /// How every tier chooses what to evict.
    pub eviction: Eviction,
}

impl PoolConfig {
    /// Private memory for an engine, and no disk.
    pub fn new(block_bytes: usize, dram_bytes: u64) -> Self {
        Self { block_bytes: Some(block_bytes), ..Self::store(dram_bytes) }
    }

    /// Private memory for the blocks of others, and no disk.
    pub fn store(dram_bytes: u64) -> Self {
        Self {
            block_bytes: None,
            dram_bytes,
            nvme: None,
            shareable: false,
            poison: false,
            eviction: Eviction::Default,
        }
    }
}

/// The tier that survives a restart.
#[derive(Clone, Debug)]
pub struct NvmeConfig {
    /// A folder on each drive. Created if missing, and locked while the pool is open.
    pub dirs: Vec<PathBuf>,
    /// Bounds the slab files, in equal shares. Space is taken as blocks arrive, while the disk has
    /// some to spare.
    pub capacity_bytes: u64,
    /// Bounds the blocks written to all drives together. What does not fit is not kept on disk.
    pub write_bytes_per_second: Option<NonZeroU64>,
}

impl NvmeConfig {
    /// One drive, written as fast as it goes.
    pub fn new(dir: impl Into<PathBuf>, capacity_bytes: u64) -> Self {
        Self { dirs: vec![dir.into()], capacity_bytes, write_bytes_per_second: None }
    }
}
