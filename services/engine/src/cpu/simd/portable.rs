//! Plain arrays, which the compiler vectorises for whatever the target has.

use std::array;

use bytemuck::cast;
use wide::i16x8;

use super::Simd;

/// Vectors of `N` lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable<const N: usize>;

/// Implements [`Simd`] methods as one scalar expression each, applied to every lane.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: [$kind; N]),*) -> [$result; N] {
            array::from_fn(|lane| {
                $(let $argument = $argument[lane];)*
                $body
            })
        }
    )*};
}

impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    const TILE_VECTORS: usize = if N < 16 { 2 } else { 4 };

    type Floats = [f32; N];
    type Ints = [i32; N];

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn has_spare_adders(self) -> bool {
        N == 16
    }

    lanewise! {
        fn add(a: f32, b: f32) -> f32 = a + b;
        fn sub(a: f32, b: f32) -> f32 = a - b;
        fn mul(a: f32, b: f32) -> f32 = a * b;
        fn div(a: f32, b: f32) -> f32 = a / b;
        fn max(a: f32, b: f32) -> f32 = if a > b { a } else { b };
        // `f32::mul_add` is a slow library call on a target without FMA.
        fn mul_add(a: f32, b: f32, c: f32) -> f32 = a * b + c;

        fn add_ints(a: i32, b: i32) -> i32 = a.wrapping_add(b);
        fn sub_ints(a: i32, b: i32) -> i32 = a.wrapping_sub(b);
        fn add_i16(a: i32, b: i32) -> i32 = a.wrapping_add(b) & 0xffff | (a & !0xffff).wrapping_add(b & !0xffff);
        fn and(a: i32, b: i32) -> i32 = a & b;
        fn to_floats(a: i32) -> f32 = a as f32;
    }

    /// The compiler does not find SSE2's or NEON's instructions for this one by itself.
    #[inline(always)]
    fn dot_i16(self, sum: [i32; N], a: [i32; N], b: [i32; N]) -> [i32; N] {
        let mut products = [0; N];
        let quarters = a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0);
        for (products, (&a, &b)) in products.as_chunks_mut().0.iter_mut().zip(quarters) {
            *products = cast::<_, i16x8>(a).dot(cast(b)).to_array();
        }
        self.add_ints(sum, products)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> [i32; N] {
        [value; N]
    }

    #[inline(always)]
    fn max_of_lanes(self, a: [f32; N]) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn sum_of_lanes(self, a: [f32; N]) -> f32 {
        a.into_iter().sum()
    }

    #[inline(always)]
    fn shift_left(self, a: [i32; N], bits: i32) -> [i32; N] {
        array::from_fn(|lane| a[lane] << bits)
    }
}
