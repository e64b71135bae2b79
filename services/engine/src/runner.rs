//! What computes a step: a model or the simulated one.

use hearth_kvstore::{KeyRoot, Token};

use crate::{
    batch::{Carry, Span},
    cpu::threads,
    guide::Guide,
    load::StepCost,
    model::Model,
    sampler::{Sampled, Sampling},
};

/// What an engine serves, and the shape of its steps.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The root of every block key.
    pub key_root: KeyRoot,
    /// The size of one KV block.
    pub block_bytes: usize,
    /// The most tokens in a prompt and its reply together.
    pub window_tokens: usize,
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most prompt tokens in a step, which bounds the pause between two tokens of a reply.
    pub chunk_tokens: usize,
    /// A step with fewer prompt tokens waits on memory anyway, so several prompts may share it.
    pub short_step_tokens: usize,
}

/// A token to choose, after a span that wants logits.
pub struct Draw<'a> {
    pub sampling: Sampling,
    pub prompt: &'a [Token],
    /// The reply so far, whichever workers wrote it.
    pub reply: &'a [Token],
    pub stop_tokens: &'a [Token],
    /// Every runner must keep to it.
    pub guide: Option<&'a Guide>,
    /// Identifies the sequence from step to step, for as long as it keeps the same blocks.
    pub serial: u64,
}

/// Why a step gave nothing. What it wrote is never published.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    /// A smaller step may succeed.
    #[error("out of memory")]
    OutOfMemory,
    /// Other requests may still be served.
    #[error("{0}")]
    Failed(String),
    /// The device is gone, so the engine stops.
    #[error("{0}")]
    Lost(String),
}

pub trait Runner: Send + 'static {
    fn spec(&self) -> Spec;

    /// A guess, which measurements replace. Every part is above zero.
    fn expected_cost(&self) -> StepCost;

    /// Writes the KV of every span, and makes the draws. It returns once the device has finished.
    fn step(&mut self, spans: &mut [Span], draws: &[Draw]) -> Result<Vec<Sampled>, StepError>;

    /// Writes the target's KV from the source's, with the keys turned to their new positions.
    fn carry(&mut self, carry: &mut Carry) -> Result<(), StepError>;
}

/// Arithmetic and memory reads a second, on a few cores.
const CPU_SPEEDS: (f64, f64) = (5e11, 4e10);
/// Recent cards do about this many operations for each byte that they can read.
const GPU_OPERATIONS_A_BYTE: f64 = 150.0;

impl Runner for Model {
    fn spec(&self) -> Spec {
        Spec {
            key_root: self.key_root(),
            block_bytes: self.block_bytes(),
            window_tokens: self.window_tokens(),
            vocabulary: self.vocabulary(),
            chunk_tokens: self.profile().chunk_tokens,
            short_step_tokens: self.profile().short_step_tokens,
        }
    }

    fn expected_cost(&self) -> StepCost {
        let (operations, bytes) = self.gpu().map_or(CPU_SPEEDS, |gpu| {
            (GPU_OPERATIONS_A_BYTE * gpu.memory_bytes_per_s, gpu.memory_bytes_per_s)
        });
        StepCost::roofline(self.config(), operations, bytes)
    }

    fn step(&mut self, spans: &mut [Span], draws: &[Draw]) -> Result<Vec<Sampled>, StepError> {
        self.forward(spans, |logits| sample(logits, draws)).map_err(|error| failure(self, error))
    }

    fn carry(&mut self, carry: &mut Carry) -> Result<(), StepError> {
        Model::carry(self, carry).map_err(|error| failure(self, error))
    }
}

fn failure(model: &Model, error: candle_core::Error) -> StepError {
    match error.into() {
        // After a kernel's fault, CUDA fails every call until the process ends.
        StepError::Failed(cause) if model.gpu().is_some() => StepError::Lost(cause),
        other => other,
    }
}

/// Makes each draw from its row of `logits`.
pub fn sample(logits: &[f32], draws: &[Draw]) -> Vec<Sampled> {
    let mut sampled = vec![None; draws.len()];
    let rows = logits.chunks((logits.len() / draws.len().max(1)).max(1));
    threads::for_each(draws.iter().zip(rows).zip(&mut sampled), |((draw, logits), sampled)| {
        let position = draw.prompt.len() + draw.reply.len();
        let token = match draw.guide {
            Some(guide) => guide.pick(&draw.sampling, logits, position),
            None => draw.sampling.pick(logits, position),
        };
        *sampled = Some(draw.sampling.score(logits, token));
    });
    sampled.into_iter().flatten().collect()
}

/// candle boxes the errors of the driver and of cuBLAS, so only their names tell them apart.
impl From<candle_core::Error> for StepError {
    fn from(error: candle_core::Error) -> Self {
        let text = error.to_string();
        let names = ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"];
        if names.iter().any(|name| text.contains(name)) {
            Self::OutOfMemory
        } else {
            Self::Failed(text)
        }
    }
}
