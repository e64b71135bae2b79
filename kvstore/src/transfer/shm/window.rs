//! Memory that two processes map. Its owner alone can write to it, and nobody can shrink it. The
//! other side never holds a reference into it, because it may change at any time.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::OwnedFd,
    ptr,
    sync::{Arc, Weak},
};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};

use crate::transfer::{MAX_BLOCK_BYTES, TransferError};

/// A peer's memory.
pub(in crate::transfer) struct Window {
    mapping: MmapRaw,
    inode: u64,
}

impl Window {
    pub(super) fn map(descriptor: &OwnedFd) -> Result<Self, TransferError> {
        // Reading past the end of a file that has shrunk would kill this process.
        if !fcntl_get_seals(descriptor).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(TransferError::Protocol("shared memory that is not sealed"));
        }
        let inode = fstat(descriptor).map_err(io::Error::from)?.st_ino;
        Ok(Self { mapping: MmapOptions::new().map_raw_read_only(descriptor)?, inode })
    }

    pub(super) fn copy(&self, offset: u64, into: &mut [u8]) -> Result<(), TransferError> {
        let end = offset.checked_add(into.len() as u64);
        if end.is_none_or(|end| end > self.mapping.len() as u64) {
            return Err(TransferError::Protocol("a handle outside its sender's memory"));
        }
        // SAFETY: the range lies within the mapping, whose file cannot shrink. `into` is borrowed
        // exclusively, and is not in this read-only mapping. If the peer writes meanwhile the copy
        // holds arbitrary bytes, and callers checksum the copy before they believe it.
        unsafe {
            let from = self.mapping.as_ptr().add(offset as usize);
            ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len());
        }
        Ok(())
    }
}

/// Gives all connections to a server one mapping of its arena, so that each page faults once.
#[derive(Default)]
pub(in crate::transfer) struct Windows(Mutex<Weak<Window>>);

impl Windows {
    pub(super) fn map(&self, descriptor: OwnedFd) -> Result<Arc<Window>, TransferError> {
        let window = Window::map(&descriptor)?;
        let mut latest = self.0.lock();
        let known = latest.upgrade().filter(|known| known.inode == window.inode);
        let window = known.unwrap_or_else(|| Arc::new(window));
        *latest = Arc::downgrade(&window);
        Ok(window)
    }
}

/// Room for one round of a client's blocks. Only the pages that are used take memory.
pub(super) struct Staging(MmapMut);

impl Staging {
    /// Creates the memory, and the descriptor that lets a server read it.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let descriptor = memfd_create("hearth-staging", flags)?;
        ftruncate(&descriptor, MAX_BLOCK_BYTES as u64)?;
        // SAFETY: nobody else has the file yet. The seals below keep its size, and leave this
        // mapping the only way to write to it.
        let mapping = unsafe { MmapMut::map_mut(&descriptor)? };
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        fcntl_add_seals(&descriptor, seals)?;
        Ok((Self(mapping), descriptor))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
