//! The pool's errors. A stored block that is lost or damaged is not among them: that is a miss.

use std::{io, path::PathBuf};

/// Guards leave no room in DRAM. Drop some guards and try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("every block of the KV pool is in use")]
pub struct PoolFull;

/// Why a pool did not open. Each needs a change by the operator.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OpenError {
    #[error("a KV block of {block_bytes} bytes is not between 1 byte and 1 GiB")]
    BlockSize { block_bytes: usize },
    #[error("{dram_bytes} bytes of DRAM are too few: the KV pool needs at least {needed_bytes}")]
    DramTooSmall { dram_bytes: u64, needed_bytes: u64 },
    #[error("cannot reserve {dram_bytes} bytes of DRAM for the KV pool")]
    Memory { dram_bytes: u64, source: io::Error },
    #[error("the NVMe tier needs 1 to 64 different folders, with under 16 TiB of it in each")]
    Drives,
    #[error("the KV folder {} is in use by another process", dir.display())]
    InUse { dir: PathBuf },
    #[error(
        "{} has format version {version}, from a newer Hearth: upgrade, or delete that folder",
        dir.display()
    )]
    NewerFormat { dir: PathBuf, version: u32 },
    #[error("cannot use the KV folder {}", dir.display())]
    Folder { dir: PathBuf, source: io::Error },
    #[error("cannot start a thread of the KV pool")]
    Thread(#[source] io::Error),
}
