//! The data folder. One process at a time holds each of its parts, so a gateway and a worker may
//! share one. Only its owner can read what it keeps.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

#[derive(clap::Args)]
pub struct DataOptions {
    /// Holds a gateway's sessions and a worker's NVMe tier [default: ~/.local/share/hearth]
    #[arg(long, env = "HEARTH_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

/// One part of the data folder.
pub struct DataDir {
    pub path: PathBuf,
    /// The kernel releases it however the process ends.
    _lock: File,
}

impl DataOptions {
    pub fn root(&self) -> anyhow::Result<PathBuf> {
        (self.data_dir.clone())
            .or_else(|| Some(dirs::data_dir()?.join("hearth")))
            .context("there is no home folder to keep data in; name one with --data-dir")
    }

    pub fn open(&self, part: &str) -> anyhow::Result<DataDir> {
        DataDir::open("--data-dir", &self.root()?, part)
    }
}

impl DataDir {
    /// `flag` named `root`. If that exists it keeps its permissions, since it may hold other things.
    pub fn open(flag: &str, root: &Path, part: &str) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use the data folder {}", root.display());
        let path = root.join(part);
        DirBuilder::new().recursive(true).mode(0o700).create(&path).with_context(unusable)?;
        let lock_path = path.with_extension("lock");
        let lock = File::options().create(true).append(true).mode(0o600).open(lock_path);
        let lock = lock.with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "the data folder {} is in use by another process. Stop that one, or name another \
                 folder with {flag}.",
                root.display(),
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
        }
    }

    /// The disk space that this part could have: what is free, and what it already holds.
    pub fn room_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.path)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(held_bytes(&self.path)?))
    }
}

pub fn held_bytes(folder: &Path) -> io::Result<u64> {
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
    fn it_is_private_and_each_part_has_one_holder() {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("data");
        let options = DataOptions { data_dir: Some(root.clone()) };
        let (first, sessions) = (options.open("pool").unwrap(), options.open("sessions").unwrap());
        for folder in [&root, &first.path, &sessions.path] {
            assert_eq!(fs::metadata(folder).unwrap().mode() & 0o777, 0o700);
        }
        let refusal = options.open("pool").err().unwrap().to_string();
        assert!(refusal.contains("in use by another process"), "{refusal}");
        drop(first);
        options.open("pool").unwrap();
    }
}
