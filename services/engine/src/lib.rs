//! The built-in engine: a paged forward pass on pool blocks, with batching and sampling.
//!
//! A [`Request`] waits in `admission` until the pool has room, has its cached prefix restored, and
//! then runs in the `batcher`, one step at a time. [`Engine`] drives the two, the same for every
//! [`Backend`]: a `runner` computes the steps, and a `store` keeps the blocks.
//!
//! For a given prompt and seed, neither the cache nor the batch changes a bit of the output on the
//! CPU. On a GPU they change its rounding.

mod admission;
mod backend;
mod batch;
mod batcher;
mod checkpoint;
mod cpu;
#[cfg(any(test, feature = "cuda"))]
mod cuda;
mod engine;
mod guide;
mod lease;
mod load;
mod model;
#[cfg(any(test, feature = "cuda"))]
mod plain;
mod request;
mod rope;
mod runner;
mod sampler;
mod sequence;
mod sim;
mod stand_in;
mod store;
#[cfg(test)]
mod tests;

pub use self::{
    backend::{Backend, Loaded},
    checkpoint::{Checkpoint, LoadError, WEIGHTS_INDEX, weight_files},
    cpu::InstructionSet,
    engine::Engine,
    guide::Guide,
    lease::Lease,
    load::{Census, Load, Meter, Rates, Standing, StepCost, Tally, Work, until_hung},
    model::{Device, Gpu, KernelError, Model, compare_kernels},
    request::{Event, Finish, Refusal, Request, Stage, Usage},
    runner::{Spec, StepError},
    sampler::{Sampled, Sampling},
    sim::SimConfig,
};
