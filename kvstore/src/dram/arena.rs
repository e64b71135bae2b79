//! The pool's memory: one mapping, cut once into frames that never overlap.
//!
//! A [`Frame`] owns its bytes as a `Box` would, so no mistake in the pool's accounting can reuse
//! memory under a reader or a transfer. All of the crate's unsafe code is here.

#![allow(unsafe_code)]

use std::{
    io, slice,
    sync::{Arc, Weak},
    thread,
};

use memmap2::{Advice, MmapMut, MmapRaw};

use crate::{OpenError, PoolConfig};

/// What direct I/O needs of addresses, offsets and lengths.
const ALIGNMENT_BYTES: usize = 4096;
/// A cached tail, its copy, and room to go on.
const MIN_FRAMES: u64 = 4;
/// One huge page. Each step holds the process's address-space lock, so steps are short.
const PREFAULT_STEP_BYTES: usize = 2 << 20;
const PREFAULT_NICENESS: i32 = 10;

/// The memory of one block, padded for direct I/O.
pub(crate) struct Frame {
    mapping: Arc<MmapRaw>,
    offset: usize,
    block_bytes: usize,
}

impl Frame {
    /// The room that a block takes on every tier.
    pub fn padded_bytes(block_bytes: usize) -> usize {
        block_bytes.div_ceil(ALIGNMENT_BYTES).saturating_mul(ALIGNMENT_BYTES)
    }

    pub fn block(&self) -> &[u8] {
        &self.padded()[..self.block_bytes]
    }

    pub fn block_mut(&mut self) -> &mut [u8] {
        let length = self.block_bytes;
        &mut self.padded_mut()[..length]
    }

    pub fn padded(&self) -> &[u8] {
        let length = Self::padded_bytes(self.block_bytes);
        // SAFETY: `map` gave this range of the zero-filled mapping to this frame alone, the `Arc`
        // keeps it mapped, and writing to it takes `&mut self`.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(self.offset), length) }
    }

    pub fn padded_mut(&mut self) -> &mut [u8] {
        let length = Self::padded_bytes(self.block_bytes);
        // SAFETY: as in `padded`, and `&mut self` excludes every other borrow of the range.
        unsafe { slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.offset), length) }
    }
}

/// Maps as many frames as fit, in address order, and starts faulting them in.
pub(crate) fn map(config: &PoolConfig) -> Result<Vec<Frame>, OpenError> {
    let &PoolConfig { block_bytes, dram_bytes, .. } = config;
    if block_bytes == 0 {
        return Err(OpenError::EmptyBlock);
    }
    let frame_bytes = Frame::padded_bytes(block_bytes);
    let needed_bytes = MIN_FRAMES.saturating_mul(frame_bytes as u64);
    if dram_bytes < needed_bytes {
        return Err(OpenError::DramTooSmall { dram_bytes, needed_bytes });
    }
    let frames = usize::try_from(dram_bytes).unwrap_or(usize::MAX) / frame_bytes;
    let mapping = MmapMut::map_anon(frames * frame_bytes)
        .map_err(|source| OpenError::Memory { dram_bytes, source })?;
    let mapping = Arc::new(MmapRaw::from(mapping));

    let weak = Arc::downgrade(&mapping);
    if let Err(error) = mapping.advise(Advice::HugePage) {
        tracing::debug!(%error, "the KV pool has no huge pages");
    }
    let prefault = move || {
        if let Err(error) = prefault(&weak) {
            tracing::debug!(%error, "the KV pool's pages will be faulted in on first use");
        }
    };
    thread::Builder::new().name("kv-prefault".into()).spawn(prefault).map_err(OpenError::Thread)?;

    let frame =
        |index| Frame { mapping: mapping.clone(), offset: index * frame_bytes, block_bytes };
    Ok((0..frames).map(frame).collect())
}

/// The first touch of a page is ten times slower than a copy, so this takes it off the request
/// path. It changes no contents, and ends early if the pool is dropped.
fn prefault(mapping: &Weak<MmapRaw>) -> io::Result<()> {
    // SAFETY: a system call without pointers. On Linux it affects only the calling thread.
    unsafe { libc::nice(PREFAULT_NICENESS) };
    let mut offset = 0;
    while let Some(mapping) = mapping.upgrade().filter(|mapping| offset < mapping.len()) {
        let length = PREFAULT_STEP_BYTES.min(mapping.len() - offset);
        mapping.advise_range(Advice::PopulateWrite, offset, length)?;
        offset += length;
        // Better to lose the core here than while holding the address-space lock.
        thread::yield_now();
    }
    Ok(())
}
