//! A query's softmax, built up one stretch of tokens at a time.
//!
//! Scores are in base 2, and include log2 of each value's scale. So a weight carries that scale,
//! and the stretch's values can be summed as plain integers. A stretch that the query cannot see
//! leaves every bit of its state as it was.

use hearth_kvstore::BLOCK_TOKENS;

use super::operands::Pages;
use crate::cpu::{
    kv_layout::{Page, VALUE_LIMIT},
    math::exp2,
    pairs::{self, Line},
    simd::Simd,
};

/// Stretches start at multiples of their length, wherever a chunk of the prompt starts.
pub const STRETCH_BLOCKS: usize = 4;
pub const STRETCH_TOKENS: usize = STRETCH_BLOCKS * BLOCK_TOKENS;

/// A stretch's largest weight is two to this power.
const WEIGHT_BITS: u32 = 12;
const _: () = assert!((STRETCH_TOKENS << WEIGHT_BITS) * VALUE_LIMIT as usize <= i32::MAX as usize);

/// One query's products with a stretch's keys, and then its scores.
pub type Scores = [[f32; BLOCK_TOKENS]; STRETCH_BLOCKS];

/// Below every score, yet finite, so that differences are never NaN.
const FLOOR: f32 = -1e30;

/// The running state of one query.
#[derive(Clone, Copy)]
pub struct Softmax<S: Simd> {
    /// The highest score so far. All sums are relative to it.
    peak: f32,
    /// The denominator, spread over the lanes.
    total: S::Floats,
}

/// The factors that bring two weighted sums of values to a common peak.
#[derive(Clone, Copy)]
pub struct Blend<S: Simd> {
    old: S::Floats,
    new: S::Floats,
}

/// Turns a query's products into scores, and returns the highest. Only the first `visible` count.
#[inline(always)]
pub fn score<S: Simd>(
    simd: S,
    pages: &Pages,
    query_scale: f32,
    visible: usize,
    scores: &mut Scores,
) -> f32 {
    let mut peak = simd.splat(FLOOR);
    for (Page { factors, .. }, scores) in pages.iter().zip(scores.iter_mut()) {
        for vector in 0..BLOCK_TOKENS / S::LANES {
            let at = vector * S::LANES;
            let product = simd.mul(simd.load(&scores[at..]), simd.load(&factors.key_scales[at..]));
            let exponent = simd.load(&factors.value_exponents[at..]);
            let score = simd.mul_add(product, simd.splat(query_scale), exponent);
            simd.store(&mut scores[at..], score);
            peak = simd.max(peak, score);
        }
    }
    if visible < STRETCH_TOKENS {
        let scores = scores.as_flattened_mut();
        scores[visible..].fill(f32::NEG_INFINITY);
        peak = simd.splat(FLOOR);
        for scores in scores.chunks_exact(S::LANES) {
            peak = simd.max(peak, simd.load(scores));
        }
    }
    simd.max_of_lanes(peak)
}

impl<S: Simd> Softmax<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { peak: FLOOR, total: simd.splat(0.0) }
    }

    /// Turns a stretch's scores, whose highest is `peak`, into integer `weights` for its values.
    #[inline(always)]
    pub fn of_stretch<'a>(
        simd: S,
        pages: &Pages,
        scores: &Scores,
        peak: f32,
        weights: impl Iterator<Item = &'a mut Line>,
    ) -> Self {
        const HALF: usize = BLOCK_TOKENS / 2;
        let base = simd.splat(peak - WEIGHT_BITS as f32);
        let mut total = simd.splat(0.0);
        for ((page, scores), weights) in pages.iter().zip(scores).zip(weights) {
            let reciprocals = &page.factors.value_reciprocals;
            for vector in 0..HALF / S::LANES {
                let at = vector * S::LANES;
                let low = exp2(simd, simd.sub(simd.load(&scores[at..]), base));
                let high = exp2(simd, simd.sub(simd.load(&scores[at + HALF..]), base));
                total = simd.mul_add(low, simd.load(&reciprocals[at..]), total);
                total = simd.mul_add(high, simd.load(&reciprocals[at + HALF..]), total);
                simd.store(&mut weights[at..], pairs::join(simd, low, high));
            }
        }
        Self { peak, total }
    }

    /// Takes in the state of the tokens that follow.
    #[inline(always)]
    pub fn merge(&mut self, simd: S, next: Self) -> Blend<S> {
        let peak = self.peak.max(next.peak);
        let blend = Blend {
            old: exp2(simd, simd.splat(self.peak - peak)),
            new: exp2(simd, simd.splat(next.peak - peak)),
        };
        *self = Self { peak, total: blend.of(simd, self.total, next.total) };
        blend
    }

    /// What the weighted sum of values is to be divided by.
    #[inline(always)]
    pub fn denominator(self, simd: S) -> f32 {
        simd.sum_of_lanes(self.total)
    }
}

impl<S: Simd> Blend<S> {
    #[inline(always)]
    fn of(self, simd: S, old: S::Floats, new: S::Floats) -> S::Floats {
        simd.mul_add(new, self.new, simd.mul(old, self.old))
    }

    /// Blends `new` into `sums`.
    #[inline(always)]
    pub fn apply(self, simd: S, sums: &mut [f32], new: &[f32]) {
        for (sums, new) in sums.chunks_exact_mut(S::LANES).zip(new.chunks_exact(S::LANES)) {
            simd.store(sums, self.of(simd, simd.load(sums), simd.load(new)));
        }
    }
}
