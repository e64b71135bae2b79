//! A product, cut into tiles: a few rows times a few vectors of columns, summed in registers.
//!
//! Each sum is an exact integer. So a row's bits depend on neither the rows beside it, the thread
//! that computes it nor the order of the arithmetic, which is what makes the engine batch-invariant.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::{
    folding,
    pairs::{LINE_PAIRS, Line, Pair},
    simd::Simd,
};

/// The most rows in a tile.
pub const TILE_ROWS: usize = 6;
/// The most vectors across a tile, on any instruction set.
pub const MOST_VECTORS: usize = 4;
/// The most columns in a tile, on any instruction set.
pub const MOST_COLUMNS: usize = 64;

/// One line of the depth for each row of a tile. The left-hand side of a product is an array of
/// these, `[tile][line]`, so that the inner loop reads it at fixed offsets.
pub type Slice = [Line; TILE_ROWS];
pub const EMPTY_SLICE: Slice = [[0; LINE_PAIRS]; TILE_ROWS];

/// A loop of at most [`TILE_ROWS`] rounds, written out. Sums stay in registers only if every index
/// is a constant, and the compiler does not unroll a loop that has assembly in it.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!($index in [0, 1, 2, 3, 4, 5], $count, $body)
    };
    ($index:ident in [$($value:literal),*], $count:expr, $body:block) => {$(
        if let Some($index) = (0..$count).nth($value) $body
    )*};
}
pub(super) use unrolled;

/// One row of a left-hand side that is `lines` deep.
#[inline(always)]
pub fn row_of(left: &mut [Slice], lines: usize, row: usize) -> impl Iterator<Item = &mut Line> {
    left[row / TILE_ROWS * lines..][..lines]
        .iter_mut()
        .map(move |slice| &mut slice[row % TILE_ROWS])
}

/// The right-hand side of a product.
pub trait Columns: Copy {
    /// The distance from one pair of the depth to the next.
    fn pitch(self) -> usize;
    /// The pairs from one column on, at the start of one line of the depth.
    fn at(&self, line: usize, column: usize) -> &[Pair];
}

/// The left-hand side of a product, and where the result goes.
pub struct Product<'a> {
    pub left: &'a [Slice],
    pub rows: usize,
    /// The depth.
    pub lines: usize,
    /// A multiple of `S::TILE_COLUMNS`.
    pub columns: usize,
    /// Gets the unscaled sums, as `[row][column]`.
    pub output: &'a mut [f32],
    /// Equal pieces of memory that will be needed soon. They are fetched under the arithmetic.
    pub upcoming: &'a [&'a [Pair]],
}

impl Product<'_> {
    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S, right: impl Columns) {
        let Self { left, rows, lines, columns, output, upcoming } = self;
        let shares = rows.div_ceil(TILE_ROWS) * columns / S::TILE_COLUMNS * lines;
        let upcoming = &mut Upcoming::new(upcoming, shares);
        let (whole, rest) =
            left[..rows.div_ceil(TILE_ROWS) * lines].split_at(rows / TILE_ROWS * lines);
        let (output, last_output) = output.split_at_mut(rows / TILE_ROWS * TILE_ROWS * columns);
        let tiles = Tiles { left: whole, lines, columns, output, upcoming };
        if folding::pays(simd, rows, lines) {
            folding::run(simd, tiles, right);
        } else if !whole.is_empty() {
            tiles.run::<S, _, TILE_ROWS>(simd, right);
        }
        let last = Tiles { left: rest, lines, columns, output: last_output, upcoming };
        match rows % TILE_ROWS {
            1 => last.run::<S, _, 1>(simd, right),
            2 => last.run::<S, _, 2>(simd, right),
            3 => last.run::<S, _, 3>(simd, right),
            4 => last.run::<S, _, 4>(simd, right),
            5 => last.run::<S, _, 5>(simd, right),
            _ => {}
        }
    }
}

/// The part of a product whose tiles have one height.
pub struct Tiles<'a, 'upcoming> {
    pub left: &'a [Slice],
    pub lines: usize,
    pub columns: usize,
    pub output: &'a mut [f32],
    pub upcoming: &'a mut Upcoming<'upcoming>,
}

