//! Carrying KV to earlier positions: values keep their bits, and keys are turned and encoded again.

use hearth_kvstore::BLOCK_TOKENS;

use super::{
    kv_layout::{KvLayout, Page, PageMut},
    pairs::{self, LINE_PAIRS},
    simd::Simd,
    threads,
};
use crate::{batch::Carry, rope::Rotations};

pub fn carry<S: Simd>(simd: S, layout: KvLayout, turn: &Rotations, carry: &mut Carry) {
    let Carry { source, from, target, .. } = carry;
    let first_slot = target.start % BLOCK_TOKENS;
    let end_slot = first_slot + target.tokens.len();
    threads::for_each(target.open.iter_mut().enumerate(), |(index, block)| {
        let slots =
            (index * BLOCK_TOKENS).max(first_slot)..((index + 1) * BLOCK_TOKENS).min(end_slot);
        let mut key = vec![0.0; layout.width];
        let mut lines = vec![[0; LINE_PAIRS]; layout.head_lines()];
        simd.enter(
            #[inline(always)]
            || {
                for page in 0..layout.layers * layout.kv_heads {
                    let (layer, head) = (page / layout.kv_heads, page % layout.kv_heads);
                    let mut new = layout.page_mut(block, layer, head);
                    for slot in slots.clone() {
                        let origin = *from + slot - first_slot;
                        let old = layout.page(source.block(origin / BLOCK_TOKENS), layer, head);
                        let (origin, slot) = (origin % BLOCK_TOKENS, slot % BLOCK_TOKENS);
                        old.read_key(origin, &mut key);
                        turn.rotate(0, &mut key[..layout.head_size]);
                        let scale = pairs::encode(simd, &key, lines.iter_mut());
                        new.write_key(slot, scale, &lines);
                        new.copy_value(slot, old, origin);
                    }
                }
            },
        );
    });
}

impl Page<'_> {
    #[inline(always)]
    fn read_key(self, slot: usize, key: &mut [f32]) {
        let (lows, highs) = key.split_at_mut(key.len() / 2);
        let steps = self.keys.as_chunks::<BLOCK_TOKENS>().0;
        for ((low, high), step) in lows.iter_mut().zip(highs).zip(steps) {
            let halves = pairs::split(step[slot]);
            (*low, *high) = (
                halves[0] * self.factors.key_scales[slot],
                halves[1] * self.factors.key_scales[slot],
            );
        }
    }
}

impl PageMut<'_> {
    #[inline(always)]
    fn copy_value(&mut self, slot: usize, source: Page, source_slot: usize) {
        const STEPS: usize = BLOCK_TOKENS / 2;
        self.factors.value_exponents[slot] = source.factors.value_exponents[source_slot];
        self.factors.value_reciprocals[slot] = source.factors.value_reciprocals[source_slot];
        let width = self.values.len() / STEPS;
        let (shift, source_shift) = (16 * (slot / STEPS), 16 * (source_slot / STEPS));
        let old = &source.values[source_slot % STEPS * width..][..width];
        for (pair, old) in self.values[slot % STEPS * width..].iter_mut().zip(old) {
            *pair = *pair & !(0xffff << shift) | (old >> source_shift & 0xffff) << shift;
        }
    }
}
