//! AVX-512 with VNNI: thirty-two registers of sixteen lanes.
#![allow(unsafe_code)]

use std::arch::{asm, x86_64::*};

use super::{Simd, intrinsics};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512 {
    is_amd: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        // The start of the vendor's name, "AuthenticAMD".
        let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
        present.then_some(Self { is_amd })
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;

    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    /// Zen has four vector units, of which two multiply. Intel's two do both.
    #[inline(always)]
    fn has_spare_adders(self) -> bool {
        self.is_amd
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
        fn sub_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn shift_left(a: __m512i, bits: i32) -> __m512i =
            _mm512_sllv_epi32(a, _mm512_set1_epi32(bits));
        fn to_floats(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn add_i16(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi16(a, b);
        fn dot_i16(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = fused_dot(sum, a, b);
    }
}

/// `_mm512_dpwssd_epi32`, which the compiler would often split into a product and a sum.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn fused_dot(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