impl Tiles<'_, '_> {
    #[inline(always)]
    fn run<S: Simd, C: Columns, const ROWS: usize>(self, simd: S, right: C) {
        simd.enter(
            #[inline(always)]
            move || {
                let Self { left, lines, columns, output, upcoming } = self;
                for column in (0..columns).step_by(S::TILE_COLUMNS) {
                    for (left, output) in left.chunks(lines).zip(output.chunks_mut(ROWS * columns))
                    {
                        let mut sums = [[simd.splat_int(0); MOST_VECTORS]; ROWS];
                        for (line, slice) in left.iter().enumerate() {
                            upcoming.fetch_share();
                            accumulate(simd, &mut sums, slice, right, line, column);
                        }
                        for (row, sums) in sums.iter().enumerate() {
                            let output = &mut output[row * columns + column..][..S::TILE_COLUMNS];
                            for (output, &sums) in output.chunks_exact_mut(S::LANES).zip(sums) {
                                simd.store(output, simd.to_floats(sums));
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Adds one line of the depth to `sums`.
#[inline(always)]
fn accumulate<S: Simd, C: Columns, const ROWS: usize>(
    simd: S,
    sums: &mut [[S::Ints; MOST_VECTORS]; ROWS],
    left: &Slice,
    right: C,
    line: usize,
    column: usize,
) {
    let strips = Strips::<S, MOST_VECTORS>::of(&right, line, column);
    for step in 0..LINE_PAIRS {
        let vectors = strips.vectors(simd, step);
        unrolled!(row < ROWS, {
            let pairs = &left[row];
            let pair = simd.splat_int(pairs[step]);
            unrolled!(vector < S::TILE_VECTORS, {
                sums[row][vector] = simd.dot_i16(sums[row][vector], pair, vectors[vector]);
            });
        });
    }
}

/// One line of the depth of up to `VECTORS` vectors of columns, and at most a tile's.
pub struct Strips<'a, S, const VECTORS: usize> {
    strips: [&'a [Pair]; VECTORS],
    pitch: usize,
    width: PhantomData<S>,
}

impl<'a, S: Simd, const VECTORS: usize> Strips<'a, S, VECTORS> {
    #[inline(always)]
    pub fn of(right: &'a impl Columns, line: usize, column: usize) -> Self {
        let (mut strips, pitch) = ([&[][..]; VECTORS], right.pitch());
        for (vector, strip) in strips.iter_mut().enumerate().take(S::TILE_VECTORS) {
            *strip =
                &right.at(line, column + vector * S::LANES)[..(LINE_PAIRS - 1) * pitch + S::LANES];
        }
        Self { strips, pitch, width: PhantomData }
    }

    /// The columns' pairs at one step of the line.
    #[inline(always)]
    pub fn vectors(&self, simd: S, step: usize) -> [S::Ints; VECTORS] {
        assert!(step < LINE_PAIRS);
        let mut vectors = [simd.splat_int(0); VECTORS];
        for (vector, strip) in vectors.iter_mut().zip(self.strips).take(S::TILE_VECTORS) {
            // SAFETY: each strip was cut to end with the last step's vector.
            *vector =
                unsafe { strip.as_ptr().add(step * self.pitch).cast::<S::Ints>().read_unaligned() };
        }
        vectors
    }
}

/// Equal pieces of memory, fetched side by side and a share at a time.
pub struct Upcoming<'a> {
    pieces: &'a [&'a [Pair]],
    remaining: usize,
    share: usize,
}

impl<'a> Upcoming<'a> {
    #[inline(always)]
    fn new(pieces: &'a [&'a [Pair]], shares: usize) -> Self {
        let remaining = pieces.first().map_or(0, |piece| piece.len());
        Self {
            pieces,
            remaining,
            share: remaining.div_ceil(shares.max(1) * LINE_PAIRS) * LINE_PAIRS,
        }
    }

    #[inline(always)]
    pub fn fetch_share(&mut self) {
        if self.remaining > 0 {
            let share = self.share.min(self.remaining);
            for piece in self.pieces {
                prefetch(&piece[piece.len() - self.remaining..][..share]);
            }
            self.remaining -= share;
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
