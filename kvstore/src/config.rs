//! How large a pool is, and where it keeps its files.

use std::path::PathBuf;

/// What [`Pool::open`](crate::Pool::open) needs.
#[derive(Clone, Debug)]
pub struct PoolConfig {
    /// The size of one block, all layers included. A partial block takes as much as a whole one.
    pub block_bytes: usize,
    /// Bounds all KV in host memory: cached, in use, or on its way to or from the disk.
    pub dram_bytes: u64,
    /// Without it, the cache ends with the process.
    pub nvme: Option<NvmeConfig>,
}

/// The tier that survives a restart.
#[derive(Clone, Debug)]
pub struct NvmeConfig {
    /// Created if missing, and locked while the pool is open.
    pub dir: PathBuf,
    /// Bounds the slab files. Space is taken as blocks arrive, while the disk has some to spare.
    pub capacity_bytes: u64,
}
