//! Whole tiles with a third fewer multiplications, for CPUs whose adders would otherwise idle.
//!
//! Winograd's identity folds two steps of a dot product into one multiplication:
//!
//! ```text
//! a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁
//! ```
//!
//! The last two terms belong to a row or to a column alone, so they are summed once. Two rows in
//! three are folded and the third is multiplied plainly, which keeps multipliers and adders equally
//! busy. All of it is exact, so the sums have the same bits as those of [`tile`](super::tile).

use smallvec::{SmallVec, smallvec};

use super::{
    pairs::LINE_PAIRS,
    simd::Simd,
    tile::{Columns, Slice, Strips, TILE_ROWS, Tiles, unrolled},
};

/// The width of a folded tile. A wider one would leave no registers for the additions.
const VECTORS: usize = 2;
/// With fewer rows, the columns' own terms cost more than folding saves.
const FEWEST_ROWS: usize = 2 * TILE_ROWS;

type Sums<S> = [<S as Simd>::Ints; VECTORS];

/// Whether to fold a product of this shape. Lines are folded in twos.
#[inline(always)]
pub fn pays(simd: impl Simd, rows: usize, lines: usize) -> bool {
    simd.has_spare_adders() && rows >= FEWEST_ROWS && lines.is_multiple_of(2)
}

const fn is_folded(row: usize) -> bool {
    row % 3 != 1
}

#[inline(always)]
pub fn run<S: Simd>(simd: S, tiles: Tiles, right: impl Columns) {
    simd.enter(
        #[inline(always)]
        move || {
            let Tiles { left, lines, columns, output, upcoming } = tiles;
            let mut row_terms: SmallVec<[_; 64]> = smallvec![[0; TILE_ROWS]; left.len() / lines];
            for (terms, left) in row_terms.iter_mut().zip(left.chunks(lines)) {
                *terms = terms_of_rows(simd, left);
            }
            for column in (0..columns).step_by(VECTORS * S::LANES) {
                let column_terms = terms_of_columns(simd, right, lines, column);
                let tiles = left.chunks(lines).zip(output.chunks_mut(TILE_ROWS * columns));
                for ((left, output), row_terms) in tiles.zip(&row_terms) {
                    let mut sums = [[simd.splat_int(0); VECTORS]; TILE_ROWS];
                    for row in (0..TILE_ROWS).filter(|&row| is_folded(row)) {
                        for (sum, column_term) in sums[row].iter_mut().zip(column_terms) {
                            *sum = simd.sub_ints(column_term, simd.splat_int(row_terms[row]));
                        }
                    }
                    for (index, slices) in left.as_chunks().0.iter().enumerate() {
                        upcoming.fetch_share();
                        accumulate(simd, &mut sums, slices, right, 2 * index, column);
                    }
                    for (row, sums) in sums.iter().enumerate() {
                        let output = &mut output[row * columns + column..][..VECTORS * S::LANES];
                        for (output, &sums) in output.chunks_exact_mut(S::LANES).zip(sums) {
                            simd.store(output, simd.to_floats(sums));
                        }
                    }
                }
            }
        },
    );
}

/// Adds two lines of the depth, from `line` on, to `sums`.
#[inline(always)]
fn accumulate<S: Simd>(
    simd: S,
    sums: &mut [Sums<S>; TILE_ROWS],
    [first, second]: &[Slice; 2],
    right: impl Columns,
    line: usize,
    column: usize,
) {
    let first_strips = Strips::<S, VECTORS>::of(&right, line, column);
    let second_strips = Strips::<S, VECTORS>::of(&right, line + 1, column);
    for step in 0..LINE_PAIRS {
        let (b0, b1) = (first_strips.vectors(simd, step), second_strips.vectors(simd, step));
        unrolled!(row < TILE_ROWS, {
            let (a0, a1) = (simd.splat_int(first[row][step]), simd.splat_int(second[row][step]));
            unrolled!(vector < VECTORS, {
                let (sum, b0, b1) = (sums[row][vector], b0[vector], b1[vector]);
                sums[row][vector] = if is_folded(row) {
                    simd.dot_i16(sum, simd.add_i16(a0, b1), simd.add_i16(a1, b0))
                } else {
                    simd.dot_i16(simd.dot_i16(sum, a0, b0), a1, b1)
                };
            });
        });
    }
}

