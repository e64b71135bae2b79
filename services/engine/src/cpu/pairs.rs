//! Rows of 16-bit integers, two to a lane: the operands of every matrix product.
//!
//! A row has one scale, which is chosen so that its product with any other row is exact. Pair `i`
//! of a row of `2n` values holds values `i` and `n + i`, so encoding needs no shuffle.

use super::{
    math::{ROUNDER, largest_magnitude, sum_of_squares},
    simd::Simd,
};

/// Two 16-bit integers.
pub type Pair = i32;

/// Rows are padded with zeros to whole cache lines.
pub type Line = [Pair; LINE_PAIRS];
pub const LINE_PAIRS: usize = 16;

/// Two rows no longer than this have a dot product that fits an `i32` (Cauchy-Schwarz). Partial
/// sums may wrap on the way, which changes nothing.
const LONGEST_ROW: f32 = 46_300.0;

/// The sum of two integers up to this still has 16 bits, as [`folding`](super::folding) needs.
pub const LARGEST_INTEGER: i16 = i16::MAX / 2;

/// Keeps the scale of a row of zeros finite.
pub const SMALLEST_SCALE: f32 = 1e-18;

/// Encodes `values` into the `lines` that they fill, and returns the scale that restores them.
#[inline(always)]
pub fn encode<'a, S: Simd>(
    simd: S,
    values: &[f32],
    lines: impl Iterator<Item = &'a mut Line>,
) -> f32 {
    // Rounding adds at most a half to each value.
    let room = LONGEST_ROW - (values.len() as f32).sqrt() / 2.0;
    let by_length = sum_of_squares(simd, values).sqrt() / room;
    let by_peak = largest_magnitude(simd, values) / f32::from(LARGEST_INTEGER);
    let scale = by_length.max(by_peak).max(SMALLEST_SCALE);

    let factor = simd.splat(scale.recip());
    let (lows, highs) = values.split_at(values.len() / 2);
    let halves = lows.as_chunks::<LINE_PAIRS>().0.iter().zip(highs.as_chunks::<LINE_PAIRS>().0);
    for (line, (lows, highs)) in lines.zip(halves) {
        for at in (0..LINE_PAIRS).step_by(S::LANES) {
            let low = simd.mul(simd.load(&lows[at..]), factor);
            let high = simd.mul(simd.load(&highs[at..]), factor);
            simd.store(&mut line[at..], join(simd, low, high));
        }
    }
    scale
}

/// Rounds two vectors of values that are in range, and pairs them lane by lane.
#[inline(always)]
pub fn join<S: Simd>(simd: S, low: S::Floats, high: S::Floats) -> S::Ints {
    let low = simd.bits(simd.add(low, simd.splat(ROUNDER)));
    let high = simd.bits(simd.add(high, simd.splat(ROUNDER)));
    simd.add_ints(simd.and(low, simd.splat_int(0xffff)), simd.shift_left(high, 16))
}

/// The two values of a pair, before scaling.
pub fn split(pair: Pair) -> [f32; 2] {
    [pair as i16, (pair >> 16) as i16].map(f32::from)
}
