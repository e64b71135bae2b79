//! vLLM's load and rates, as far as they show from outside.
//!
//! The engine's own meter fits the rates. It is given only times that have one explanation: a prompt
//! that had none before it, and the gap between two tokens while no prompt is being computed.

use std::time::{Duration, Instant};

use hearth_engine::{Census, Load, Meter, Rates, Spec, Standing, StepCost, Tally, Work};
use hearth_kvstore::{BLOCK_TOKENS, Tier};
use parking_lot::Mutex;

use super::Description;

/// Roughly a large model on GPUs. Only the proportions matter, until the timings overrule them.
const EXPECTED: StepCost = StepCost { step: 1.5e-2, token: 1e-4, pair: 2e-9, context: 1e-7 };
/// Each sample costs a pass over all requests, and a new fit.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

pub struct Timing {
    census: Census,
    capacity_blocks: usize,
    chunk_tokens: usize,
    measures: Mutex<Measures>,
}

struct Measures {
    meter: Meter,
    has_timed_a_prompt: bool,
    sampled_at: Instant,
    computed_tokens: u64,
}

/// One request's place in the load, until it is dropped.
pub struct Clock {
    tally: Tally,
    standing: Standing,
    /// When the present wait began, unless another prompt was being computed then.
    since: Option<Instant>,
}

impl Timing {
    pub fn new(description: &Description) -> Self {
        let Description { key_root, window_tokens, chunk_tokens, .. } = *description;
        let spec = Spec {
            key_root,
            block_bytes: description.shard_bytes * usize::from(description.shards),
            window_tokens,
            chunk_tokens,
            // The meter reads neither.
            vocabulary: 0,
            short_step_tokens: 0,
        };
        Self {
            census: Census::default(),
            capacity_blocks: description.capacity_tokens / BLOCK_TOKENS,
            chunk_tokens,
            measures: Mutex::new(Measures {
                meter: Meter::new(&spec, EXPECTED, Tier::Hbm),
                has_timed_a_prompt: false,
                sampled_at: Instant::now(),
                computed_tokens: 0,
            }),
        }
    }

    /// Reports no rates until it has some, because schedulers refuse turns by them.
    pub fn load(&self) -> Load {
        let (standings, mut measures) = (self.census.standings(), self.measures.lock());
        let load = measures.meter.load(&standings, self.capacity_blocks, self.capacity_blocks);
        let load = Load { computed_tokens: measures.computed_tokens, ..load };
        match measures.has_timed_a_prompt {
            true => load,
            false => Load { rates: Rates::default(), backlog_seconds: 0.0, ..load },
        }
    }

    /// How many requests vLLM has been sent and has not finished.
    pub fn requests(&self) -> usize {
        self.census.standings().len()
    }

    /// Whether somebody waits for any of them.
    pub fn has_live(&self) -> bool {
        self.census.has_live()
    }

    /// For a prompt of `length` tokens, of which `cached` are thought to be in some tier.
    pub fn start(&self, length: usize, cached: usize, idle: bool) -> Clock {
        let is_first = !self.census.standings().iter().any(|other| other.prefilling);
        let standing = Standing {
            admitted: true,
            idle,
            prefilling: true,
            computed: cached.min(length),
            length,
            lacking_blocks: length.div_ceil(BLOCK_TOKENS),
        };
        let tally = self.census.enrol();
        tally.set(standing);
        Clock { tally, standing, since: (is_first && !idle).then(Instant::now) }
    }

    /// Notes a request's first token, which came at `now`.
    pub fn prefilled(&self, clock: &mut Clock, cached: usize, now: Instant) {
        let computed = clock.standing.length.saturating_sub(cached);
        let mut measures = self.measures.lock();
        measures.computed_tokens += computed as u64;
        if let Some(since) = clock.since {
            let work = Work::prompt(cached, computed, self.chunk_tokens);
            measures.meter.record_step(work, now - since);
            measures.has_timed_a_prompt = true;
        }
        clock.standing.prefilling = false;
        clock.advance(1, now);
    }

    /// Notes `tokens` more of a reply.
    pub fn decoded(&self, clock: &mut Clock, tokens: usize, now: Instant) {
        let mut measures = self.measures.lock();
        measures.computed_tokens += tokens as u64;
        let is_due = now.saturating_duration_since(measures.sampled_at) >= SAMPLE_INTERVAL;
        if let Some(since) = clock.since.filter(|_| is_due && tokens == 1) {
            measures.sampled_at = now;
            let standings = self.census.standings();
            if !standings.iter().any(|other| other.prefilling) {
                let spans = standings.iter().map(|other| other.length - 1..other.length);
                measures.meter.record_step(Work::step(spans), now - since);
            }
        }
        clock.advance(tokens, now);
    }
}

impl Clock {
    fn advance(&mut self, tokens: usize, now: Instant) {
        self.standing.length += tokens;
        self.standing.lacking_blocks = self.standing.length.div_ceil(BLOCK_TOKENS);
        self.tally.set(self.standing);
        self.since = Some(now);
    }
}
