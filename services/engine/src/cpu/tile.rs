//! The one inner loop: a few rows times a few vectors of columns, summed in registers.
//!
//! Each sum runs over the depth in order, by itself. So a row's bits depend on neither the rows
//! beside it nor the thread that computes it, which is what makes the engine batch-invariant.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    pairs::{Encoding, Pair},
    simd::Simd,
};

/// The most rows in a tile.
pub const TILE_ROWS: usize = 6;
/// The most vectors across a tile, on any instruction set.
pub const MOST_VECTORS: usize = 4;
/// The most columns in a tile, on any instruction set.
pub const MOST_COLUMNS: usize = 64;
/// The depth is walked in strides of this many pairs.
pub const STRIDE_PAIRS: usize = 16;
/// The pairs in a cache line.
pub const LINE_PAIRS: usize = 16;

/// Splits `rows` into tiles of nearly equal height: a short one would leave the multipliers idle.
#[inline(always)]
pub fn tiles_of(rows: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let height = rows.len().div_ceil(rows.len().div_ceil(TILE_ROWS).max(1)).max(1);
    rows.clone().step_by(height).map(move |first| first..rows.end.min(first + height))
}

/// The right-hand side of a product.
pub trait Columns: Copy {
    /// The encoding of both sides.
    const ENCODING: Encoding;
    /// The distance from one step of the depth to the next.
    fn pitch(self) -> usize;
    /// The pairs from one column on, at the start of one stride.
    fn at(&self, stride: usize, column: usize) -> &[Pair];
}

/// The left-hand side of a product, and where the result goes.
pub struct Product<'a> {
    pub rows: usize,
    pub left: &'a [Pair],
    pub left_pitch: usize,
    /// The width, in units of `S::TILE_COLUMNS`.
    pub column_tiles: usize,
    /// The depth, in units of [`STRIDE_PAIRS`].
    pub strides: usize,
    pub output: &'a mut [f32],
    pub output_pitch: usize,
    /// Equal pieces of memory that will be needed soon. They are fetched under the arithmetic.
    pub upcoming: &'a [&'a [Pair]],
}

impl Product<'_> {
    /// Writes the unscaled sums.
    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S, columns: impl Columns) {
        match self.rows {
            1 => self.of_height::<S, _, 1>(simd, columns),
            2 => self.of_height::<S, _, 2>(simd, columns),
            3 => self.of_height::<S, _, 3>(simd, columns),
            4 => self.of_height::<S, _, 4>(simd, columns),
            5 => self.of_height::<S, _, 5>(simd, columns),
            _ => self.of_height::<S, _, TILE_ROWS>(simd, columns),
        }
    }

    #[inline(always)]
    fn of_height<S: Simd, C: Columns, const ROWS: usize>(self, simd: S, columns: C) {
        simd.enter(
            #[inline(always)]
            move || {
                let length = self.upcoming.first().map_or(0, |piece| piece.len());
                let share =
                    length.div_ceil(self.column_tiles * self.strides * LINE_PAIRS) * LINE_PAIRS;
                let mut fetched = 0;
                for column in (0..self.column_tiles).map(|tile| tile * S::TILE_COLUMNS) {
                    let mut sums = [[simd.splat_int(0); MOST_VECTORS]; ROWS];
                    for stride in 0..self.strides {
                        if fetched < length {
                            for piece in self.upcoming {
                                prefetch(&piece[fetched..length.min(fetched + share)]);
                            }
                            fetched += share;
                        }
                        let left = &self.left[stride * STRIDE_PAIRS..];
                        accumulate(simd, &mut sums, left, self.left_pitch, columns, stride, column);
                    }
                    for (row, sums) in sums.iter().enumerate() {
                        let output =
                            &mut self.output[row * self.output_pitch + column..][..S::TILE_COLUMNS];
                        for (output, &sums) in output.chunks_exact_mut(S::LANES).zip(sums) {
                            simd.store(output, C::ENCODING.total(simd, sums));
                        }
                    }
                }
            },
        );
    }
}

/// Adds one stride of the depth to `sums`.
#[inline(always)]
fn accumulate<S: Simd, C: Columns, const ROWS: usize>(
    simd: S,
    sums: &mut [[S::Ints; MOST_VECTORS]; ROWS],
    left: &[Pair],
    left_pitch: usize,
    columns: C,
    stride: usize,
    column: usize,
) {
    let left = &left[..(ROWS - 1) * left_pitch + STRIDE_PAIRS];
    let mut right = [&[][..]; MOST_VECTORS];
    for (vector, right) in right.iter_mut().enumerate().take(S::TILE_VECTORS) {
        *right = &columns.at(stride, column + vector * S::LANES)
            [..(STRIDE_PAIRS - 1) * columns.pitch() + S::LANES];
    }
    for step in 0..STRIDE_PAIRS {
        let mut vectors = [simd.splat_int(0); MOST_VECTORS];
        for (vector, right) in vectors.iter_mut().zip(right).take(S::TILE_VECTORS) {
            // SAFETY: `right` was cut above to end with the last step's vector.
            *vector = unsafe {
                right.as_ptr().add(step * columns.pitch()).cast::<S::Ints>().read_unaligned()
            };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `left` was cut above to end with the last row's last step.
            let pair = simd.splat_int(unsafe { *left.get_unchecked(row * left_pitch + step) });
            for (sum, vector) in sums.iter_mut().zip(vectors).take(S::TILE_VECTORS) {
                *sum = C::ENCODING.accumulate(simd, *sum, pair, vector);
            }
        }
    }
}

/// Starts to bring 32-bit `values` into the L2 cache.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    for line in values.iter().step_by(LINE_PAIRS) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no visible effect, and every x86-64 CPU has it.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(line).cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
