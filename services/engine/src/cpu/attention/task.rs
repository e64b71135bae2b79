//! One piece of attention: a run of a sequence's tokens, and the query heads that share a KV head.
//!
//! Its rows are ordered by token, then by head. It reads each stretch of the context once.

use std::{array, f32::consts::LOG2_E, mem, ops::Range};

use hearth_kvstore::BLOCK_TOKENS;

use super::{
    heads::Heads,
    operands::{Keys, Pages, Values},
    softmax::{self, STRETCH_BLOCKS, STRETCH_TOKENS, Scores, Softmax},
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
        let (mut peaks, mut softmaxes) = (vec![0.0; rows], vec![Softmax::new(simd); rows]);
        let mut next = self.pages(stretches.start);
        for stretch in stretches {
            let pages = mem::replace(&mut next, self.pages(stretch + 1));
            let scoring = Product {
                left: &encoded,
                rows,
                lines: layout.head_lines(),
                columns: STRETCH_TOKENS,
                output: scores,
                upcoming: &next.map(|page| page.keys),
            };
            scoring.multiply(simd, Keys(&pages));

            // Two loops, because in one each row would wait for its own peak.
            let scores: &mut [Scores] = bytemuck::cast_slice_mut(scores);
            for ((query, scores), peak) in queries.iter().zip(&mut *scores).zip(&mut peaks) {
                let visible = query.visible.saturating_sub(stretch * STRETCH_TOKENS);
                *peak = softmax::score(simd, &pages, query.scale, visible, scores);
            }
            for (row, softmax) in softmaxes.iter_mut().enumerate() {
                let weights = row_of(&mut weights, STRETCH_BLOCKS, row);
                *softmax = Softmax::of_stretch(simd, &pages, &scores[row], peaks[row], weights);
            }

            let weighing = Product {
                left: &weights,
                rows,
                lines: STRETCH_BLOCKS,
                columns: layout.width,
                output: sums,
                upcoming: &next.map(|page| page.values),
            };
            weighing.multiply(simd, Values { pages: &pages, width: layout.width });
            for (row, (&softmax, sums)) in
                softmaxes.iter().zip(sums.chunks(layout.width)).enumerate()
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

    /// A stretch's pages. The last one of the context stands in for those after it.
    #[inline(always)]
    fn pages(&self, stretch: usize) -> Pages<'_> {
        let (first, blocks) = (stretch * STRETCH_BLOCKS, self.positions.end.div_ceil(BLOCK_TOKENS));
        array::from_fn(|index| {
            let block = self.span.block((first + index).min(blocks - 1));
            self.heads.layout.page(block, self.heads.layer, self.kv_head)
        })
    }
}
