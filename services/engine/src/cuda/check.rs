//! The self-check: the kernels against the plain back end, on a script of steps.
//!
//! The script mixes prefill and decode, crosses every boundary of a block and a tile, and runs
//! with and without splitting. Its blocks are scattered, and full of NaN to begin with.

use candle_core::{Device, Result};
use hearth_kvstore::{BLOCK_TOKENS, Token};

use super::{
    card::{Address, Card},
    jobs::TensorCores,
    model::Stepper,
    plan::Target,
    weights::{Weights, place},
};
use crate::{
    batch::Span,
    checkpoint::{Checkpoint, Config, LoadError},
    plain::PlainModel,
};

/// On the error of a row of logits, relative to its length. Rounding to bf16 gives about 0.02.
pub const TOLERANCE: f32 = 0.06;

/// For each step and sequence, the tokens that it adds. A step of one sequence samples nothing.
const SCRIPT: [[usize; 3]; 5] = [[70, 0, 0], [330, 1, 31], [1, 33, 1], [2, 1, 1], [20, 0, 3]];
const SEQUENCE_BLOCKS: usize = 15;
pub const SLOTS: usize = 3 * SEQUENCE_BLOCKS;

/// The logits that a checkpoint should give on the script.
pub struct Oracle<'a> {
    checkpoint: &'a Checkpoint,
    logits: Vec<f32>,
}

/// The fastest kernels that compute a small random model with the heads of `config` rightly.
pub fn trusted_cores(
    config: &Config,
    card: &mut dyn Card,
) -> std::result::Result<TensorCores, LoadError> {
    Weights::check_shape(config)?;
    let checkpoint = miniature(config);
    let oracle = Oracle::new(&checkpoint, &Device::Cpu)?;
    let mut failures = Vec::new();
    for cores in card.tensor_cores().to_vec() {
        let error = oracle.error_of(card, cores)?;
        if error <= TOLERANCE {
            return Ok(cores);
        }
        tracing::error!(kernels = cores.name(), error, "these kernels failed the self-check");
        failures.push(format!("the {} kernels are off by {:.0}%", cores.name(), 100.0 * error));
    }
    Err(LoadError::Cuda(format!("the self-check failed: {}", failures.join(", "))))
}

pub fn miniature(config: &Config) -> Checkpoint {
    let (layers, hidden_size, intermediate_size, vocabulary) = (2, 264, 24, 99);
    let config = Config { layers, hidden_size, intermediate_size, vocabulary, ..config.clone() };
    Checkpoint::seeded_like(config, true)
}

impl<'a> Oracle<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        device: &Device,
    ) -> std::result::Result<Self, LoadError> {
        let plain = PlainModel::load(checkpoint, device, SLOTS)?;
        let logits = play(&checkpoint.config, |slot| slot as u64, |spans| plain.forward(spans))?;
        Ok(Self { checkpoint, logits })
    }

    /// The worst error of these kernels.
    pub fn error_of(
        &self,
        card: &mut dyn Card,
        cores: TensorCores,
    ) -> std::result::Result<f32, LoadError> {
        let split = Target { cores, multiprocessors: card.multiprocessors() };
        let mut stepper = Stepper::new(self.checkpoint, card, split)?;
        let (block_bytes, mut worst) = (stepper.weights.block_bytes(), 0_f32);
        for target in [split, Target { multiprocessors: 0, ..split }] {
            stepper.target = target;
            let slab = place(card, &vec![0xff; SLOTS * block_bytes])?;
            let address = |slot: usize| slab.address + (slot * block_bytes) as u64;
            let step = |spans: &[Span]| stepper.step(card, spans).map(<[f32]>::to_vec);
            worst = worst.max(self.error_in(&play(&self.checkpoint.config, address, step)?));
        }
        Ok(worst)
    }

    /// That of the worst row. NaN is infinitely wrong.
    pub fn error_in(&self, logits: &[f32]) -> f32 {
        let width = self.checkpoint.config.vocabulary;
        let errors = logits.chunks(width).zip(self.logits.chunks(width)).map(|(got, expected)| {
            let gap: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            (gap / expected.iter().map(|logit| logit.powi(2)).sum::<f32>()).sqrt()
        });
        errors.map(|error| if error.is_nan() { f32::INFINITY } else { error }).fold(0.0, f32::max)
    }
}

/// Runs the script through `step`, and returns all of its logits.
pub fn play(
    config: &Config,
    address: impl Fn(usize) -> Address,
    mut step: impl FnMut(&[Span]) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let token = |index: usize| ((index * index / 3 + index) % config.vocabulary) as Token;
    let tokens: Vec<_> = (0..SLOTS * BLOCK_TOKENS).map(token).collect();
    let (mut logits, mut starts) = (Vec::new(), [0; 3]);
    for counts in SCRIPT {
        let running: Vec<_> = (0..counts.len()).filter(|&index| counts[index] > 0).collect();
        let span = |&sequence: &usize| {
            let (start, count, first) =
                (starts[sequence], counts[sequence], sequence * SEQUENCE_BLOCKS);
            starts[sequence] += count;
            let blocks = first..first + (start + count).div_ceil(BLOCK_TOKENS);
            Span {
                tokens: &tokens[first * BLOCK_TOKENS + start..][..count],
                start,
                sealed: &[],
                open: &mut [],
                // 7 shares no factor with the number of slots.
                addresses: blocks.map(|block| address(block * 7 % SLOTS)).collect(),
                wants_logits: running.len() > 1,
            }
        };
        logits.extend(step(&running.iter().map(span).collect::<Vec<_>>())?);
    }
    Ok(logits)
}