/// `Σ a₀a₁` for each folded row of a tile.
#[inline(always)]
fn terms_of_rows<S: Simd>(simd: S, tile: &[Slice]) -> [i32; TILE_ROWS] {
    let mut sums = [simd.splat_int(0); TILE_ROWS];
    for [first, second] in tile.as_chunks().0 {
        for at in (0..LINE_PAIRS).step_by(S::LANES) {
            unrolled!(row < TILE_ROWS, {
                if is_folded(row) {
                    let (a0, a1) = (&first[row][at..], &second[row][at..]);
                    sums[row] = simd.dot_i16(sums[row], simd.load_ints(a0), simd.load_ints(a1));
                }
            });
        }
    }
    let mut terms = [0; TILE_ROWS];
    for (term, sum) in terms.iter_mut().zip(sums) {
        *term = bytemuck::cast_slice(&[sum]).iter().copied().fold(0, i32::wrapping_add);
    }
    terms
}

/// `−Σ b₀b₁` for each column of a tile.
#[inline(always)]
fn terms_of_columns<S: Simd>(simd: S, right: impl Columns, lines: usize, column: usize) -> Sums<S> {
    // Several sums, so that no multiplication waits for the one before it.
    const PARTS: usize = 4;
    let mut parts = [[simd.splat_int(0); VECTORS]; PARTS];
    for line in (0..lines).step_by(2) {
        let first = Strips::<S, VECTORS>::of(&right, line, column);
        let second = Strips::<S, VECTORS>::of(&right, line + 1, column);
        for steps in 0..LINE_PAIRS / PARTS {
            unrolled!(part < PARTS, {
                let step = steps * PARTS + part;
                let (b0, b1) = (first.vectors(simd, step), second.vectors(simd, step));
                unrolled!(vector < VECTORS, {
                    parts[part][vector] = simd.dot_i16(parts[part][vector], b0[vector], b1[vector]);
                });
            });
        }
    }
    let mut terms = [simd.splat_int(0); VECTORS];
    for sums in parts {
        for (term, sum) in terms.iter_mut().zip(sums) {
            *term = simd.sub_ints(*term, sum);
        }
    }
    terms
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use crate::cpu::{
        pairs::{LARGEST_INTEGER, LINE_PAIRS, Pair},
        simd::{InstructionSet, with_simd},
        tile::{Columns, EMPTY_SLICE, Product, TILE_ROWS},
    };

    const COLUMNS: usize = 128;

    /// `[depth][column]`.
    impl Columns for &[Pair] {
        fn pitch(self) -> usize {
            COLUMNS
        }

        fn at(&self, line: usize, column: usize) -> &[Pair] {
            &self[line * LINE_PAIRS * COLUMNS + column..]
        }
    }

    #[test]
    fn sums_are_exact_at_the_largest_integers() {
        let mut random = StdRng::seed_from_u64(1);
        let mut pair = || -> Pair {
            let choices = [LARGEST_INTEGER, -LARGEST_INTEGER, 1, -77];
            bytemuck::cast([(); 2].map(|()| choices[random.random_range(0..choices.len())]))
        };
        let dot = |a: Pair, b: Pair| {
            let [a, b] = [a, b].map(|pair| bytemuck::cast::<_, [i16; 2]>(pair).map(i32::from));
            a[0] * b[0] + a[1] * b[1]
        };
        for (rows, lines) in [(5_usize, 2), (12, 2), (13, 3), (23, 6), (400, 2)] {
            let mut left = vec![EMPTY_SLICE; rows.div_ceil(TILE_ROWS) * lines];
            left.as_flattened_mut().as_flattened_mut().fill_with(&mut pair);
            let right: Vec<_> = (0..lines * LINE_PAIRS * COLUMNS).map(|_| pair()).collect();
            let sum = |row: usize, column: usize| {
                let tile = &left[row / TILE_ROWS * lines..][..lines];
                let own = tile.iter().flat_map(|slice| slice[row % TILE_ROWS]);
                let products = own.zip(right.chunks(COLUMNS)).map(|(a, step)| dot(a, step[column]));
                products.fold(0, i32::wrapping_add) as f32
            };
            let expected: Vec<_> =
                (0..rows * COLUMNS).map(|at| sum(at / COLUMNS, at % COLUMNS)).collect();
            for instructions in InstructionSet::available() {
                let output = &mut vec![0.0; rows * COLUMNS];
                let product =
                    Product { left: &left, rows, lines, columns: COLUMNS, output, upcoming: &[] };
                with_simd!(instructions, |simd| product.multiply(simd, &right[..]));
                assert!(*output == expected, "{instructions}, {rows} rows, {lines} lines");
            }
        }
    }
}
