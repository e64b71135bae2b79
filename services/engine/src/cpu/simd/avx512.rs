//! AVX-512 with BF16 and VNNI: thirty-two registers of sixteen lanes.
//!
//! Weights stay in `bf16`, as checkpoints store them. Attention uses VNNI on the same integer KV
//! blocks as every other instruction set.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, mem::transmute};

use super::{Simd, intrinsics};
use crate::cpu::pairs::Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512bf16");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const WEIGHTS: Encoding = Encoding::Bf16;

    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni,avx512bf16")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max_of_lanes(a: __m512) -> f32 = _mm512_reduce_max_ps(a);
        fn sum_of_lanes(a: __m512) -> f32 = _mm512_reduce_add_ps(a);

        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn add_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn shift_left(a: __m512i, bits: i32) -> __m512i =
            _mm512_sllv_epi32(a, _mm512_set1_epi32(bits));
        fn shift_right(a: __m512i, bits: i32) -> __m512i =
            _mm512_srlv_epi32(a, _mm512_set1_epi32(bits));
        fn to_floats(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn dot_i16(sum: __m512i, a: __m512i, b: __m512i) -> __m512i =
            _mm512_dpwssd_epi32(sum, a, b);
        fn dot_bf16(sum: __m512, a: __m512i, b: __m512i) -> __m512 =
            _mm512_dpbf16_ps(sum, transmute::<__m512i, __m512bh>(a), transmute::<__m512i, __m512bh>(b));
    }
}
