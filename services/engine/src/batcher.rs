//! Continuous batching: which tokens go into each step.
//!
//! Every decoding sequence advances in every step, riding on a chunk of one prompt. Prompts run
//! one after another, since sharing a step would make all of them late, and the later ones can
//! then adopt the blocks that they have in common with the earlier. If the store runs out, the
//! newest sequence is preempted: its blocks become cache, and it waits to be restored. Idle
//! sequences take short steps, and all are preempted as soon as there is any other.

use hearth_kvstore::BLOCK_TOKENS;

use crate::{
    batch::Span,
    load::Work,
    runner::{Runner, Spec, StepError},
    sequence::{Active, Sequence},
    store::Store,
};

/// The running sequences.
pub struct Batcher<S: Store> {
    store: S,
    spec: Spec,
    /// Oldest first.
    running: Vec<Running<S>>,
    /// All prompt tokens computed so far: the clock for `due`.
    prefilled_tokens: u64,
    added: u64,
}

struct Running<S: Store> {
    active: Active<S>,
    serial: u64,
    /// When its prompt would be done if it ran alone from its arrival. Going by this puts short
    /// prompts first, yet starves no long one.
    due: u64,
    /// How many of its tokens are in this step.
    planned: usize,
}

/// What a step did.
#[derive(Default)]
pub struct Stepped {
    /// `None` if nothing was computed.
    pub work: Option<Work>,
    /// Oldest first.
    pub preempted: Vec<Sequence>,
    /// No further step can succeed.
    pub is_lost: bool,
}

impl<S: Store> Batcher<S> {
    pub fn new(store: S, spec: Spec) -> Self {
        Self { store, spec, running: Vec::new(), prefilled_tokens: 0, added: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn add(&mut self, active: Active<S>) {
        self.added += 1;
        let due = self.prefilled_tokens + active.pending() as u64;
        self.running.push(Running { active, serial: self.added, due, planned: 0 });
    }

    pub fn has_idle(&self) -> bool {
        self.running.iter().any(|entry| entry.active.sequence.idle)
    }

    /// Their blocks become cache.
    pub fn preempt_idle(&mut self) -> Vec<Sequence> {
        let idle = self.running.extract_if(.., |entry| entry.active.sequence.idle);
        idle.map(|entry| entry.active.release()).collect()
    }

    /// Runs one forward pass. If that is out of memory, it tries fewer prompt tokens and then fewer
    /// sequences.
    pub fn step(&mut self, runner: &mut impl Runner) -> Stepped {
        let abandoned = self.running.extract_if(.., |entry| entry.active.sequence.is_abandoned());
        abandoned.for_each(|entry| drop(entry.active.release()));

        let mut stepped = Stepped::default();
        let mut chunk_tokens = match self.has_idle() {
            true => self.spec.short_step_tokens.max(BLOCK_TOKENS).min(self.spec.chunk_tokens),
            false => self.spec.chunk_tokens,
        };
        while !self.is_empty() && stepped.work.is_none() {
            if let Err(error) = self.catch_up(runner) {
                tracing::error!(%error, "a cache edit failed");
                stepped.is_lost = matches!(error, StepError::Lost(_));
                break;
            }
            let prompt_tokens = self.plan(chunk_tokens);
            if !self.make_room() {
                self.preempt_newest(&mut stepped);
                continue;
            }
            match self.compute(runner) {
                Ok(work) => {
                    self.prefilled_tokens += prompt_tokens as u64;
                    stepped.work = Some(work);
                }
                Err(StepError::OutOfMemory) if prompt_tokens > BLOCK_TOKENS => {
                    chunk_tokens = prompt_tokens / 2;
                }
                Err(StepError::OutOfMemory) if self.running.len() > 1 => {
                    self.preempt_newest(&mut stepped);
                }
                Err(error) => {
                    tracing::error!(%error, "a forward pass failed, and its requests with it");
                    self.running.retain(|entry| entry.planned == 0);
                    stepped.is_lost = matches!(error, StepError::Lost(_));
                    break;
                }
            }
        }
        stepped
    }

    /// Gives each prompt the KV that it need not compute.
    fn catch_up(&mut self, runner: &mut impl Runner) -> Result<(), StepError> {
        let actives = self.running.iter_mut().map(|entry| &mut entry.active);
        actives.filter(|active| active.is_prefilling()).try_for_each(|active| {
            active.catch_up(&self.store);
            active.splice(&self.store, runner)
        })
    }

    /// Returns how many prompt tokens are in the step.
    fn plan(&mut self, chunk_tokens: usize) -> usize {
        let mut prefilling = Vec::new();
        for entry in &mut self.running {
            entry.planned = usize::from(!entry.active.is_prefilling());
            if entry.planned == 0 {
                entry.due = entry.due.min(self.prefilled_tokens + entry.active.pending() as u64);
                prefilling.push(entry);
            }
        }
        prefilling.sort_by_key(|entry| entry.due);
        let (mut tokens, mut first_blocks) = (0, Vec::new());
        for entry in prefilling {
            let pending = entry.active.computable();
            if tokens > 0 && tokens + pending > self.spec.short_step_tokens.min(chunk_tokens) {
                break;
            }
            match entry.active.next_key() {
                // It will adopt that block after this step.
                Some(key) if first_blocks.contains(&key.id()) => continue,
                key => first_blocks.extend(key.map(|key| key.id())),
            }
            // Even chunks leave no short last one.
            entry.planned = pending.div_ceil(pending.div_ceil(chunk_tokens));
            tokens += entry.planned;
        }
        tokens
    }

    fn make_room(&mut self) -> bool {
        let mut planned = self.running.iter_mut().filter(|entry| entry.planned > 0);
        planned.all(|entry| entry.active.make_room(&self.store, entry.planned).is_ok())
    }

    fn preempt_newest(&mut self, stepped: &mut Stepped) {
        if let Some(Running { active, .. }) = self.running.pop() {
            tracing::debug!(tokens = active.computed(), "preempted a sequence to the pool");
            stepped.preempted.insert(0, active.release());
        }
    }

    fn compute(&mut self, runner: &mut impl Runner) -> Result<Work, StepError> {
        let (mut spans, mut draws) = (Vec::new(), Vec::new());
        for entry in self.running.iter_mut().filter(|entry| entry.planned > 0) {
            let (span, draw) = entry.active.lend(entry.planned, entry.serial);
            spans.push(span);
            draws.extend(draw);
        }
        let work = Work::step(spans.iter().map(Span::positions));
        let mut sampled = runner.step(&mut spans, &draws)?.into_iter();

        let advance = |Running { active, serial, due, planned }: Running<S>| {
            let sampled = if active.samples_after(planned) { sampled.next() } else { None };
            let active = if planned > 0 { active.advance(planned, sampled)? } else { active };
            Some(Running { active, serial, due, planned })
        };
        self.running = std::mem::take(&mut self.running).into_iter().filter_map(advance).collect();
        Ok(work)
    }
}
