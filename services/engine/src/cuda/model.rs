//! A model on a card: loading it after the self-check, and running its steps.
#![allow(unsafe_code)]

use candle_core::Result;
use parking_lot::Mutex;

use super::{
    card::{Buffer, Card, Launch},
    check, jobs,
    pass::CardPass,
    plan::{self, Plan, Target},
    weights::Weights,
    workspace::{Extent, Workspace},
};
use crate::{
    admission::MOST_RUNNING,
    batch::{Carry, Span},
    checkpoint::{Checkpoint, LoadError},
    model::{Computer, Profile},
};

/// Part of every block key. Change it with the meaning of any byte.
const LAYOUT_NAME: &str = "cuda-pages-2";
const CHUNK_TOKENS: usize = 4096;
const SHORT_STEP_TOKENS: usize = 512;
const CARRY_THREADS: usize = 256;
/// Room for this is taken at the start, before the HBM tier takes the rest.
const LARGEST_STEP: Extent =
    Extent { rows: CHUNK_TOKENS + MOST_RUNNING, sampled_rows: MOST_RUNNING, plan_bytes: 16 << 20 };
/// cuBLAS loads kernels, and takes memory for them, as it meets new shapes.
const MARGIN_BYTES: u64 = 1 << 30;

pub struct CudaModel {
    profile: Profile,
    /// Fields drop in order, so the card outlives its buffers.
    running: Mutex<(Stepper, Box<dyn Card>)>,
}

/// Weights, and the room to run them in.
pub struct Stepper {
    pub weights: Weights,
    pub target: Target,
    buffer: Buffer,
}

impl CudaModel {
    pub fn load(
        checkpoint: &Checkpoint,
        mut card: Box<dyn Card>,
    ) -> std::result::Result<Self, LoadError> {
        let cores = check::trusted_cores(&checkpoint.config, &mut *card)?;
        let target = Target { cores, multiprocessors: card.multiprocessors() };
        let mut stepper = Stepper::new(checkpoint, &mut *card, target)?;
        stepper.reserve(&mut *card, LARGEST_STEP)?;

        let mut gpu = card.describe(cores)?;
        gpu.spare_bytes = gpu.spare_bytes.saturating_sub(MARGIN_BYTES);
        let profile = Profile {
            kv_dtype: "bf16",
            kv_layout: LAYOUT_NAME,
            block_bytes: stepper.weights.block_bytes(),
            chunk_tokens: CHUNK_TOKENS,
            short_step_tokens: SHORT_STEP_TOKENS,
            gpu: Some(gpu),
        };
        Ok(Self { profile, running: Mutex::new((stepper, card)) })
    }
}

impl Computer for CudaModel {
    fn profile(&self) -> Profile {
        self.profile.clone()
    }

    fn forward(&self, spans: &mut [Span], read: &mut dyn FnMut(&[f32])) -> Result<()> {
        let (stepper, card) = &mut *self.running.lock();
        stepper.step(&mut **card, spans).map(read)
    }

    fn carry(&self, carry: &mut Carry) -> Result<()> {
        let (stepper, card) = &mut *self.running.lock();
        stepper.carry(&mut **card, carry)
    }
}

impl Stepper {
    pub fn new(
        checkpoint: &Checkpoint,
        card: &mut dyn Card,
        target: Target,
    ) -> std::result::Result<Self, LoadError> {
        Ok(Self { weights: Weights::upload(checkpoint, card)?, target, buffer: card.allocate(1)? })
    }

    /// Writes the KV of every span, and returns a row of logits for each one that wants it.
    pub fn step<'a>(&mut self, card: &'a mut dyn Card, spans: &[Span]) -> Result<&'a [f32]> {
        let plan = Plan::new(spans, &self.weights.config, self.target)?;
        let (rows, sampled_rows) = (plan.rows.length, plan.sampled_rows.length);
        let extent = Extent { rows, sampled_rows, plan_bytes: plan.bytes.len() };
        self.reserve(card, extent)?;
        let space = Workspace::new(self.buffer.address, &self.weights.config, self.target, extent);
        card.upload(&plan.bytes, &self.buffer, 0)?;

        // SAFETY: the buffer has been sized for this workspace, and starts with the plan. A span's
        // addresses are of blocks that its sequence holds, and the card is waited for below.
        let mut pass = unsafe { CardPass::new(card, &self.weights, &plan, &space) };
        let queued = self.weights.transformer.forward(&mut pass);
        // Even after a failure, since the blocks must not be given up under a running kernel.
        let offset = (space.logits - self.buffer.address) as usize;
        let logits =
            card.finish(&self.buffer, offset, sampled_rows * self.weights.config.vocabulary);
        queued.and(logits)
    }

    /// Writes the target's KV from the source's.
    pub fn carry(&mut self, card: &mut dyn Card, carry: &Carry) -> Result<()> {
        let (tokens, addresses) = (carry.target.tokens, carry.source.addresses.clone());
        let source = Span { tokens, start: carry.from, addresses, ..Span::default() };
        let turn = self.weights.config.rope().back_by(carry.distance);
        let turn: Vec<_> = turn.cosines.into_iter().zip(turn.sines).map(<[f32; 2]>::from).collect();
        let mut bytes = Vec::new();
        let arrays = [
            plan::append(&mut bytes, &Vec::from_iter(plan::rows_of(&source)?)),
            plan::append(&mut bytes, &Vec::from_iter(plan::rows_of(&carry.target)?)),
            plan::append(&mut bytes, &turn),
        ];
        self.reserve(card, Extent { rows: 0, sampled_rows: 0, plan_bytes: bytes.len() })?;
        card.upload(&bytes, &self.buffer, 0)?;

        let [sources, targets, turn] =
            arrays.map(|array| self.buffer.address + array.offset as u64);
        let config = &self.weights.config;
        let (head_size, pages) =
            (config.head_size as u32, (2 * config.layers * config.kv_heads) as u32);
        let job = jobs::Carry { sources, targets, turn, head_size, pages };
        let launch = Launch {
            kernel: "carry",
            grid: [tokens.len(), 1],
            threads: CARRY_THREADS,
            shared_bytes: 0,
        };
        // SAFETY: the rows name blocks that the two spans hold, and the card is waited for below.
        let queued = unsafe { card.launch(&launch, bytemuck::bytes_of(&job)) };
        queued.and(card.finish(&self.buffer, 0, 0).map(drop))
    }

    /// After a failure the old buffer stays, so that smaller steps can go on.
    fn reserve(&mut self, card: &mut dyn Card, extent: Extent) -> Result<()> {
        let bytes = Workspace::bytes(&self.weights.config, self.target, extent);
        if bytes > self.buffer.bytes {
            self.buffer = card.allocate(bytes)?;
        }
        Ok(())
    }
}
