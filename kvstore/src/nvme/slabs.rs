//! The files that hold the blocks: arrays of equal slots with no headers, read and written by
//! direct I/O straight from the arena.
//!
//! They never grow into the disk's last free space, which the sessions beside them need.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use super::{Checksum, Location};
use crate::{BlockId, dram::Frame};

const SLAB_BYTES: u64 = 1 << 30;
const EXTENSION: &str = "slab";
/// The free space that is left to others: this much, or an eighth of a small file system.
const HEADROOM_BYTES: u64 = 256 << 20;

/// The number of a block's place on disk, counted across all slabs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub u64);

/// Why a block was not written.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    /// A slot that the files already cover may still do.
    #[error("no room to grow")]
    NoRoom,
    #[error(transparent)]
    Failed(#[from] io::Error),
}

#[derive(Clone)]
pub(crate) struct Slabs {
    dir: PathBuf,
    slot_bytes: u64,
    slots_per_slab: u64,
}

impl Slabs {
    pub fn new(dir: PathBuf, slot_bytes: u64) -> Self {
        Self { dir, slot_bytes, slots_per_slab: (SLAB_BYTES / slot_bytes).max(1) }
    }

    /// Gives back the space of all but the first `slots`.
    pub fn truncate(&self, slots: u64) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            let Some(slab) = slab_number(&path) else { continue };
            let kept_slots = slots.saturating_sub(slab.saturating_mul(self.slots_per_slab));
            let kept_bytes = kept_slots * self.slot_bytes;
            if kept_bytes == 0 {
                fs::remove_file(path)?;
            } else if fs::metadata(&path)?.len() > kept_bytes {
                File::options().write(true).open(path)?.set_len(kept_bytes)?;
            }
        }
        Ok(())
    }

    pub fn write(&self, id: &BlockId, slot: Slot, frame: &Frame) -> Result<Checksum, WriteError> {
        let (file, offset) = self.open(slot, File::options().write(true).create(true))?;
        let grows = file.metadata()?.len() < offset + self.slot_bytes;
        if grows {
            let disk = rustix::fs::fstatvfs(&file).map_err(io::Error::from)?;
            let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
            if !has_room(bytes(disk.f_blocks), bytes(disk.f_bavail), self.slot_bytes) {
                return Err(WriteError::NoRoom);
            }
        }
        match file.write_all_at(frame.padded(), offset) {
            Ok(()) => Ok(Checksum::of(id, frame.block())),
            Err(error) if grows && is_out_of_room(&error) => Err(WriteError::NoRoom),
            Err(error) => Err(error.into()),
        }
    }

    /// Fails unless `frame` now holds the very bytes that were written for `id`.
    pub fn read(&self, id: &BlockId, location: Location, frame: &mut Frame) -> io::Result<()> {
        let (file, offset) = self.open(location.slot, File::options().read(true))?;
        file.read_exact_at(frame.padded_mut(), offset)?;
        if Checksum::of(id, frame.block()) != location.checksum {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "wrong checksum"));
        }
        Ok(())
    }

    /// Opening costs little beside a block's transfer, and a tier of any size then holds no
    /// descriptors.
    fn open(&self, slot: Slot, options: &mut OpenOptions) -> io::Result<(File, u64)> {
        let path = self.dir.join(format!("{:05}.{EXTENSION}", slot.0 / self.slots_per_slab));
        let file = match options.mode(0o600).custom_flags(libc::O_DIRECT).open(&path) {
            // The file system has no direct I/O.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                options.custom_flags(0).open(&path)
            }
            opened => opened,
        };
        Ok((file?, slot.0 % self.slots_per_slab * self.slot_bytes))
    }
}

/// A file system with no fixed size reports a size of zero.
fn has_room(disk_bytes: u64, free_bytes: u64, wanted_bytes: u64) -> bool {
    disk_bytes == 0 || free_bytes >= wanted_bytes + HEADROOM_BYTES.min(disk_bytes / 8)
}

fn is_out_of_room(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

fn slab_number(path: &Path) -> Option<u64> {
    path.extension().filter(|extension| *extension == EXTENSION)?;
    path.file_stem()?.to_str()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PoolConfig, dram::arena};

    #[test]
    fn the_headroom_is_smaller_on_a_small_disk() {
        const MIB: u64 = 1 << 20;
        for (disk_bytes, headroom_bytes) in [(500_000 * MIB, 256 * MIB), (64 * MIB, 8 * MIB)] {
            assert!(has_room(disk_bytes, headroom_bytes + MIB, MIB));
            assert!(!has_room(disk_bytes, headroom_bytes + MIB - 1, MIB));
        }
        assert!(has_room(0, 0, MIB));
    }

    #[test]
    fn slots_continue_across_slabs_and_truncation_cuts_across_them() {
        let dir = tempfile::tempdir().unwrap();
        let slabs = Slabs::new(dir.path().into(), 12_288);
        let config = PoolConfig { block_bytes: 12_288, dram_bytes: 1 << 16, nvme: None };
        let mut frame = arena::map(&config).unwrap().remove(0);
        let (id, boundary) = (BlockId::from_bytes([1; 32]), slabs.slots_per_slab);
        let slots = [0, boundary - 1, boundary, boundary + 1, 2 * boundary];
        let locations = slots.map(|number| {
            frame.block_mut()[..8].copy_from_slice(&number.to_le_bytes());
            let checksum = slabs.write(&id, Slot(number), &frame).unwrap();
            Location { slot: Slot(number), checksum, sequence: 0 }
        });
        let mut readable =
            || locations.map(|location| slabs.read(&id, location, &mut frame).is_ok());
        assert_eq!(readable(), [true; 5]);
        slabs.truncate(boundary + 1).unwrap();
        assert_eq!(readable(), [true, true, true, false, false]);
    }
}
