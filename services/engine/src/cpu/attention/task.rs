//! One piece of attention: a run of a sequence's tokens, and the query heads that share a KV head.
//!
//! Its rows are ordered by token, then by head. It reads each stretch of the context once.

use std::{array, f32::consts::LOG2_E, ops::Range};

use hearth_kvstore::BLOCK_TOKENS;

use super::{
    heads::Heads,
    operands::{Keys, Pages, Values},
    softmax::{STRETCH_BLOCKS, STRETCH_TOKENS, Softmax},
    totals::Sink,
};
use crate::{
    batch::Span,
    cpu::{
        pairs::Pair,
        simd::Simd,
        tile::{Product, STRIDE_PAIRS, TILE_ROWS, tiles_of},
    },
};

pub struct Task<'a> {
    pub heads: Heads<'a>,
    pub span: &'a Span<'a>,
    pub kv_head: usize,
    pub positions: Range<usize>,
    /// The rows of the first position, in the batch and in the output.
    pub input_row: usize,
    pub output_row: usize,
}

/// What a row needs beside its encoded query.
struct Query {
    scale: f32,
    /// The tokens that it may see.
    visible: usize,
}

impl Task<'_> {
    pub fn rows(&self) -> usize {
        self.positions.len() * self.heads.layout.group()
    }

    pub fn stretches(&self) -> usize {
        self.positions.end.div_ceil(STRETCH_TOKENS)
    }

    /// A row's token, counted from the task's first, and its query head.
    pub fn token_and_head(&self, row: usize) -> (usize, usize) {
        let group = self.heads.layout.group();
        (row / group, self.kv_head * group + row % group)
    }

    /// Gives `sink` each row's softmax and weighted values over each of `stretches`.
    #[inline(always)]
    pub fn walk<S: Simd>(&self, simd: S, stretches: Range<usize>, sink: &mut impl Sink<S>) {
        let width = self.heads.layout.width;
        let (queries, encoded) = self.encode_queries(simd);
        let mut scores = [0.0; TILE_ROWS * STRETCH_TOKENS];
        let mut weights = [0; TILE_ROWS * STRETCH_TOKENS / 2];
        let mut sums = vec![0.0; TILE_ROWS * width];
        for stretch in stretches {
            let (pages, count) = self.pages(stretch);
            let (next, next_count) = self.pages(stretch + 1);
            let (next_keys, next_values) =
                (next.map(|page| page.keys), next.map(|page| page.values));
            for tile in tiles_of(0..self.rows()) {
                let fetched = if tile.start == 0 { next_count } else { 0 };
                let scoring = Product {
                    rows: tile.len(),
                    left: &encoded[tile.start * width / 2..],
                    left_pitch: width / 2,
                    column_tiles: (count * BLOCK_TOKENS).div_ceil(S::TILE_COLUMNS),
                    strides: width / 2 / STRIDE_PAIRS,
                    output: &mut scores,
                    output_pitch: STRETCH_TOKENS,
                    upcoming: &next_keys[..fetched],
                };
                scoring.multiply(simd, Keys(&pages));

                let mut softmaxes = [Softmax::new(simd); TILE_ROWS];
                for (index, query) in queries[tile.clone()].iter().enumerate() {
                    softmaxes[index] = Softmax::of_stretch(
                        simd,
                        &pages[..count],
                        query.scale,
                        query.visible.saturating_sub(stretch * STRETCH_TOKENS),
                        &mut scores[index * STRETCH_TOKENS..],
                        &mut weights[index * STRETCH_TOKENS / 2..],
                    );
                }

                let weighing = Product {
                    rows: tile.len(),
                    left: &weights,
                    left_pitch: STRETCH_TOKENS / 2,
                    column_tiles: width / S::TILE_COLUMNS,
                    strides: count,
                    output: &mut sums,
                    output_pitch: width,
                    upcoming: &next_values[..fetched],
                };
                weighing.multiply(simd, Values { pages: &pages, width });
                for (index, row) in tile.enumerate() {
                    sink.add(simd, row, softmaxes[index], &sums[index * width..][..width]);
                }
            }
        }
    }

    #[inline(always)]
    fn encode_queries<S: Simd>(&self, simd: S) -> (Vec<Query>, Vec<Pair>) {
        let layout = self.heads.layout;
        let mut values = vec![0.0; layout.width];
        let mut encoded = vec![0; self.rows() * layout.width / 2];
        let mut queries = Vec::with_capacity(self.rows());
        for (row, pairs) in encoded.chunks_exact_mut(layout.width / 2).enumerate() {
            let (token, head) = self.token_and_head(row);
            let scale = self.heads.encode(simd, self.input_row + token, head, &mut values, pairs);
            queries.push(Query {
                scale: scale * LOG2_E / (layout.head_size as f32).sqrt(),
                visible: self.positions.start + token + 1,
            });
        }
        (queries, encoded)
    }

    /// A stretch's pages, and how many of them exist. The last one stands in for the others, since
    /// a wide tile may reach past it.
    #[inline(always)]
    fn pages(&self, stretch: usize) -> (Pages<'_>, usize) {
        let (first, blocks) = (stretch * STRETCH_BLOCKS, self.positions.end.div_ceil(BLOCK_TOKENS));
        let pages = array::from_fn(|index| {
            let block = self.span.block((first + index).min(blocks - 1));
            self.heads.layout.page(block, self.heads.layer, self.kv_head)
        });
        (pages, blocks.saturating_sub(first).min(STRETCH_BLOCKS))
    }
}
