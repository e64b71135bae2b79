//! The data folder. One process holds it at a time, and only its owner can read what it keeps.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

pub struct DataDir {
    pub pool: PathBuf,
    pub sessions: PathBuf,
    /// The kernel releases it however the process ends.
    _lock: File,
}

impl DataDir {
    /// A `root` that already exists keeps its permissions, since it may hold other things.
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use the data folder {}", root.display());
        let (pool, sessions) = (root.join("pool"), root.join("sessions"));
        for folder in [&pool, &sessions] {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(unusable)?;
        }
        let lock = File::options().create(true).append(true).mode(0o600).open(root.join("lock"));
        let lock = lock.with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { pool, sessions, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "the data folder {} is in use by another process. Stop that one, or name another \
                 folder with --data-dir.",
                root.display(),
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
        }
    }

    /// The disk space that the NVMe tier could have: what is free, and what it already holds.
    pub fn pool_room_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.pool)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(held_bytes(&self.pool)?))
    }
}

fn held_bytes(folder: &Path) -> io::Result<u64> {
    const STAT_BLOCK_BYTES: u64 = 512;
    let mut total = 0;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        total += metadata.blocks() * STAT_BLOCK_BYTES;
        if metadata.is_dir() {
            total += held_bytes(&entry.path())?;
        }
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_private_and_has_one_holder() {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("data");
        let first = DataDir::open(&root).unwrap();
        for folder in [&root, &first.pool, &first.sessions] {
            assert_eq!(fs::metadata(folder).unwrap().mode() & 0o777, 0o700);
        }
        let refusal = DataDir::open(&root).err().unwrap().to_string();
        assert!(refusal.contains("in use by another process"), "{refusal}");
        drop(first);
        DataDir::open(&root).unwrap();
    }
}
