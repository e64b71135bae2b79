//! Turning a layer's projections into attention operands: queries to use, keys and values to keep.

use hearth_kvstore::BLOCK_TOKENS;

use crate::cpu::{
    kv_layout::{KvLayout, PageMut, VALUE_LIMIT},
    math::{Norm, ROUNDER, largest_magnitude},
    pairs::{self, LINE_PAIRS, Line, SMALLEST_SCALE},
    simd::Simd,
    threads,
};
use crate::{batch::Span, rope::Rotations};

/// One layer's projected rows, with what it takes to position their heads.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    pub layout: KvLayout,
    pub layer: usize,
    pub qkv: &'a [f32],
    pub rotations: &'a Rotations,
    pub query_norm: Option<&'a Norm>,
    pub key_norm: Option<&'a Norm>,
}

impl Heads<'_> {
    /// Writes every row's keys and values into its sequence's open blocks.
    pub fn store<S: Simd>(self, simd: S, spans: &mut [Span]) {
        let mut parts = Vec::new();
        let mut first_row = 0;
        for span in spans {
            let (mut slot, mut remaining) = (span.start % BLOCK_TOKENS, span.tokens.len());
            for block in span.open.iter_mut() {
                let count = remaining.min(BLOCK_TOKENS - slot);
                parts.push((block, slot, first_row..first_row + count));
                (slot, remaining, first_row) = (0, remaining - count, first_row + count);
            }
        }
        threads::for_each(parts.into_iter(), |(block, first_slot, rows)| {
            let mut values = vec![0.0; self.layout.width];
            let mut lines = vec![[0; LINE_PAIRS]; self.layout.head_lines()];
            simd.enter(
                #[inline(always)]
                || {
                    for head in 0..self.layout.kv_heads {
                        let mut page = self.layout.page_mut(block, self.layer, head);
                        for (slot, row) in (first_slot..).zip(rows.clone()) {
                            let key = self.layout.query_heads + head;
                            let scale = self.encode(simd, row, key, &mut values, lines.iter_mut());
                            page.write_key(slot, scale, &lines);
                            self.copy(row, key + self.layout.kv_heads, &mut values);
                            store_value(simd, &mut page, slot, &values);
                        }
                    }
                },
            );
        });
    }

    /// Normalises, rotates and encodes a query or key head, and returns its scale. Heads are
    /// numbered across the whole row. `values` is scratch space whose padding is zero.
    #[inline(always)]
    pub fn encode<'a, S: Simd>(
        self,
        simd: S,
        row: usize,
        head: usize,
        values: &mut [f32],
        lines: impl Iterator<Item = &'a mut Line>,
    ) -> f32 {
        self.copy(row, head, values);
        let norm = if head < self.layout.query_heads { self.query_norm } else { self.key_norm };
        if let Some(norm) = norm {
            norm.apply(simd, values);
        }
        self.rotations.rotate(row, &mut values[..self.layout.head_size]);
        pairs::encode(simd, values, lines)
    }

    #[inline(always)]
    fn copy(self, row: usize, head: usize, values: &mut [f32]) {
        let size = self.layout.head_size;
        values[..size]
            .copy_from_slice(&self.qkv[row * self.layout.qkv_width() + head * size..][..size]);
    }
}

#[inline(always)]
fn store_value<S: Simd>(simd: S, page: &mut PageMut, slot: usize, values: &[f32]) {
    let scale = (largest_magnitude(simd, values) / VALUE_LIMIT).max(SMALLEST_SCALE);
    let reciprocal = scale.recip();
    page.factors.value_exponents[slot] = scale.log2();
    page.factors.value_reciprocals[slot] = reciprocal;
    let (half, step) = (slot / (BLOCK_TOKENS / 2), slot % (BLOCK_TOKENS / 2));
    let shift = 16 * half;
    for (pair, value) in page.values[step * values.len()..].iter_mut().zip(values) {
        let integer = (value * reciprocal + ROUNDER).to_bits().cast_signed() & 0xffff;
        *pair = *pair & !(0xffff << shift) | integer << shift;
    }
}
