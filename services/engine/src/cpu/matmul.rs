//! Rows times packed weights, with the normalisation before and the gate or residual after fused in.
#![allow(unsafe_code)]

use std::{cell::RefCell, ops::Range};

use super::{
    crew,
    math::{Norm, silu},
    pairs::Pair,
    panels::Panels,
    simd::{Simd, with_simd},
    threads::{self, SharedOutput},
    tile::{LINE_PAIRS, MOST_COLUMNS, Product, STRIDE_PAIRS, TILE_ROWS, prefetch, tiles_of},
};

/// Rows are taken in bands of this size, which stay in the L2 cache while the weights stream by.
const BAND_BYTES: usize = 256 << 10;
/// Fewer rows than this are encoded faster than another thread can be told about them.
const ENCODED_TOGETHER: usize = 8;

thread_local! {
    /// Kept between products, which would otherwise spend time on clearing new memory.
    static ENCODED_PAIRS: RefCell<Vec<Pair>> = RefCell::default();
}

/// What becomes of the values that the output holds.
#[derive(Clone, Copy)]
pub enum Write {
    Replace,
    Add,
}

/// The rows on the left of a product.
struct Encoded<'a> {
    pairs: &'a [Pair],
    pitch: usize,
    scales: Vec<f32>,
}

impl Panels {
    /// Writes the projection of each row of `input` to that row of `output`.
    pub fn product(&self, input: &[f32], norm: Option<&Norm>, write: Write, output: &mut [f32]) {
        ENCODED_PAIRS.with_borrow_mut(|pairs| {
            with_simd!(self.instructions, |simd| {
                let left = self.encode(simd, input, norm, pairs);
                self.multiply(simd, &left, write, output);
            });
        });
    }

