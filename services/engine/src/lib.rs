//! The built-in engine: a paged forward pass on pool blocks, with batching and sampling.
//!
//! A [`Request`] waits in `admission` until the pool has room, has its cached prefix restored, and
//! then runs in the `batcher`, one step of the [`Model`] at a time. [`Engine`] drives the two.
//!
//! For a given prompt and seed, neither the cache nor the batch changes a bit of the output.

mod admission;
mod batch;
mod batcher;
mod checkpoint;
mod cpu;
mod engine;
mod model;
mod request;
mod rope;
mod sampler;
mod sequence;
#[cfg(test)]
mod tests;

pub use self::{
    checkpoint::{LoadError, WEIGHTS_INDEX, weight_files},
    cpu::InstructionSet,
    engine::Engine,
    model::Model,
    request::{Event, Finish, Refusal, Request, Stage, Usage},
    sampler::{Sampled, Sampling},
};
