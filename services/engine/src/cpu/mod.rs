//! The tuned CPU kernels, as candle operations on `f32` rows.
//!
//! Each kernel is written once over [`simd::Simd`], and all of them are batch-invariant: a row's
//! bits do not depend on its batch, its chunk or the number of threads.

mod arena;
mod attention;
mod backend;
mod carry;
mod crew;
mod folding;
mod kv_layout;
mod math;
mod matmul;
pub mod odds;
mod ops;
mod pairs;
mod panels;
mod simd;
pub mod threads;
mod tile;

pub use self::{backend::CpuModel, simd::InstructionSet};
use self::{kv_layout::KvLayout, math::Norm, panels::Panels};
