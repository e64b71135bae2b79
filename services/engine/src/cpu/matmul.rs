//! Rows times packed weights, with the normalisation before and the gate or residual after fused in.
#![allow(unsafe_code)]

use std::{cell::RefCell, ops::Range};

use super::{
    crew,
    math::{Norm, silu},
    pairs::{self, LINE_PAIRS},
    panels::Panels,
    simd::{Simd, with_simd},
    threads::{self, SharedOutput},
    tile::{EMPTY_SLICE, MOST_VECTORS, Product, Slice, TILE_ROWS, prefetch, row_of},
};

/// Rows are taken in bands of this size, which stay in the L2 cache while the weights stream by.
const BAND_BYTES: usize = 256 << 10;
/// Fewer tiles than this are encoded faster than another thread can be told about them.
const ENCODED_TOGETHER: usize = 2;
/// Output rows lie too far apart for the hardware to foresee, so they are fetched this far ahead.
const ROWS_AHEAD: usize = 16;

thread_local! {
    /// Kept between products, which would otherwise spend time on clearing new memory.
    static ENCODED: RefCell<Vec<Slice>> = RefCell::default();
}

/// What becomes of the values that the output holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Replace,
    Add,
}

/// The rows on the left of a product.
struct Encoded<'a> {
    slices: &'a [Slice],
    scales: Vec<f32>,
}

impl Panels {
    /// Writes the projection of each row of `input` to that row of `output`.
    pub fn product(&self, input: &[f32], norm: Option<&Norm>, write: Write, output: &mut [f32]) {
        ENCODED.with_borrow_mut(|buffer| {
            with_simd!(self.instructions, |simd| {
                let left = self.encode(simd, input, norm, buffer);
                self.multiply(simd, &left, write, output);
            });
        });
    }

    fn encode<'a, S: Simd>(
        &self,
        simd: S,
        input: &[f32],
        norm: Option<&Norm>,
        buffer: &'a mut Vec<Slice>,
    ) -> Encoded<'a> {
        let (rows, lines) = (input.len() / self.inputs, self.depth / LINE_PAIRS);
        let tiles = rows.div_ceil(TILE_ROWS);
        buffer.resize(buffer.len().max(tiles * lines), EMPTY_SLICE);
        let (slices, mut scales) = (&mut buffer[..tiles * lines], vec![0.0; rows]);

        let group = (tiles / (4 * crew::size())).max(ENCODED_TOGETHER);
        let targets = slices.chunks_mut(group * lines).zip(scales.chunks_mut(group * TILE_ROWS));
        let groups = input.chunks(group * TILE_ROWS * self.inputs).zip(targets);
        threads::for_each(groups, |(input, (slices, scales))| {
            let mut values = vec![0.0; 2 * self.depth];
            simd.enter(
                #[inline(always)]
                || {
                    for (row, (input, scale)) in input.chunks(self.inputs).zip(scales).enumerate() {
                        values[..self.inputs].copy_from_slice(input);
                        if let Some(norm) = norm {
                            norm.apply(simd, &mut values);
                        }
                        *scale = pairs::encode(simd, &values, row_of(slices, lines, row));
                    }
                },
            );
        });
        Encoded { slices, scales }
    }

    fn multiply<S: Simd>(&self, simd: S, left: &Encoded, write: Write, output: &mut [f32]) {
        let (rows, lines, panels) = (left.scales.len(), self.depth / LINE_PAIRS, self.count::<S>());
        let bands = size_of_val(left.slices).div_ceil(BAND_BYTES).max(1);
        let band_rows = rows.div_ceil(bands).next_multiple_of(TILE_ROWS).max(TILE_ROWS);
        let output = SharedOutput::new(output);
        threads::for_each_run(rows.div_ceil(band_rows) * panels, |run| {
            simd.enter(
                #[inline(always)]
                || {
                    let mut sums = simd.buffer(band_rows.min(rows) * S::TILE_COLUMNS);
                    let sums = bytemuck::cast_slice_mut(&mut sums);
                    for item in run {
                        let (first_row, panel) = (item / panels * band_rows, item % panels);
                        let band = first_row..rows.min(first_row + band_rows);
                        let next = self.panel::<S>((panel + 1) % panels);
                        // A single pass is one steady read, which the hardware follows best alone.
                        let fetched = if band.len() > TILE_ROWS { S::TILE_VECTORS } else { 0 };
                        let product = Product {
                            left: &left.slices[first_row / TILE_ROWS * lines..],
                            rows: band.len(),
                            lines,
                            columns: S::TILE_COLUMNS,
                            output: sums,
                            upcoming: &next.strips[..fetched],
                        };
                        product.multiply(simd, &self.panel::<S>(panel));
                        let sums = Sums { values: sums, row_scales: &left.scales, band, panel };
                        // SAFETY: each band and panel is one item, and so is run once.
                        unsafe { self.finish(simd, sums, write, &output) };
                    }
                },
            );
        });
    }

    /// Scales and gates `sums`, and writes them out.
    ///
    /// # Safety
    ///
    /// No other thread may be writing this panel's columns of this band's rows.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, simd: S, sums: Sums, write: Write, output: &SharedOutput) {
        let Sums { values, row_scales, band, panel } = sums;
        let width = S::TILE_COLUMNS >> usize::from(self.gated);
        let (first, count) = (panel * width, width.min(self.outputs - panel * width));
        // SAFETY: the caller has these rows and columns to itself.
        let part = |row: usize| unsafe { output.part(row * self.outputs + first, count) };
        let scales = &self.scales[panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS];
        let biases = &self.biases[panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS];

        for (row, values) in band.clone().zip(values.chunks_exact(S::TILE_COLUMNS)) {
            if row + ROWS_AHEAD < band.end {
                prefetch(part(row + ROWS_AHEAD));
            }
            let mut vectors = [simd.splat(0.0); MOST_VECTORS];
            for (index, vector) in vectors.iter_mut().enumerate().take(S::TILE_VECTORS) {
                let at = index * S::LANES;
                let scale = simd.mul(simd.load(&scales[at..]), simd.splat(row_scales[row]));
                *vector = simd.mul_add(simd.load(&values[at..]), scale, simd.load(&biases[at..]));
            }
            if self.gated {
                for index in 0..S::TILE_VECTORS / 2 {
                    vectors[index] =
                        simd.mul(silu(simd, vectors[2 * index]), vectors[2 * index + 1]);
                }
            }
            for (output, vector) in
                part(row).chunks_mut(S::LANES).zip(vectors).take(S::TILE_VECTORS)
            {
                write.apply(simd, output, vector);
            }
        }
    }
}

/// The raw product of one band of rows and one panel.
struct Sums<'a> {
    values: &'a [f32],
    row_scales: &'a [f32],
    band: Range<usize>,
    panel: usize,
}

impl Write {
    /// `output` is shorter than a vector at the end of a row.
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, output: &mut [f32], vector: S::Floats) {
        match (self, output.len() == S::LANES) {
            (Self::Replace, true) => simd.store(output, vector),
            (Self::Add, true) => simd.store(output, simd.add(simd.load(output), vector)),
            (_, false) => {
                for (output, &value) in
                    output.iter_mut().zip(bytemuck::cast_slice::<_, f32>(&[vector]))
                {
                    *output = if self == Self::Add { *output + value } else { value };
                }
            }
        }
    }
}
