//! The pool's memory: one mapping, lent out as frames that never overlap.
//!
//! A [`Frame`] owns its bytes as a `Box` would. The arena itself keeps a bit for each page that is
//! lent, so no mistake in the pool's accounting can reuse memory under a reader or a transfer.

#![allow(unsafe_code)]

use std::{
    fmt, io,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    slice,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use memmap2::{Advice, MmapMut, MmapRaw};
use rustix::{
    fs::{MemfdFlags, SealFlags},
    mm::{MapFlags, ProtFlags},
};

use crate::{
    OpenError, PoolConfig,
    space::{PAGE_BYTES, Pages},
};

/// What freed memory is filled with, if the pool is asked to.
pub const POISON: u8 = 0xdb;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const PREFAULT_NICENESS: i32 = 10;

/// The memory that a pool's blocks are in. It stays mapped, at one address, while a clone lives.
#[derive(Clone)]
pub struct Arena(Arc<Mapping>);

struct Mapping {
    /// A little longer than the arena, so that the arena can start at a huge page.
    reservation: MmapRaw,
    /// The arena's part of the reservation.
    bytes: Range<usize>,
    memfd: Option<OwnedFd>,
    lent: Box<[AtomicU64]>,
    poison: bool,
}

impl Arena {
    /// Maps `pages`, and starts faulting them in.
    pub(super) fn map(pages: Pages, config: &PoolConfig) -> Result<Self, OpenError> {
        let mapping = Mapping::new(pages as usize, config)
            .map_err(|source| OpenError::Memory { dram_bytes: config.dram_bytes, source })?;
        let mapping = Arc::new(mapping);
        let weak = Arc::downgrade(&mapping);
        let prefault = move || {
            if let Err(error) = prefault(&weak) {
                tracing::debug!(%error, "the KV pool's pages will be faulted in on first use");
            }
        };
        let thread = thread::Builder::new().name("kv-prefault".into());
        thread.spawn(prefault).map_err(OpenError::Thread)?;
        Ok(Self(mapping))
    }

    /// What to register with a GPU or a network card. A guard's offset counts from its start, and
    /// only the bytes of a guard may be touched.
    pub fn address_range(&self) -> Range<*mut u8> {
        self.0.address(0)..self.0.address(self.0.bytes.len())
    }

    /// The file behind a shareable pool. Whoever is given it can map it to read, and no more.
    pub fn memfd(&self) -> Option<BorrowedFd<'_>> {
        self.0.memfd.as_ref().map(AsFd::as_fd)
    }

    /// # Panics
    /// If the frame would leave the arena, or overlap one that still exists.
    pub(super) fn lend(&self, page: Pages, block_bytes: usize) -> Frame {
        let offset = page as usize * PAGE_BYTES;
        let bytes = offset..offset + block_bytes.next_multiple_of(PAGE_BYTES);
        assert!(bytes.end <= self.0.bytes.len(), "a frame outside the arena");
        for (word, bits) in self.0.page_bits(bytes) {
            assert!(word.fetch_or(bits, Ordering::Acquire) & bits == 0, "memory lent twice");
        }
        Frame { mapping: self.0.clone(), offset, block_bytes }
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Arena").field("bytes", &self.0.bytes.len()).finish_non_exhaustive()
    }
}

