//! Rows times packed weights, with the normalisation before and the gate or residual after fused in.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    math::{Norm, silu},
    pairs::Pair,
    panels::Panels,
    simd::{Simd, with_simd},
    threads::{self, SharedOutput},
    tile::{LINE_PAIRS, MOST_COLUMNS, Product, STRIDE_PAIRS, TILE_ROWS, tiles_of},
};

/// Rows are taken in bands of this size, which stay in the L2 cache while the weights stream by.
const BAND_BYTES: usize = 256 << 10;
/// Fewer rows than this are encoded faster than another thread can be told about them.
const ENCODED_TOGETHER: usize = 8;

/// The rows on the left of a product.
struct Encoded {
    pairs: Vec<Pair>,
    pitch: usize,
    scales: Vec<f32>,
}

impl Panels {
    /// Adds the projection of each row of `input` to that row of `output`.
    pub fn add_product(&self, input: &[f32], norm: Option<&Norm>, output: &mut [f32]) {
        with_simd!(self.instructions, |simd| {
            let left = self.encode(simd, input, norm);
            self.multiply(simd, &left, output);
        });
    }

    fn encode<S: Simd>(&self, simd: S, input: &[f32], norm: Option<&Norm>) -> Encoded {
        let rows = input.len() / self.inputs;
        // An odd number of lines keeps the rows of a tile in different cache sets.
        let pitch = ((self.depth / LINE_PAIRS) | 1) * LINE_PAIRS;
        let (mut pairs, mut scales) = (vec![0; rows * pitch], vec![0.0; rows]);
        let group = (rows / (4 * threads::count())).max(ENCODED_TOGETHER);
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

    fn multiply<S: Simd>(&self, simd: S, left: &Encoded, output: &mut [f32]) {
        let rows = left.scales.len();
        let bands = size_of_val(left.pairs.as_slice()).div_ceil(BAND_BYTES).max(1);
        let band_rows = rows.div_ceil(bands).next_multiple_of(TILE_ROWS).max(TILE_ROWS);
        let panels = self.scales.len() / S::TILE_COLUMNS;
        let output = SharedOutput::new(output);
        threads::for_each_run(rows.div_ceil(band_rows) * panels, 1, |run| {
            simd.enter(
                #[inline(always)]
                || {
                    for item in run {
                        let first_row = item / panels * band_rows;
                        let band = first_row..rows.min(first_row + band_rows);
                        // SAFETY: each band and panel is one item, and so is run once.
                        unsafe { self.multiply_panel(simd, left, band, item % panels, &output) };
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
        output: &SharedOutput,
    ) {
        let width = S::TILE_COLUMNS >> usize::from(self.gated);
        let first_output = panel * width;
        let outputs = width.min(self.outputs - first_output);
        let tiles = tiles_of(band);
        let next = self.panel::<S>(panel + 1).pairs;
        let share = next.len().div_ceil(tiles.len()).max(1).next_multiple_of(LINE_PAIRS);
        let mut upcoming = next.chunks(share);
        let mut sums = [0.0; TILE_ROWS * MOST_COLUMNS];
        for tile in tiles {
            let product = Product {
                rows: tile.len(),
                left: &left.pairs[tile.start * left.pitch..],
                left_pitch: left.pitch,
                strides: self.depth / STRIDE_PAIRS,
                output: &mut sums,
                output_pitch: S::TILE_COLUMNS,
                upcoming: upcoming.next().unwrap_or_default(),
            };
            product.multiply(simd, self.panel::<S>(panel));
            for (row, sums) in tile.zip(sums.chunks_exact_mut(S::TILE_COLUMNS)) {
                self.finish(simd, panel, left.scales[row], sums);
                // SAFETY: the caller has these rows and columns to itself.
                let output = unsafe { output.part(row * self.outputs + first_output, outputs) };
                add_to(simd, output, sums);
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

#[inline(always)]
fn add_to<S: Simd>(simd: S, output: &mut [f32], values: &[f32]) {
    let whole = output.len() / S::LANES * S::LANES;
    let (vectors, rest) = output.split_at_mut(whole);
    for (output, values) in vectors.chunks_exact_mut(S::LANES).zip(values.chunks_exact(S::LANES)) {
        simd.store(output, simd.add(simd.load(output), simd.load(values)));
    }
    for (output, value) in rest.iter_mut().zip(&values[whole..]) {
        *output += value;
    }
}
