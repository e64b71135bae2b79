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
        simd::Simd,
        tile::{EMPTY_SLICE, Product, Slice, TILE_ROWS, row_of},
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
        let (layout, rows) = (self.heads.layout, self.rows());
        let (queries, encoded) = self.encode_queries(simd);
        let mut buffer = simd.buffer(rows * (STRETCH_TOKENS + layout.width));
        let (scores, sums) =
            bytemuck::cast_slice_mut(&mut buffer).split_at_mut(rows * STRETCH_TOKENS);
        let mut weights = vec![EMPTY_SLICE; rows.div_ceil(TILE_ROWS) * STRETCH_BLOCKS];
        let mut softmaxes = Vec::with_capacity(rows);
        for stretch in stretches {
            let (pages, count) = self.pages(stretch);
            let (next, next_count) = self.pages(stretch + 1);

            let columns = (count * BLOCK_TOKENS).next_multiple_of(S::TILE_COLUMNS);
            let scoring = Product {
                left: &encoded,
                rows,
                lines: layout.head_lines(),
                columns,
                output: scores,
                upcoming: &next.map(|page| page.keys)[..next_count],
            };
            scoring.multiply(simd, Keys(&pages));

            for (row, (query, scores)) in queries.iter().zip(scores.chunks_mut(columns)).enumerate()
            {
                let visible = query.visible.saturating_sub(stretch * STRETCH_TOKENS);
                let weights = row_of(&mut weights, count, row);
                softmaxes.push(Softmax::of_stretch(
                    simd,
                    &pages[..count],
                    query.scale,
                    visible,
                    scores,
                    weights,
                ));
            }

            let weighing = Product {
                left: &weights,
                rows,
                lines: count,
                columns: layout.width,
                output: sums,
                upcoming: &next.map(|page| page.values)[..next_count],
            };
            weighing.multiply(simd, Values { pages: &pages, width: layout.width });
            for (row, (softmax, sums)) in
                softmaxes.drain(..).zip(sums.chunks(layout.width)).enumerate()
            {
                sink.add(simd, row, softmax, sums);
            }
        }
    }

    #[inline(always)]
    fn encode_queries<S: Simd>(&self, simd: S) -> (Vec<Query>, Vec<Slice>) {
        let layout = self.heads.layout;
        let mut values = vec![0.0; layout.width];
        let mut encoded = vec![EMPTY_SLICE; self.rows().div_ceil(TILE_ROWS) * layout.head_lines()];
        let mut queries = Vec::with_capacity(self.rows());
        for row in 0..self.rows() {
            let lines = row_of(&mut encoded, layout.head_lines(), row);
            let (token, head) = self.token_and_head(row);
            let scale = self.heads.encode(simd, self.input_row + token, head, &mut values, lines);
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
