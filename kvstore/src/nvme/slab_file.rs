//! The file that holds a drive's blocks, with no headers. They are read and written by direct I/O
//! straight from the arena, neighbours in one call.
//!
//! It grows ahead of the writes, and never into the disk's last free space, which the sessions
//! beside it need.

use std::{
    fs::{self, File},
    io::{self, IoSlice, IoSliceMut},
    ops::Range,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::OnceLock,
};

use rustix::{
    fs::FallocateFlags,
    io::{Errno, preadv, pwritev, retry_on_intr},
};

use crate::space::{PAGE_BYTES, Pages, bytes_of};

/// The free space that is left to others: this much, or an eighth of a small file system.
const HEADROOM_BYTES: u64 = 256 << 20;

pub(crate) struct SlabFile {
    path: PathBuf,
    /// Opened at first use, so that a pool starts although its disk is full or failing.
    file: OnceLock<File>,
}

impl SlabFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: OnceLock::new() }
    }

    /// Gives back the space past `most`, and returns the pages that are left.
    pub fn cut_to(&self, most: Pages) -> Pages {
        let metadata = fs::metadata(&self.path).ok().filter(fs::Metadata::is_file);
        let bytes = metadata.map_or(0, |metadata| metadata.len());
        if bytes > bytes_of(most)
            && let Err(error) = self.file().and_then(|file| file.set_len(bytes_of(most)))
        {
            tracing::warn!(%error, "cannot cut an NVMe file to its capacity");
        }
        (bytes.min(bytes_of(most)) / PAGE_BYTES as u64) as Pages
    }

    /// False if the disk, a quota or the file system's limit leaves no room.
    pub fn grow(&self, from: Pages, to: Pages) -> io::Result<bool> {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};

        let (file, added_bytes) = (self.file()?, bytes_of(to - from));
        let disk = rustix::fs::fstatvfs(file)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        if !has_room(bytes(disk.f_blocks), bytes(disk.f_bavail), added_bytes) {
            return Ok(false);
        }
        let allocate =
            || rustix::fs::fallocate(file, FallocateFlags::empty(), bytes_of(from), added_bytes);
        let grown = match retry_on_intr(allocate) {
            Err(Errno::OPNOTSUPP) => file.set_len(bytes_of(to)),
            grown => grown.map_err(io::Error::from),
        };
        match grown {
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                Ok(false)
            }
            grown => grown.map(|()| true),
        }
    }

    /// Writes whole pages, back to back from `page` on.
    pub fn write(&self, page: Pages, mut blocks: &mut [IoSlice<'_>]) -> io::Result<()> {
        let (file, mut offset) = (self.file()?, bytes_of(page));
        while !blocks.is_empty() {
            let written = some(retry_on_intr(|| pwritev(file, blocks, offset))?)?;
            IoSlice::advance_slices(&mut blocks, written);
            offset += written as u64;
        }
        Ok(())
    }

    /// Has the file system drop the pages' contents. They then read as zeros.
    pub fn erase(&self, pages: Range<Pages>) -> io::Result<()> {
        let (offset, length) = (bytes_of(pages.start), bytes_of(pages.end - pages.start));
        let (file, punch) = (self.file()?, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE);
        let allocate = |flags| retry_on_intr(|| rustix::fs::fallocate(file, flags, offset, length));
        Ok(allocate(punch).and_then(|()| allocate(FallocateFlags::empty()))?)
    }

    /// Reads whole pages, back to back from `page` on.
    pub fn read(&self, page: Pages, mut blocks: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        let (file, mut offset) = (self.file()?, bytes_of(page));
        while !blocks.is_empty() {
            let read = some(retry_on_intr(|| preadv(file, blocks, offset))?)?;
            IoSliceMut::advance_slices(&mut blocks, read);
            offset += read as u64;
        }
        Ok(())
    }

    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        let file = match options.custom_flags(libc::O_DIRECT).open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                tracing::info!(path = %self.path.display(), "no direct I/O here; using the page cache");
                options.custom_flags(0).open(&self.path)?
            }
            opened => opened?,
        };
        Ok(self.file.get_or_init(|| file))
    }
}

fn some(bytes: usize) -> io::Result<usize> {
    if bytes == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
}

/// A file system with no fixed size reports a size of zero.
fn has_room(disk_bytes: u64, free_bytes: u64, wanted_bytes: u64) -> bool {
    disk_bytes == 0 || free_bytes >= wanted_bytes + HEADROOM_BYTES.min(disk_bytes / 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_headroom_is_smaller_on_a_small_disk() {
        const MIB: u64 = 1 << 20;
        for (disk_bytes, headroom_bytes) in [(500_000 * MIB, 256 * MIB), (64 * MIB, 8 * MIB)] {
            assert!(has_room(disk_bytes, headroom_bytes + MIB, MIB));
            assert!(!has_room(disk_bytes, headroom_bytes + MIB - 1, MIB));
        }
        assert!(has_room(0, 0, MIB));
    }
}
