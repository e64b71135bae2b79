//! One simulated worker: the real engine's queue and batching rules, with time for arithmetic.
//!
//! The head of the queue waits until the compute tier has room for its prompt and its reply. Each
//! step advances every reply by one token, together with a chunk of the prompt that is due first.

use std::rc::Rc;

use hearth_proto::v1;
use hearth_scheduler::Rates;

use super::{
    hardware::Link,
    memory::{Claim, Memory},
    queue::{Demand, Queue},
    workload::Prompt,
};

const MOST_RUNNING: usize = 256;
/// Further prompts join a step while it has less than this part of a chunk.
const SHORT_STEPS_PER_CHUNK: u64 = 8;

/// A worker's part in a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Whole,
    Prefill,
    Decode,
}

pub struct Sequence {
    pub turn: usize,
    pub stage: Stage,
    pub prompt: Rc<Prompt>,
    /// The tokens that have KV. Until it is admitted, an estimate.
    pub computed: u64,
    claim: Claim,
    /// False while its prefix is restored, and while a prefilled prompt waits to be taken.
    runs: bool,
    due: u64,
    planned: u64,
}

impl Sequence {
    pub fn new(turn: usize, stage: Stage, prompt: Rc<Prompt>, computed: u64) -> Self {
        let claim = Claim::default();
        Self { turn, stage, prompt, computed, claim, runs: false, due: 0, planned: 0 }
    }

    pub fn pending(&self) -> u64 {
        self.prompt.tokens.saturating_sub(self.computed)
    }

    fn final_tokens(&self) -> u64 {
        match self.stage {
            Stage::Prefill => self.prompt.tokens,
            Stage::Whole | Stage::Decode => self.prompt.tokens + self.prompt.output_tokens - 1,
        }
    }
}

/// What a step brought about for one turn.
pub enum Progress {
    Prefilled(usize, Stage),
    Replied(usize),
}

pub struct Worker {
    pub memory: Memory,
    pub nvme: Link,
    pub sending: Link,
    pub receiving: Link,
    /// The prompt tokens that it has computed, which are also the clock for `due`.
    pub prefilled_tokens: u64,
    rates: Rates,
    pcie: Link,
    waiting: Queue,
    running: Vec<Sequence>,
    stepping: bool,
}

impl Worker {
    pub fn new(memory: Memory, rates: Rates) -> Self {
        let [nvme, sending, receiving, pcie] = Default::default();
        let (waiting, running) = Default::default();
        let (prefilled_tokens, stepping) = (0, false);
        Self {
            memory,
            nvme,
            sending,
            receiving,
            prefilled_tokens,
            rates,
            pcie,
            waiting,
            running,
            stepping,
        }
    }

    /// Counts it in the load. It waits for [`enqueue`](Self::enqueue).
    pub fn accept(&mut self, sequence: Sequence, now: f64) {
        self.memory.begin_turn(sequence.turn, &sequence.prompt, now);
        self.waiting.accept(sequence, &self.rates);
    }

    pub fn enqueue(&mut self, turn: usize, now: f64) {
        self.waiting.join(turn, now);
    }

    /// Admits the head of the queue if it fits. Returns its turn, and when its prefix is restored.
    pub fn admit(&mut self, now: f64) -> Option<(usize, f64)> {
        let head = self.waiting.head()?;
        if self.running.len() >= MOST_RUNNING {
            return None;
        }
        let prompt = head.prompt.clone();
        let held = self.memory.held(&prompt);
        let mut claim = self.memory.claim(&prompt, head.final_tokens())?;
        let mut sequence = self.waiting.take_head(&self.rates)?;

        let handed_over = sequence.stage == Stage::Decode;
        let blocks = if handed_over { prompt.blocks.len() } else { held.blocks };
        self.memory.fill(&mut claim, &prompt, blocks, now);
        if handed_over {
            self.memory.write_through(&prompt, now);
        }
        sequence.claim = claim;
        sequence.computed = if handed_over { prompt.tokens } else { prompt.cached_tokens(blocks) };

        let seconds = |blocks, rate| prompt.tokens_in(blocks) as f64 * rate;
        let read = self.nvme.carry(now, seconds(held.on_disk, self.rates.nvme_token));
        let restored = self.pcie.carry(read, seconds(blocks - held.in_hbm, self.rates.dram_token));
        let turn = sequence.turn;
        self.running.push(sequence);
        Some((turn, restored))
    }

