//! Element-wise functions and reductions over vectors.
//!
//! Slices hold whole vectors, and are reduced in a fixed order.

use std::f32::consts::LOG2_E;

use super::simd::Simd;

/// Adding this to a float below 2^22 rounds it, and leaves the integer in the sum's low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// `2^x` for `x` up to 127, within 4 parts in a million. Exactly 1 at 0, and 0 from -127 down.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let x = simd.max(x, simd.splat(-127.0));
    let rounded = simd.add(x, simd.splat(ROUNDER));
    let fraction = simd.sub(x, simd.sub(rounded, simd.splat(ROUNDER)));
    let mut power = simd.splat(0.009_582_853);
    for coefficient in [0.055_906_426, 0.240_240_99, 0.693_124_2, 1.0] {
        power = simd.mul_add(power, fraction, simd.splat(coefficient));
    }
    let exponent = simd.shift_left(simd.bits(rounded), 23);
    simd.floats_from_bits(simd.add_ints(simd.bits(power), exponent))
}

/// `x / (1 + e^-x)`.
#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let exponent = simd.mul(simd.max(x, simd.splat(-80.0)), simd.splat(-LOG2_E));
    simd.div(x, simd.add(simd.splat(1.0), exp2(simd, exponent)))
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for chunk in values.chunks_exact(S::LANES) {
        let vector = simd.load(chunk);
        sum = simd.mul_add(vector, vector, sum);
    }
    simd.sum_of_lanes(sum)
}

#[inline(always)]
pub fn largest_magnitude<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut largest = simd.splat(0.0);
    for chunk in values.chunks_exact(S::LANES) {
        let unsigned = simd.and(simd.bits(simd.load(chunk)), simd.splat_int(i32::MAX));
        largest = simd.max(largest, simd.floats_from_bits(unsigned));
    }
    simd.max_of_lanes(largest)
}

/// Root-mean-square normalisation with learned gains.
pub struct Norm {
    pub gains: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    /// Normalises a row that is padded with zeros to whole vectors.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, simd: S, row: &mut [f32]) {
        let mean_square = sum_of_squares(simd, row) / self.gains.len() as f32;
        let factor = (mean_square + self.epsilon).sqrt().recip();
        for (value, gain) in row.iter_mut().zip(&self.gains) {
            *value = *value * factor * gain;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::{InstructionSet, with_simd};

    #[test]
    fn exp2_is_close_and_exact_at_its_ends() {
        for instructions in InstructionSet::available() {
            let exp2 =
                |x| with_simd!(instructions, |simd| simd.max_of_lanes(exp2(simd, simd.splat(x))));
            for step in -4000..4000 {
                let x = step as f32 * 0.0251;
                assert!((exp2(x) / x.exp2() - 1.0).abs() < 4e-6, "{instructions}: 2^{x}");
            }
            assert_eq!([exp2(0.0), exp2(-127.0), exp2(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        }
    }
}
