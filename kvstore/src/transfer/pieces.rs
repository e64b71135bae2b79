//! A block's bytes, wherever they lie. An engine keeps each layer of a block in a place of its
//! own, and the carriers copy straight from and into those places.

use smallvec::SmallVec;

/// Slices that count as one run of bytes. None of them is empty.
#[derive(Clone)]
pub struct Pieces<Slice> {
    slices: SmallVec<[Slice; 1]>,
    total_bytes: usize,
}

/// What a put reads.
pub type Source<'a> = Pieces<&'a [u8]>;
/// What a get fills.
pub type Sink<'a> = Pieces<&'a mut [u8]>;

impl<Slice: AsRef<[u8]>> FromIterator<Slice> for Pieces<Slice> {
    fn from_iter<Slices: IntoIterator<Item = Slice>>(slices: Slices) -> Self {
        let filled = slices.into_iter().filter(|slice| !slice.as_ref().is_empty());
        let slices: SmallVec<[Slice; 1]> = filled.collect();
        Self { total_bytes: slices.iter().map(|slice| slice.as_ref().len()).sum(), slices }
    }
}

impl<Slice: AsRef<[u8]>> Pieces<Slice> {
    pub(super) fn whole(slice: Slice) -> Self {
        Self::from_iter([slice])
    }

    pub(super) fn len(&self) -> usize {
        self.total_bytes
    }
}

impl<'a> Source<'a> {
    /// The block's pieces in order, cut to at most `step_bytes` each.
    pub(super) fn steps(&self, step_bytes: usize) -> impl Iterator<Item = &'a [u8]> {
        self.slices.iter().flat_map(move |slice| slice.chunks(step_bytes))
    }
}

impl Sink<'_> {
    /// The buffer's pieces in order, cut to at most `step_bytes` each.
    pub(super) fn steps(&mut self, step_bytes: usize) -> impl Iterator<Item = &mut [u8]> {
        self.slices.iter_mut().flat_map(move |slice| slice.chunks_mut(step_bytes))
    }

    pub(super) fn leading(&mut self, mut bytes: usize) -> Sink<'_> {
        let cut = self.slices.iter_mut().map(|slice| {
            let length = slice.len().min(bytes);
            bytes -= length;
            &mut slice[..length]
        });
        cut.collect()
    }

    pub(super) fn zero(&mut self) {
        self.slices.iter_mut().for_each(|slice| slice.fill(0));
    }
}
