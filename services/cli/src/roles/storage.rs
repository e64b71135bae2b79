//! The KV pool of `hearth up` or of a worker.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use hearth_kvstore::{Eviction, NvmeConfig, Pool, PoolConfig};

use super::data_dir::{self, DataDir, DataOptions};
use crate::size::Size;

const PART: &str = "pool";
/// A slow disk, or a low --nvme-write-rate, must not keep a process from stopping.
const SAVE_LIMIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct PoolOptions {
    /// Bounds all KV in host memory [default: 2GiB, less on a small machine]
    #[arg(long, env = "HEARTH_DRAM", value_name = "SIZE")]
    pub dram: Option<Size>,
    /// Bounds the KV on disk; 0 keeps none there [default: 8GiB, less on a small disk]
    #[arg(long, env = "HEARTH_NVME", value_name = "SIZE")]
    pub nvme: Option<Size>,
    /// A folder on each drive, separated by commas [default: the data folder]
    #[arg(long, env = "HEARTH_NVME_DIR", value_name = "DIR", value_delimiter = ',')]
    pub nvme_dir: Vec<PathBuf>,
    /// The most bytes written to the drives in a second [default: no limit]
    #[arg(long, env = "HEARTH_NVME_WRITE_RATE", value_name = "SIZE", value_parser = rate)]
    nvme_write_rate: Option<NonZeroU64>,
    /// What leaves a full tier first: default (the least expected reuse) or lru
    #[arg(long, env = "HEARTH_EVICTION", value_name = "POLICY", default_value_t)]
    eviction: Eviction,
}

fn rate(text: &str) -> Result<NonZeroU64, String> {
    let Size(bytes) = text.parse()?;
    NonZeroU64::new(bytes).ok_or_else(|| "to write nothing, use --nvme 0".to_owned())
}

/// A pool that holds its folders, and waits to hear the size of its engine's blocks.
pub struct Storage {
    config: PoolConfig,
    _drives: Vec<DataDir>,
}

impl PoolOptions {
    /// What a tier from an earlier run takes up on `drive`.
    pub fn held_bytes(drive: &Path) -> u64 {
        data_dir::held_bytes(&drive.join(PART)).unwrap_or(0)
    }

    /// Other processes on this machine can read a `shareable` pool without a socket in between.
    pub fn reserve(&self, data: &DataOptions, shareable: bool) -> anyhow::Result<Storage> {
        let drives: Vec<_> = if self.nvme_dir.is_empty() {
            vec![data.open(PART)?]
        } else {
            let open = |root: &PathBuf| DataDir::open("--nvme-dir", root, PART);
            self.nvme_dir.iter().map(open).collect::<Result<_, _>>()?
        };
        let Size(capacity_bytes) = match self.nvme {
            Some(size) => size,
            None => Size::default_nvme(least_room_bytes(&drives)?),
        };
        let nvme = (capacity_bytes > 0).then(|| NvmeConfig {
            dirs: drives.iter().map(|drive| drive.path.clone()).collect(),
            capacity_bytes,
            write_bytes_per_second: self.nvme_write_rate,
        });
        let Size(dram_bytes) = self.dram.unwrap_or_else(Size::default_dram);
        let config = PoolConfig {
            nvme,
            shareable,
            eviction: self.eviction,
            ..PoolConfig::store(dram_bytes)
        };
        Ok(Storage { config, _drives: drives })
    }
}

/// Writes what it can of the pending blocks, before the process ends. It blocks.
pub fn save(pool: &Pool) {
    if !pool.flush_within(SAVE_LIMIT) {
        tracing::warn!("stopping before every KV block is on disk");
    }
}

/// Folders may share a disk, so their room does not add up.
fn least_room_bytes(drives: &[DataDir]) -> anyhow::Result<u64> {
    let least = drives
        .iter()
        .try_fold(u64::MAX, |least, drive| drive.room_bytes().map(|room| room.min(least)));
    least.context("cannot measure the disk")
}

impl Storage {
    /// A store has no `block_bytes`.
    pub fn open(&self, block_bytes: Option<usize>) -> anyhow::Result<Pool> {
        let PoolConfig { dram_bytes, nvme, .. } = &self.config;
        let dram = ByteSize(*dram_bytes);
        let disk = ByteSize(nvme.as_ref().map_or(0, |nvme| nvme.capacity_bytes));
        let pool =
            Pool::open(PoolConfig { block_bytes, ..self.config.clone() }).with_context(|| {
                format!("cannot open a KV pool with --dram {dram} and --nvme {disk}")
            })?;
        let folders = nvme.as_ref().map_or(&[][..], |nvme| &nvme.dirs);
        tracing::info!(%dram, nvme = %disk, ?folders, "KV pool open");
        Ok(pool)
    }
}