    fn encode<'a, S: Simd>(
        &self,
        simd: S,
        input: &[f32],
        norm: Option<&Norm>,
        buffer: &'a mut Vec<Pair>,
    ) -> Encoded<'a> {
        let rows = input.len() / self.inputs;
        // An odd number of lines keeps the rows of a tile in different cache sets.
        let pitch = ((self.depth / LINE_PAIRS) | 1) * LINE_PAIRS;
        buffer.resize(buffer.len().max(rows * pitch), 0);
        let (pairs, mut scales) = (&mut buffer[..rows * pitch], vec![0.0; rows]);
        let group = (rows / (4 * crew::size())).max(ENCODED_TOGETHER);
        let targets = pairs.chunks_mut(group * pitch).zip(scales.chunks_mut(group));
        threads::for_each(
            input.chunks(group * self.inputs).zip(targets),
            |(input, (pairs, scales))| {
                let mut values = vec![0.0; 2 * self.depth];
                simd.enter(
                    #[inline(always)]
                    || {
                        let rows = input.chunks(self.inputs).zip(pairs.chunks_mut(pitch));
                        for ((row, pairs), scale) in rows.zip(scales) {
                            values[..self.inputs].copy_from_slice(row);
                            if let Some(norm) = norm {
                                norm.apply(simd, &mut values);
                            }
                            *scale = S::WEIGHTS.encode(simd, &values, &mut pairs[..self.depth]);
                        }
                    },
                );
            },
        );
        Encoded { pairs, pitch, scales }
    }

    fn multiply<S: Simd>(&self, simd: S, left: &Encoded, write: Write, output: &mut [f32]) {
        let rows = left.scales.len();
        let bands = size_of_val(left.pairs).div_ceil(BAND_BYTES).max(1);
        let band_rows = rows.div_ceil(bands).next_multiple_of(TILE_ROWS).max(TILE_ROWS);
        let panels = self.count::<S>();
        let output = SharedOutput::new(output);
        threads::for_each_run(rows.div_ceil(band_rows) * panels, 1, |run| {
            simd.enter(
                #[inline(always)]
                || {
                    for item in run {
                        let first_row = item / panels * band_rows;
                        let band = first_row..rows.min(first_row + band_rows);
                        // SAFETY: each band and panel is one item, and so is run once.
                        unsafe {
                            self.multiply_panel(simd, left, band, item % panels, write, &output)
                        };
                    }
                },
            );
        });
    }

    /// # Safety
    ///
    /// No other thread may be writing this panel's columns of these rows.
    #[inline(always)]
    unsafe fn multiply_panel<S: Simd>(
        &self,
        simd: S,
        left: &Encoded,
        band: Range<usize>,
        panel: usize,
        write: Write,
        output: &SharedOutput,
    ) {
        let width = S::TILE_COLUMNS >> usize::from(self.gated);
        let first_output = panel * width;
        let outputs = width.min(self.outputs - first_output);
        let tiles = tiles_of(band);
        let (current, next) =
            (self.panel::<S>(panel), self.panel::<S>((panel + 1) % self.count::<S>()));
        // A single pass is one steady read, which the hardware follows best by itself.
        let fetched_strips = if tiles.len() > 1 { S::TILE_VECTORS } else { 0 };
        let share = (S::LANES * self.depth).div_ceil(tiles.len()).next_multiple_of(LINE_PAIRS);
        let mut sums = [0.0; TILE_ROWS * MOST_COLUMNS];
        for (pass, tile) in tiles.enumerate() {
            let upcoming = next.strips.map(|strip| {
                &strip[strip.len().min(pass * share)..strip.len().min((pass + 1) * share)]
            });
            // SAFETY: the caller has these rows and columns to itself.
            let part =
                |row: usize| unsafe { output.part(row * self.outputs + first_output, outputs) };
            // Rows lie too far apart for the hardware to foresee.
            tile.clone().for_each(|row| prefetch(part(row)));
            let product = Product {
                rows: tile.len(),
                column_tiles: 1,
                left: &left.pairs[tile.start * left.pitch..],
                left_pitch: left.pitch,
                strides: self.depth / STRIDE_PAIRS,
                output: &mut sums,
                output_pitch: S::TILE_COLUMNS,
                upcoming: &upcoming[..fetched_strips],
            };
            product.multiply(simd, &current);
            for (row, sums) in tile.zip(sums.chunks_exact_mut(S::TILE_COLUMNS)) {
                self.finish(simd, panel, left.scales[row], sums);
                write.apply(simd, part(row), sums);
            }
        }
    }

    /// Turns one row of a tile's sums into outputs, at the start of the same slice.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, panel: usize, row_scale: f32, sums: &mut [f32]) {
        let scales = &self.scales[panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS];
        let biases = &self.biases[panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS];
        for vector in 0..S::TILE_VECTORS {
            let at = vector * S::LANES;
            let scale = simd.mul(simd.load(&scales[at..]), simd.splat(row_scale));
            let value = simd.mul_add(simd.load(&sums[at..]), scale, simd.load(&biases[at..]));
            simd.store(&mut sums[at..], value);
        }
        if self.gated {
            for vector in 0..S::TILE_VECTORS / 2 {
                let gate = simd.load(&sums[2 * vector * S::LANES..]);
                let up = simd.load(&sums[(2 * vector + 1) * S::LANES..]);
                simd.store(&mut sums[vector * S::LANES..], simd.mul(silu(simd, gate), up));
            }
        }
    }
}

impl Write {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, output: &mut [f32], values: &[f32]) {
        let whole = output.len() / S::LANES * S::LANES;
        let (vectors, rest) = output.split_at_mut(whole);
        let adds = matches!(self, Self::Add);
        for (output, values) in
            vectors.chunks_exact_mut(S::LANES).zip(values.chunks_exact(S::LANES))
        {
            let old = if adds { simd.load(output) } else { simd.splat(0.0) };
            simd.store(output, simd.add(old, simd.load(values)));
        }
        for (output, value) in rest.iter_mut().zip(&values[whole..]) {
            *output = if adds { *output + value } else { *value };
        }
    }
}
