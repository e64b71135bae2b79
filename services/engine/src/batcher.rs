//! Continuous batching: which tokens go into each step.
//!
//! Every decoding sequence advances in every step, riding on a chunk of one prompt. Prompts run
//! one after another, since sharing a step would make all of them late, and the later ones can
//! then adopt the blocks that they have in common with the earlier. If the pool runs out, the
//! newest sequence is preempted: its blocks become cache, and it waits to be restored.

use hearth_kvstore::Pool;

use crate::{cpu::threads, model::Model, sequence::Sequence};

/// The most prompt tokens in a step, which bounds the pause between two tokens of a reply.
const CHUNK_TOKENS: usize = 288;
/// A step with fewer prompt tokens waits on memory anyway, so the next prompt may share it.
const SHORT_STEP_TOKENS: usize = 32;

/// The running sequences.
pub struct Batcher {
    pool: Pool,
    /// Oldest first.
    running: Vec<Running>,
    /// All prompt tokens computed so far: the clock for `due`.
    prefilled_tokens: u64,
}

struct Running {
    sequence: Sequence,
    /// When its prompt would be done if it ran alone from its arrival. Going by this puts short
    /// prompts first, yet starves no long one.
    due: u64,
    /// How many of its tokens are in this step.
    planned: usize,
}

impl Batcher {
    pub fn new(pool: Pool) -> Self {
        Self { pool, running: Vec::new(), prefilled_tokens: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn add(&mut self, sequence: Sequence) {
        let due = self.prefilled_tokens + sequence.pending() as u64;
        self.running.push(Running { sequence, due, planned: 0 });
    }

    /// Runs one forward pass, and returns the sequences that were preempted for it.
    pub fn step(&mut self, model: &Model) -> Vec<Sequence> {
        for mut abandoned in self.running.extract_if(.., |entry| entry.sequence.is_abandoned()) {
            abandoned.sequence.release();
        }
        self.plan();
        let preempted = self.make_room();
        if let Err(error) = self.compute(model) {
            tracing::error!(%error, "a forward pass failed, and its requests with it");
            self.running.retain(|entry| entry.planned == 0);
        }
        preempted
    }

    fn plan(&mut self) {
        let mut prefilling = Vec::new();
        for entry in &mut self.running {
            entry.planned = usize::from(!entry.sequence.is_prefilling());
            if entry.planned == 0 {
                entry.sequence.adopt(&self.pool, Pool::lookup_resident);
                entry.due = entry.due.min(self.prefilled_tokens + entry.sequence.pending() as u64);
                prefilling.push(entry);
            }
        }
        prefilling.sort_by_key(|entry| entry.due);
        let mut tokens = 0;
        for entry in prefilling {
            let pending = entry.sequence.pending();
            if tokens > 0 && tokens + pending > SHORT_STEP_TOKENS {
                break;
            }
            // Even chunks leave no short last one.
            entry.planned = pending.div_ceil(pending.div_ceil(CHUNK_TOKENS));
            tokens += entry.planned;
        }
        self.prefilled_tokens += tokens as u64;
    }

    fn make_room(&mut self) -> Vec<Sequence> {
        let mut preempted = Vec::new();
        let mut index = 0;
        while let Some(entry) = self.running.get_mut(index) {
            if entry.sequence.make_room(&self.pool, entry.planned).is_ok() {
                index += 1;
            } else if let Some(mut newest) = self.running.pop() {
                tracing::debug!(
                    tokens = newest.sequence.length(),
                    "preempted a sequence to the pool"
                );
                newest.sequence.release();
                preempted.push(newest.sequence);
            }
        }
        preempted.reverse();
        preempted
    }

    fn compute(&mut self, model: &Model) -> candle_core::Result<()> {
        let planned = self.running.iter_mut().filter(|entry| entry.planned > 0);
        let mut spans: Vec<_> = planned.map(|entry| entry.sequence.span(entry.planned)).collect();
        if spans.is_empty() {
            return Ok(());
        }
        let logits = model.forward(&mut spans)?;

        let mut sampled = vec![None; self.running.len()];
        let sampling = self
            .running
            .iter()
            .zip(&mut sampled)
            .filter(|(entry, _)| entry.sequence.samples_after(entry.planned));
        threads::for_each(
            sampling.zip(logits.chunks(model.vocabulary())),
            |((entry, sampled), logits)| {
                *sampled = Some(entry.sequence.sampling.sample(logits, entry.sequence.length()));
            },
        );
        let mut sampled = sampled.into_iter();
        self.running
            .retain_mut(|entry| entry.sequence.advance(entry.planned, sampled.next().flatten()));
        Ok(())
    }
}
