//! What a run reports. A turn that was refused or too long is a miss: slower than any other.

use serde::Serialize;

use super::{CAPACITY_TTFT, workload::Prompt};

/// The result of one simulated run. A percentile that falls among the misses is `None`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Outcome {
    /// Misses included.
    pub requests: usize,
    /// Refused for load at least once. Each was sent again until it was served.
    pub refused: usize,
    /// Larger than the tier that a worker computes in.
    pub too_long: usize,
    /// The mean time to the first token, over the requests that were not misses.
    pub ttft_mean_seconds: Option<f64>,
    /// The median time to the first token.
    pub ttft_p50_seconds: Option<f64>,
    /// Its 90th percentile.
    pub ttft_p90_seconds: Option<f64>,
    /// The 90th percentile of each reply's mean time between tokens.
    pub inter_token_p90_seconds: Option<f64>,
    /// The prompt tokens of the requests that were served.
    pub prompt_tokens: u64,
    /// The prompt tokens that were computed, new ones included.
    pub recomputed_tokens: u64,
    /// Sent from one worker to another.
    pub fetched_tokens: u64,
    /// The requests that used two workers.
    pub disaggregated: usize,
}

#[derive(Default)]
pub struct Tally {
    pub fetched_tokens: u64,
    ttfts: Vec<f64>,
    inter_tokens: Vec<f64>,
    refused: usize,
    too_long: usize,
    slow: usize,
    prompt_tokens: u64,
    disaggregated: usize,
}

impl Tally {
    pub fn too_long(&mut self) {
        self.too_long += 1;
    }

    /// Once for each turn, however often it is refused.
    pub fn refused(&mut self) {
        self.refused += 1;
    }

    /// The turns so far that are misses, or took longer than [`CAPACITY_TTFT`].
    pub fn late(&self) -> usize {
        self.refused + self.too_long + self.slow
    }

    /// `ttft` is `None` for a turn that was refused first.
    pub fn replied(&mut self, prompt: &Prompt, ttft: Option<f64>, streaming: f64, split: bool) {
        self.ttfts.extend(ttft);
        self.slow += usize::from(ttft > Some(CAPACITY_TTFT.as_secs_f64()));
        if prompt.output_tokens > 1 {
            self.inter_tokens.push(streaming / (prompt.output_tokens - 1) as f64);
        }
        self.prompt_tokens += prompt.tokens;
        self.disaggregated += usize::from(split);
    }

    pub fn outcome(mut self, recomputed_tokens: u64) -> Outcome {
        self.ttfts.sort_by(f64::total_cmp);
        self.inter_tokens.sort_by(f64::total_cmp);
        let Self { ttfts, inter_tokens, refused, too_long, .. } = self;
        let requests = ttfts.len() + refused + too_long;
        let mean = ttfts.iter().sum::<f64>() / ttfts.len() as f64;
        Outcome {
            requests,
            refused,
            too_long,
            ttft_mean_seconds: mean.is_finite().then_some(mean),
            ttft_p50_seconds: percentile(&ttfts, requests, 50),
            ttft_p90_seconds: percentile(&ttfts, requests, 90),
            inter_token_p90_seconds: percentile(&inter_tokens, inter_tokens.len(), 90),
            prompt_tokens: self.prompt_tokens,
            recomputed_tokens,
            fetched_tokens: self.fetched_tokens,
            disaggregated: self.disaggregated,
        }
    }
}

/// By nearest rank, among `count` values of which `sorted` are the lowest.
fn percentile(sorted: &[f64], count: usize, percent: usize) -> Option<f64> {
    sorted.get((count * percent).div_ceil(100).checked_sub(1)?).copied()
}
