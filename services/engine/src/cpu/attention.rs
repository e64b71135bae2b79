//! Causal attention, read straight from pool blocks.
//!
//! A task is a run of one sequence's tokens and all the query heads that share one KV head. It
//! walks the context once, a stretch at a time. Prefill and decode are the same code, and differ
//! only in the number of rows.
#![allow(unsafe_code)]

use std::{cmp::Reverse, f32::consts::LOG2_E, ops::Range};

use hearth_kvstore::BLOCK_TOKENS;

use super::{
    heads::Heads,
    kv_layout::Page,
    pairs::{Encoding, Pair},
    simd::Simd,
    softmax::{STRETCH_BLOCKS, STRETCH_TOKENS, Softmax},
    threads::{self, SharedOutput},
    tile::{Columns, Product, STRIDE_PAIRS, TILE_ROWS, tiles_of},
};
use crate::batch::{Queries, Span};

/// Enough rows to repay fetching a stretch, and few enough to share a short chunk between threads.
const TASK_ROWS: usize = 48;

struct Task<'a> {
    span: &'a Span<'a>,
    kv_head: usize,
    positions: Range<usize>,
    /// The rows of the first position.
    input_row: usize,
    output_row: usize,
}

/// Writes one row of attended heads for each of `queries`.
pub fn attend<S: Simd>(
    simd: S,
    heads: Heads,
    spans: &[Span],
    queries: Queries,
    attended: &mut [f32],
) {
    let layout = heads.layout;
    let task_tokens = (TASK_ROWS * layout.kv_heads / layout.query_heads).max(1);
    let mut tasks = Vec::new();
    let (mut span_row, mut output_row) = (0, 0);
    for span in spans {
        let offsets = queries.within(span);
        for first in offsets.clone().step_by(task_tokens) {
            let count = task_tokens.min(offsets.end - first);
            tasks.extend((0..layout.kv_heads).map(|kv_head| Task {
                span,
                kv_head,
                positions: span.start + first..span.start + first + count,
                input_row: span_row + first,
                output_row,
            }));
            output_row += count;
        }
        span_row += span.tokens.len();
    }
    // One head at a time stays in cache, and small tasks last let the threads finish together.
    tasks.sort_by_key(|task| (task.kv_head, Reverse(task.positions.len() * task.positions.end)));

    let output = SharedOutput::new(attended);
    threads::for_each(tasks.iter(), |task| {
        simd.enter(
            #[inline(always)]
            || task.run(simd, heads, &output),
        );
    });
}

impl Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, heads: Heads, output: &SharedOutput) {
        let Heads { layout, layer, .. } = heads;
        let (width, group) = (layout.width, layout.query_heads / layout.kv_heads);
        let rows = self.positions.len() * group;
        let head_of = |row: usize| self.kv_head * group + row % group;

        let mut scratch = vec![0.0; TILE_ROWS * width];
        let mut queries = vec![0; rows * width / 2];
        let mut query_scales = Vec::with_capacity(rows);
        for (row, pairs) in queries.chunks_exact_mut(width / 2).enumerate() {
            let scale = heads.encode(
                simd,
                self.input_row + row / group,
                head_of(row),
                &mut scratch[..width],
                pairs,
            );
            query_scales.push(scale * LOG2_E / (layout.head_size as f32).sqrt());
        }
        let visible: Vec<_> = (0..rows).map(|row| self.positions.start + row / group + 1).collect();

