//! Rows of 16-bit numbers, two to a lane: the operands of every matrix product.
//!
//! Pair `i` of a row of `2n` values holds values `i` and `n + i`, so encoding needs no shuffle.

use half::bf16;

use super::{
    math::{ROUNDER, largest_magnitude, sum_of_squares},
    simd::Simd,
};

/// Two 16-bit numbers.
pub type Pair = i32;

/// Rows are padded with zeros to whole cache lines.
pub type Line = [Pair; LINE_PAIRS];
pub const LINE_PAIRS: usize = 16;

/// Two integer rows no longer than this have a dot product that fits an `i32` (Cauchy-Schwarz).
/// Partial sums may wrap on the way, which changes nothing.
const LONGEST_ROW: f32 = 46_300.0;

/// Keeps the scale of a row of zeros finite.
pub const SMALLEST_SCALE: f32 = 1e-18;

/// What the halves of a [`Pair`] mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Summed as `f32`.
    Bf16,
    /// Integers under one scale a row, summed exactly.
    ScaledI16,
}

impl Encoding {
    /// Encodes `values` into the `lines` that they fill, and returns the scale that restores them.
    #[inline(always)]
    pub fn encode<'a, S: Simd>(
        self,
        simd: S,
        values: &[f32],
        lines: impl Iterator<Item = &'a mut Line>,
    ) -> f32 {
        let scale = match self {
            Self::Bf16 => 1.0,
            Self::ScaledI16 => {
                // Rounding adds at most a half to each value.
                let room = LONGEST_ROW - (values.len() as f32).sqrt() / 2.0;
                let by_length = sum_of_squares(simd, values).sqrt() / room;
                let by_peak = largest_magnitude(simd, values) / f32::from(i16::MAX);
                by_length.max(by_peak).max(SMALLEST_SCALE)
            }
        };
        let factor = simd.splat(scale.recip());
        let (lows, highs) = values.split_at(values.len() / 2);
        let halves = lows.as_chunks::<LINE_PAIRS>().0.iter().zip(highs.as_chunks::<LINE_PAIRS>().0);
        for (line, (lows, highs)) in lines.zip(halves) {
            for at in (0..LINE_PAIRS).step_by(S::LANES) {
                let low = simd.mul(simd.load(&lows[at..]), factor);
                let high = simd.mul(simd.load(&highs[at..]), factor);
                simd.store(&mut line[at..], self.join(simd, low, high));
            }
        }
        scale
    }

    /// Rounds two vectors of values that are in range, and pairs them lane by lane.
    #[inline(always)]
    pub fn join<S: Simd>(self, simd: S, low: S::Floats, high: S::Floats) -> S::Ints {
        let low = simd.and(self.round(simd, low), simd.splat_int(0xffff));
        simd.add_ints(low, simd.shift_left(self.round(simd, high), 16))
    }

    /// Leaves each value's encoding in the low half of its lane.
    #[inline(always)]
    fn round<S: Simd>(self, simd: S, values: S::Floats) -> S::Ints {
        match self {
            Self::Bf16 => {
                simd.shift_right(simd.add_ints(simd.bits(values), simd.splat_int(0x8000)), 16)
            }
            Self::ScaledI16 => simd.bits(simd.add(values, simd.splat(ROUNDER))),
        }
    }

    /// The two values of a pair, before scaling.
    pub fn split(self, pair: Pair) -> [f32; 2] {
        [pair as i16, (pair >> 16) as i16].map(|half| match self {
            Self::Bf16 => bf16::from_bits(half.cast_unsigned()).to_f32(),
            Self::ScaledI16 => f32::from(half),
        })
    }

    /// Adds the products of `a` and `b` to sums that start as zero bits.
    #[inline(always)]
    pub fn accumulate<S: Simd>(self, simd: S, sums: S::Ints, a: S::Ints, b: S::Ints) -> S::Ints {
        match self {
            Self::Bf16 => simd.bits(simd.dot_bf16(simd.floats_from_bits(sums), a, b)),
            Self::ScaledI16 => simd.dot_i16(sums, a, b),
        }
    }

    /// The value of accumulated sums.
    #[inline(always)]
    pub fn total<S: Simd>(self, simd: S, sums: S::Ints) -> S::Floats {
        match self {
            Self::Bf16 => simd.floats_from_bits(sums),
            Self::ScaledI16 => simd.to_floats(sums),
        }
    }
}