    /// Lets an admitted turn into the batch.
    pub fn run(&mut self, turn: usize) {
        for sequence in self.running.iter_mut().filter(|sequence| sequence.turn == turn) {
            (sequence.runs, sequence.due) = (true, self.prefilled_tokens + sequence.pending());
        }
    }

    pub fn release(&mut self, turn: usize) {
        for sequence in self.running.extract_if(.., |sequence| sequence.turn == turn) {
            self.memory.release(sequence.claim, &sequence.prompt);
        }
    }

    /// Plans a step and returns its duration, unless one is under way or there is nothing to do.
    pub fn begin_step(&mut self) -> Option<f64> {
        if self.stepping {
            return None;
        }
        let mut prefilling = Vec::new();
        for sequence in self.running.iter_mut().filter(|sequence| sequence.runs) {
            self.stepping = true;
            if sequence.pending() == 0 {
                sequence.planned = 1;
                continue;
            }
            let prompt = &sequence.prompt;
            if let Some(blocks) = self.memory.adopt(&mut sequence.claim, prompt) {
                sequence.computed = sequence.computed.max(prompt.cached_tokens(blocks));
            }
            sequence.due = sequence.due.min(self.prefilled_tokens + sequence.pending());
            prefilling.push(sequence);
        }
        prefilling.sort_by_key(|sequence| sequence.due);
        let (chunk, mut tokens) = (self.rates.chunk_tokens, 0);
        for sequence in prefilling {
            let pending = sequence.pending();
            if tokens > 0 && tokens + pending > chunk / SHORT_STEPS_PER_CHUNK {
                break;
            }
            sequence.planned = pending.div_ceil(pending.div_ceil(chunk));
            tokens += sequence.planned;
        }
        self.prefilled_tokens += tokens;

        let planned = self.running.iter().filter(|sequence| sequence.planned > 0);
        let spans = planned.map(|sequence| self.rates.span(sequence.computed, sequence.planned));
        self.stepping.then(|| self.rates.step + spans.sum::<f64>())
    }

    pub fn end_step(&mut self, now: f64) -> Vec<Progress> {
        self.stepping = false;
        let mut progress = Vec::new();
        for sequence in self.running.iter_mut().filter(|sequence| sequence.planned > 0) {
            let prefilled = sequence.pending() > 0;
            sequence.computed += std::mem::take(&mut sequence.planned);
            if prefilled {
                let blocks = sequence.prompt.blocks_in(sequence.computed);
                self.memory.fill(&mut sequence.claim, &sequence.prompt, blocks, now);
                if sequence.pending() == 0 {
                    self.memory.write_through(&sequence.prompt, now);
                    progress.push(Progress::Prefilled(sequence.turn, sequence.stage));
                }
            }
            if sequence.computed >= sequence.final_tokens() {
                sequence.runs = false;
                if sequence.stage != Stage::Prefill {
                    progress.push(Progress::Replied(sequence.turn));
                }
            }
        }
        progress
    }

    /// The demand of all that it has accepted and not finished.
    pub fn demand(&self) -> Demand {
        let mut demand = self.waiting.demand();
        self.running.iter().for_each(|sequence| demand.add(sequence, &self.rates));
        demand
    }

    /// What a real worker would report.
    pub fn load(&self) -> v1::WorkerLoad {
        let demand = self.demand();
        v1::WorkerLoad {
            prefills: demand.prefills as u32,
            decodes: demand.decodes as u32,
            backlog_seconds: demand.backlog_seconds,
            decode_context_tokens: demand.decode_context_tokens,
            committed_tokens: demand.committed_tokens,
            capacity_tokens: self.memory.capacity_tokens(),
            rates: Some(self.rates.into()),
            chunk_tokens: self.rates.chunk_tokens as u32,
            ..Default::default()
        }
    }
}
