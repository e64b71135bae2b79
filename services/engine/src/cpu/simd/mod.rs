//! The vector operations that every kernel is written in, and the choice of instruction set.
//!
//! A value of a [`Simd`] type proves that the CPU has its instructions, so its methods are safe.
//! They compile to those instructions only inside [`Simd::enter`], which is why every function
//! between it and them is `#[inline(always)]`.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
pub(super) mod portable;

use std::{fmt, sync::LazyLock};

use bytemuck::Pod;

/// One instruction set's vectors of 32-bit lanes.
pub trait Simd: Copy + Send + Sync {
    const LANES: usize;
    /// How many vectors wide a tile of sums can be and still stay in registers.
    const TILE_VECTORS: usize;
    const TILE_COLUMNS: usize = Self::LANES * Self::TILE_VECTORS;

    type Floats: Pod + Send + Sync;
    type Ints: Pod;

    /// Runs `kernel`, an `#[inline(always)]` closure, with this instruction set enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Whether the CPU adds vectors of integers in units that do not multiply them, so that
    /// [`folding`](super::folding) pays.
    #[inline(always)]
    fn has_spare_adders(self) -> bool {
        false
    }

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn max_of_lanes(self, a: Self::Floats) -> f32;
    fn sum_of_lanes(self, a: Self::Floats) -> f32;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: i32) -> Self::Ints;
    fn to_floats(self, a: Self::Ints) -> Self::Floats;

    /// Adds each of a lane's two `i16` apart.
    fn add_i16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Adds to each lane of `sum` the products of that lane's two `i16` in `a` and in `b`.
    fn dot_i16(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    #[inline(always)]
    fn bits(self, a: Self::Floats) -> Self::Ints {
        bytemuck::cast(a)
    }

    #[inline(always)]
    fn floats_from_bits(self, a: Self::Ints) -> Self::Floats {
        bytemuck::cast(a)
    }

    /// Room for `count` floats, aligned so that no vector straddles two cache lines.
    #[inline(always)]
    fn buffer(self, count: usize) -> Vec<Self::Floats> {
        vec![self.splat(0.0); count.div_ceil(Self::LANES)]
    }

    /// Reads the first lanes of `from`.
    #[inline(always)]
    fn load_ints(self, from: &[i32]) -> Self::Ints {
        self.bits(self.load(bytemuck::cast_slice(from)))
    }

    /// Reads the first lanes of `from`.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Floats {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..Self::LANES]))
    }

    /// Overwrites the first lanes of `to`.
    #[inline(always)]
    fn store<Lane: Pod>(self, to: &mut [Lane], vector: impl Pod) {
        bytemuck::cast_slice_mut(&mut to[..Self::LANES])
            .copy_from_slice(bytemuck::bytes_of(&vector));
    }
}

/// A family of CPU kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(pub(super) Variant);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable(portable::Portable<4>),
    /// AVX-512's shapes and folding in plain Rust, so that any machine tests them.
    #[cfg(test)]
    Wide(portable::Portable<16>),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] value of an [`InstructionSet`].
macro_rules! with_simd {
    ($instructions:expr, |$simd:ident| $body:expr) => {
        match $instructions.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Variant::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Variant::Avx2($simd) => $body,
            $crate::cpu::simd::Variant::Portable($simd) => $body,
            #[cfg(test)]
            $crate::cpu::simd::Variant::Wide($simd) => $body,
        }
    };
}
pub(super) use with_simd;

impl InstructionSet {
    /// The ones that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let variants = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Variant::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Variant::Avx2),
            Some(Variant::Portable(portable::Portable)),
            #[cfg(test)]
            Some(Variant::Wide(portable::Portable)),
        ];
        variants.into_iter().flatten().map(Self).collect()
    }

    /// The fastest one that this CPU can run.
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| InstructionSet::available()[0]);
        *BEST
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Variant::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Variant::Avx2(_) => "avx2",
            Variant::Portable(_) => "portable",
            #[cfg(test)]
            Variant::Wide(_) => "wide",
        })
    }
}

/// Implements [`Simd`] methods as one intrinsic expression each.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: these touch only registers, and `self` proves that the CPU has them.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