impl Mapping {
    fn new(pages: usize, config: &PoolConfig) -> io::Result<Self> {
        let length = pages * PAGE_BYTES;
        let reservation = MmapRaw::from(MmapMut::map_anon(length + HUGE_PAGE_BYTES)?);
        let start = reservation.as_ptr().align_offset(HUGE_PAGE_BYTES);
        let mut mapping = Self {
            reservation,
            bytes: start..start + length,
            memfd: None,
            lent: (0..pages.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            poison: config.poison,
        };
        if config.shareable {
            mapping.memfd = Some(mapping.back_with_memfd()?);
        }
        if let Err(error) = mapping.reservation.advise_range(Advice::HugePage, start, length) {
            tracing::debug!(%error, "the KV pool has no huge pages");
        }
        Ok(mapping)
    }

    fn back_with_memfd(&mut self) -> io::Result<OwnedFd> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let memfd = rustix::fs::memfd_create("hearth-kv", flags)?;
        rustix::fs::ftruncate(&memfd, self.bytes.len() as u64)?;
        let (address, length) = (self.address(0).cast(), self.bytes.len());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces a part of our own reservation, of which nothing is lent yet.
        // Dropping the reservation unmaps it.
        unsafe { rustix::mm::mmap(address, length, access, flags, &memfd, 0) }?;
        // From here on, that mapping is the only way to change the bytes.
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&memfd, seals)?;
        Ok(memfd)
    }

    fn address(&self, offset: usize) -> *mut u8 {
        self.reservation.as_mut_ptr().wrapping_add(self.bytes.start + offset)
    }

    /// The words of `lent` that cover `bytes`, and which of their bits do.
    fn page_bits(&self, bytes: Range<usize>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let (first, end) = (bytes.start / PAGE_BYTES, bytes.end / PAGE_BYTES);
        (first / 64..end.div_ceil(64)).map(move |word| {
            let from = |page: usize| u64::MAX.unbounded_shl(page.saturating_sub(word * 64) as u32);
            (&self.lent[word], from(first) & !from(end))
        })
    }

    fn fault_in(&self, offset: usize) -> io::Result<()> {
        let length = HUGE_PAGE_BYTES.min(self.bytes.len() - offset);
        let start = self.bytes.start + offset;
        if self.memfd.is_some() {
            // Most hosts give shared memory huge pages only when asked this way, and only for a
            // range that has a page already. Where it fails, small pages will do.
            self.reservation.advise_range(Advice::PopulateWrite, start, PAGE_BYTES)?;
            // SAFETY: the range is ours, and the advice changes no contents.
            unsafe { libc::madvise(self.address(offset).cast(), length, libc::MADV_COLLAPSE) };
        }
        self.reservation.advise_range(Advice::PopulateWrite, start, length)
    }
}

/// The first touch of a page is ten times slower than a copy, so this takes it off the request
/// path. It changes no contents, and ends early if the pool is dropped.
fn prefault(mapping: &Weak<Mapping>) -> io::Result<()> {
    // SAFETY: a system call without pointers. On Linux it affects only the calling thread.
    unsafe { libc::nice(PREFAULT_NICENESS) };
    let mut offset = 0;
    while let Some(mapping) = mapping.upgrade().filter(|mapping| offset < mapping.bytes.len()) {
        // Each step holds the process's address-space lock, so steps are short.
        mapping.fault_in(offset)?;
        offset += HUGE_PAGE_BYTES;
        // Better to lose the core here than while holding that lock.
        thread::yield_now();
    }
    Ok(())
}

/// The memory of one block, padded to whole pages for direct I/O.
pub(crate) struct Frame {
    mapping: Arc<Mapping>,
    offset: usize,
    block_bytes: usize,
}

impl Frame {
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn block(&self) -> &[u8] {
        &self.padded()[..self.block_bytes]
    }

    pub fn block_mut(&mut self) -> &mut [u8] {
        let length = self.block_bytes;
        &mut self.padded_mut()[..length]
    }

    pub fn padded(&self) -> &[u8] {
        // SAFETY: `lend` gave this range of the zero-filled mapping to this frame alone, the `Arc`
        // keeps it mapped, and writing to it takes `&mut self`.
        unsafe { slice::from_raw_parts(self.mapping.address(self.offset), self.padded_bytes()) }
    }

    pub fn padded_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `padded`, and `&mut self` excludes every other borrow of the range.
        unsafe { slice::from_raw_parts_mut(self.mapping.address(self.offset), self.padded_bytes()) }
    }

    fn padded_bytes(&self) -> usize {
        self.block_bytes.next_multiple_of(PAGE_BYTES)
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        if self.mapping.poison {
            self.padded_mut().fill(POISON);
        }
        for (word, bits) in self.mapping.page_bits(self.offset..self.offset + self.padded_bytes()) {
            word.fetch_and(!bits, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "memory lent twice")]
    fn frames_may_touch_but_not_overlap() {
        let arena = Arena::map(200, &PoolConfig::store(0)).unwrap();
        drop(arena.lend(0, 200 * PAGE_BYTES));
        let frames = [(0, 63), (63, 66), (130, 70)];
        let _frames = frames.map(|(page, pages)| arena.lend(page, pages * PAGE_BYTES));
        drop(arena.lend(129, 1));
        arena.lend(129, PAGE_BYTES + 1);
    }
}
