//! Huge-page memory for packed weights.
//!
//! Decoding streams every weight once a token, and small pages would cost it a TLB miss every
//! 4 KiB. A matrix is often smaller than a huge page, so many share one mapping.
#![allow(unsafe_code)]

use std::{
    io,
    ops::{Deref, DerefMut, Range},
    slice,
    sync::Arc,
};

use memmap2::{MmapMut, MmapRaw};

use super::pairs::{LINE_PAIRS, Pair};

/// Only the pages that are written take memory.
const MAPPING_PAIRS: usize = 64 << 20;

/// Hands out slabs that never overlap.
#[derive(Default)]
pub struct Arena {
    unused: Option<Slab>,
}

/// Zeroed pairs that start on a cache line.
pub struct Slab {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Arena {
    pub fn take(&mut self, pairs: usize) -> io::Result<Slab> {
        let mut slab = match self.unused.take() {
            Some(unused) if unused.len() >= pairs => unused,
            _ => Slab::map(pairs.max(MAPPING_PAIRS))?,
        };
        let end = slab.range.start + pairs;
        let rest = end.next_multiple_of(LINE_PAIRS).min(slab.range.end)..slab.range.end;
        self.unused = Some(Slab { mapping: Arc::clone(&slab.mapping), range: rest });
        slab.range.end = end;
        Ok(slab)
    }
}

impl Slab {
    fn map(pairs: usize) -> io::Result<Self> {
        let mapping = MmapMut::map_anon(pairs * size_of::<Pair>())?;
        // A kernel without huge pages is only slower.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(Self { mapping: Arc::new(mapping.into()), range: 0..pairs })
    }

    fn start(&self) -> *mut Pair {
        self.mapping.as_mut_ptr().cast::<Pair>().wrapping_add(self.range.start)
    }
}

impl Deref for Slab {
    type Target = [Pair];

    fn deref(&self) -> &[Pair] {
        // SAFETY: the range lies in the mapping, which `self` keeps alive, and no other slab has it.
        unsafe { slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl DerefMut for Slab {
    fn deref_mut(&mut self) -> &mut [Pair] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}
