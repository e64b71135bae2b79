//! Where a model computes. A build without CUDA has all of this, and refuses a GPU by name.

use std::str::FromStr;

use crate::checkpoint::LoadError;
#[cfg(feature = "cuda")]
pub use crate::cuda::{compare_kernels, load as load_on_gpu};

/// A place for a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The host's cores.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (text.strip_prefix("cuda:").unwrap_or(text).parse().map(Self::Cuda))
                .map_err(|_| format!("{text:?} is not cpu, or a CUDA GPU such as cuda:0")),
        }
    }
}

/// The card that a model is on.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its number among the cards that the process sees.
    pub ordinal: usize,
    /// What its driver calls it.
    pub name: String,
    /// The attention kernels that passed the self-check: `hopper` or `ampere`.
    pub kernels: &'static str,
    /// Its memory's nominal bandwidth, from the clock and the width of the bus.
    pub memory_bytes_per_s: f64,
    /// The memory that the weights, the activations and a margin leave for KV.
    pub spare_bytes: u64,
}

/// How far one kind of GPU kernel is from the plain back end.
#[derive(Clone, Copy, Debug)]
pub struct KernelError {
    /// The kind of kernel, named as in [`Gpu::kernels`].
    pub kernels: &'static str,
    /// That of the worst row of logits, relative to its length.
    pub error: f32,
    /// The most that rounding explains.
    pub tolerance: f32,
}

pub fn no_cuda() -> LoadError {
    LoadError::Cuda("this build is for the CPU; `make cuda` builds one for GPUs".to_owned())
}

#[cfg(not(feature = "cuda"))]
pub fn load_on_gpu(_: &crate::Checkpoint, _: usize) -> Result<crate::Model, LoadError> {
    Err(no_cuda())
}

/// Compares each kind of kernel that a GPU has with the plain back end on that same GPU.
#[cfg(not(feature = "cuda"))]
pub fn compare_kernels(_: &crate::Checkpoint, _: usize) -> Result<Vec<KernelError>, LoadError> {
    Err(no_cuda())
}
