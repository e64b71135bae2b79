//! One drive's folder, held by one process at a time.
//!
//! Its files live in `blocks-v<format>/`. A name cannot be torn or half written, so
//! no damage to a file can leave the format in doubt.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::OpenError;

const FORMAT_VERSION: u32 = 3;
/// Its records have no owners, and are read as they are.
const PREVIOUS_VERSION: u32 = 2;
const PREFIX: &str = "blocks-v";

pub(crate) struct Folder {
    lock: File,
    files: PathBuf,
}

impl Folder {
    /// Locks `dir`, and removes blocks of a format that is not read: they could never be hit, and would
    /// count against no capacity.
    pub fn open(dir: &Path) -> Result<Self, OpenError> {
        let failed = |source| OpenError::Folder { dir: dir.into(), source };
        let lock = create_private(dir).and_then(|()| File::open(dir)).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError::InUse { dir: dir.into() },
            TryLockError::Error(source) => failed(source),
        })?;
        let files = dir.join(format!("{PREFIX}{FORMAT_VERSION}"));
        let folder = Self { lock, files };

        let found = stores(dir).map_err(failed)?;
        if let Some((dir, version)) = found.iter().find(|(_, version)| *version > FORMAT_VERSION) {
            return Err(OpenError::NewerFormat { dir: dir.clone(), version: *version });
        }
        for (other, version) in found.iter().filter(|(path, _)| *path != folder.files) {
            if *version == PREVIOUS_VERSION && !folder.files.exists() {
                fs::rename(other, &folder.files).map_err(failed)?;
                continue;
            }
            tracing::info!(dir = %other.display(), "removing cached blocks of an older format");
            fs::remove_dir_all(other).map_err(failed)?;
        }
        create_private(&folder.files).map_err(failed)?;
        Ok(folder)
    }

    pub fn slab_path(&self) -> PathBuf {
        self.files.join("blocks.slab")
    }

    pub fn index_dir(&self) -> PathBuf {
        self.files.join("index")
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough while a child process, forked but not yet started, shares the file.
        let _ = self.lock.unlock();
    }
}

fn create_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// The folders in `dir` that a pool made, with their format versions.
fn stores(dir: &Path) -> io::Result<Vec<(PathBuf, u32)>> {
    let mut stores = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if let Some(version) = format_version(&path) {
            stores.push((path, version));
        }
    }
    Ok(stores)
}

fn format_version(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?;
    // A format may add numbers of its own to the name.
    let numbers = name.strip_prefix(PREFIX)?.split('-').map(|number| number.parse().ok());
    numbers.collect::<Option<Vec<u32>>>()?.first().copied()
}
