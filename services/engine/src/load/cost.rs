//! The cost of a step, as a sum of four kinds of work.

use std::ops::{Add, Range};

use crate::checkpoint::Config;

/// What a step takes, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepCost {
    /// Once.
    pub step: f64,
    /// For each token computed.
    pub token: f64,
    /// For each pair of a computed token and one that it attends to.
    pub pair: f64,
    /// For each token of KV that is read.
    pub context: f64,
}

/// How much of each kind there is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// The number of engine steps.
    pub steps: f64,
    /// Computed.
    pub tokens: f64,
    /// The number of pairs of a computed token and one that it attends to.
    pub pairs: f64,
    /// Tokens of KV that are read.
    pub context: f64,
}

impl StepCost {
    /// For 16-bit weights and KV, on a machine that does this many operations and reads this many
    /// bytes a second.
    pub(crate) fn roofline(config: &Config, operations: f64, bytes: f64) -> Self {
        let (layers, hidden) = (config.layers as f64, config.hidden_size as f64);
        let queries = config.query_heads as f64 * config.head_size as f64;
        let keys = config.kv_heads as f64 * config.head_size as f64;
        let widths = 2.0 * (queries + keys) + 3.0 * config.intermediate_size as f64;
        let weights = layers * hidden * widths;
        Self {
            step: 2.0 * (weights + hidden * config.vocabulary as f64) / bytes,
            token: 2.0 * weights / operations,
            pair: 4.0 * layers * queries / operations,
            context: 4.0 * layers * keys / bytes,
        }
    }

    /// The seconds that each kind of work takes.
    pub(crate) fn parts(&self, work: Work) -> [f64; 4] {
        [
            self.step * work.steps,
            self.token * work.tokens,
            self.pair * work.pairs,
            self.context * work.context,
        ]
    }

    pub(crate) fn seconds(&self, work: Work) -> f64 {
        self.parts(work).iter().sum()
    }
}

impl Work {
    /// One step that computes these positions, each range of another sequence.
    pub fn step(spans: impl Iterator<Item = Range<usize>>) -> Self {
        let total = spans.map(|span| Self::prompt(span.start, span.len(), span.len()));
        Self { steps: 1.0, ..total.fold(Self::default(), Add::add) }
    }

    /// `count` tokens from position `start`, in even chunks of at most `chunk_tokens`.
    pub fn prompt(start: usize, count: usize, chunk_tokens: usize) -> Self {
        let steps = count.div_ceil(chunk_tokens.max(1)) as f64;
        let (start, tokens) = (start as f64, count as f64);
        Self {
            steps,
            tokens,
            pairs: tokens * (start + (tokens + 1.0) / 2.0),
            context: steps * start + tokens * (steps + 1.0) / 2.0,
        }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            tokens: self.tokens + other.tokens,
            pairs: self.pairs + other.pairs,
            context: self.context + other.context,
        }
    }
}