        let mut softmaxes = vec![Softmax::new(simd); rows];
        let mut sums = vec![0.0; rows * width];
        let mut scores = [0.0; TILE_ROWS * STRETCH_TOKENS];
        let mut weights = [0; TILE_ROWS * STRETCH_TOKENS / 2];
        let tiles = tiles_of(0..rows);
        let blocks = self.positions.end.div_ceil(BLOCK_TOKENS);
        for first_block in (0..blocks).step_by(STRETCH_BLOCKS) {
            let count = STRETCH_BLOCKS.min(blocks - first_block);
            // A wide tile may reach past the last block. It reads that one again, to no effect.
            let pages: [Page; STRETCH_BLOCKS] = std::array::from_fn(|index| {
                layout.page(
                    self.span.block(first_block + index.min(count - 1)),
                    layer,
                    self.kv_head,
                )
            });
            let next: [_; STRETCH_BLOCKS] = std::array::from_fn(|index| {
                let block = first_block + STRETCH_BLOCKS + index;
                let page = (block < blocks)
                    .then(|| layout.page_of(self.span.block(block), layer, self.kv_head));
                page.map(|page| page.split_at(page.len() / 2)).unwrap_or_default()
            });
            let (next_keys, next_values) =
                (next.map(|halves| halves.0), next.map(|halves| halves.1));

            for tile in tiles.clone() {
                let product = Product {
                    rows: tile.len(),
                    left: &queries[tile.start * width / 2..],
                    left_pitch: width / 2,
                    column_tiles: (count * BLOCK_TOKENS).div_ceil(S::TILE_COLUMNS),
                    strides: width / 2 / STRIDE_PAIRS,
                    output: &mut scores,
                    output_pitch: STRETCH_TOKENS,
                    upcoming: if tile.start == 0 { &next_keys } else { &[] },
                };
                product.multiply(simd, Keys(&pages));
                let mut stretch = [Softmax::new(simd); TILE_ROWS];
                for (index, row) in tile.clone().enumerate() {
                    stretch[index] = Softmax::of_stretch(
                        simd,
                        &pages[..count],
                        query_scales[row],
                        visible[row].saturating_sub(first_block * BLOCK_TOKENS),
                        &mut scores[index * STRETCH_TOKENS..],
                        &mut weights[index * STRETCH_TOKENS / 2..],
                    );
                }
                let product = Product {
                    rows: tile.len(),
                    left: &weights,
                    left_pitch: STRETCH_TOKENS / 2,
                    column_tiles: width / S::TILE_COLUMNS,
                    strides: count,
                    output: &mut scratch,
                    output_pitch: width,
                    upcoming: if tile.start == 0 { &next_values } else { &[] },
                };
                product.multiply(simd, Values { pages: &pages, width });
                for (index, row) in tile.enumerate() {
                    let blend = softmaxes[row].merge(simd, stretch[index]);
                    blend.apply(simd, &mut sums[row * width..][..width], &scratch[index * width..]);
                }
            }
        }

        for (row, sums) in sums.chunks_exact(width).enumerate() {
            let factor = softmaxes[row].denominator(simd).recip();
            let head = (self.output_row + row / group) * layout.query_heads + head_of(row);
            // SAFETY: each token and query head belongs to one task.
            let output = unsafe { output.part(head * layout.head_size, layout.head_size) };
            for (output, sum) in output.iter_mut().zip(sums) {
                *output = sum * factor;
            }
        }
    }
}

/// A stretch's keys: the columns are tokens, and the depth is the head's width.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a [Page<'a>; STRETCH_BLOCKS]);

impl Columns for Keys<'_> {
    const ENCODING: Encoding = Encoding::ScaledI16;

    #[inline(always)]
    fn pitch(self) -> usize {
        BLOCK_TOKENS
    }

    #[inline(always)]
    fn at(&self, stride: usize, token: usize) -> &[Pair] {
        &self.0[token / BLOCK_TOKENS].keys
            [stride * STRIDE_PAIRS * BLOCK_TOKENS + token % BLOCK_TOKENS..]
    }
}

/// A stretch's values: the columns are dimensions, and each block is one stride of the depth.
#[derive(Clone, Copy)]
struct Values<'a> {
    pages: &'a [Page<'a>; STRETCH_BLOCKS],
    width: usize,
}

const _: () = assert!(BLOCK_TOKENS == 2 * STRIDE_PAIRS);

impl Columns for Values<'_> {
    const ENCODING: Encoding = Encoding::ScaledI16;

    #[inline(always)]
    fn pitch(self) -> usize {
        self.width
    }

    #[inline(always)]
    fn at(&self, stride: usize, dimension: usize) -> &[Pair] {
        &self.pages[stride].values[dimension..]
    }
}
