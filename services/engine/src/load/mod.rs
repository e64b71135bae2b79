//! What the engine has yet to do, and how fast it has been working. Schedulers place by these.

mod census;
mod cost;
mod fit;
mod stall;

use std::time::Duration;

use hearth_kvstore::{BLOCK_TOKENS, Tier};

use self::fit::Fit;
pub use self::{
    census::{Census, Standing, Tally},
    cost::{StepCost, Work},
    stall::until_hung,
};
use crate::runner::Spec;

/// Bytes a second, until they have been measured.
const EXPECTED_DRAM_SPEED: f64 = 25e9;
const EXPECTED_NVME_SPEED: f64 = 2e9;
/// A load of this size moves the measured speed half of the way to its own.
const HALF_WEIGHT_BYTES: f64 = 64e6;

/// The work that an engine has accepted and not finished, waiting or running. Idle requests delay
/// nothing, and are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// Requests with a prompt to compute.
    pub prefills: usize,
    /// Requests that are generating.
    pub decodes: usize,
    /// How long those prompts will take to compute.
    pub backlog_seconds: f64,
    /// How long the slowest request would take to its next token, alone and with its prefix on disk,
    /// and then one step of all the replies.
    pub longest_wait_seconds: f64,
    /// The tokens of context that one step reads for its decodes.
    pub decode_context_tokens: usize,
    /// The size of the tier that the engine computes in.
    pub capacity_tokens: usize,
    /// The part of it that is held or waited for. It can exceed the capacity.
    pub committed_tokens: usize,
    /// What work has been costing.
    pub rates: Rates,
    /// All that it has computed since it started, for idle requests too.
    pub computed_tokens: u64,
}

/// What work costs on one engine, in seconds. A step takes the sum of the first four.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    /// For each step.
    pub step: f64,
    /// For each token computed.
    pub token: f64,
    /// For each pair of a computed token and one that it attends to.
    pub pair: f64,
    /// For each token of KV that a step reads.
    pub context: f64,
    /// Bringing one token's KV from DRAM into HBM. 0 if the engine computes in DRAM.
    pub dram_token: f64,
    /// Bringing one token's KV from NVMe into DRAM.
    pub nvme_token: f64,
}

/// Turns timings into rates.
pub struct Meter {
    fit: Fit,
    computed_tokens: u64,
    chunk_tokens: usize,
    token_bytes: f64,
    dram_token: f64,
    nvme_token: f64,
}

impl Meter {
    /// A meter for an engine that computes in `tier`.
    pub fn new(spec: &Spec, expected: StepCost, tier: Tier) -> Self {
        let token_bytes = spec.block_bytes as f64 / BLOCK_TOKENS as f64;
        Self {
            fit: Fit::new(expected),
            computed_tokens: 0,
            chunk_tokens: spec.chunk_tokens,
            token_bytes,
            dram_token: if tier == Tier::Hbm { token_bytes / EXPECTED_DRAM_SPEED } else { 0.0 },
            nvme_token: token_bytes / EXPECTED_NVME_SPEED,
        }
    }

    /// Records a step, or several that ran back to back.
    pub fn record_step(&mut self, work: Work, took: Duration) {
        self.computed_tokens += work.tokens as u64;
        self.fit.record(work, took.as_secs_f64());
    }

    /// Records one load, of blocks that were in `tiers`.
    pub fn record_load(&mut self, tiers: impl Iterator<Item = Tier> + Clone, took: Duration) {
        let tokens_in = |tier| tiers.clone().filter(|&found| found == tier).count() * BLOCK_TOKENS;
        let (dram, nvme) = (tokens_in(Tier::Dram) as f64, tokens_in(Tier::Nvme) as f64);
        let (rate, tokens, seconds) = if nvme > 0.0 {
            (&mut self.nvme_token, nvme, took.as_secs_f64() - dram * self.dram_token)
        } else if dram > 0.0 && self.dram_token > 0.0 {
            (&mut self.dram_token, dram, took.as_secs_f64())
        } else {
            return;
        };
        // One stall must not make schedulers shun a tier, which would never be measured again.
        let measured = (seconds / tokens).clamp(*rate / 4.0, *rate * 4.0);
        let bytes = tokens * self.token_bytes;
        *rate += (measured - *rate) * (bytes / (bytes + HALF_WEIGHT_BYTES)).clamp(0.1, 0.5);
    }

    /// The load of these sequences, on a tier with this many blocks in all and not held.
    pub fn load(&mut self, standings: &[Standing], capacity: usize, available: usize) -> Load {
        let cost = self.fit.cost();
        let StepCost { step, token, pair, context } = cost;
        let Self { dram_token, nvme_token, chunk_tokens, .. } = *self;
        let mut load = Load {
            capacity_tokens: capacity * BLOCK_TOKENS,
            committed_tokens: (capacity - available) * BLOCK_TOKENS,
            rates: Rates { step, token, pair, context, dram_token, nvme_token },
            computed_tokens: self.computed_tokens,
            ..Load::default()
        };
        for &Standing { idle, prefilling, computed, length, lacking_blocks, .. } in standings {
            if idle {
                // It gives its blocks to whichever request comes next.
                let held_tokens = (length.div_ceil(BLOCK_TOKENS) - lacking_blocks) * BLOCK_TOKENS;
                load.committed_tokens = load.committed_tokens.saturating_sub(held_tokens);
                continue;
            }
            load.committed_tokens += lacking_blocks * BLOCK_TOKENS;
            // A reply that was handed over or preempted also has a prefix to read, or to compute.
            let seconds =
                cost.seconds(Work::prompt(computed, length.saturating_sub(computed), chunk_tokens));
            let restoring = computed as f64 * (nvme_token + dram_token);
            load.longest_wait_seconds = load.longest_wait_seconds.max(restoring + seconds);
            if prefilling {
                load.prefills += 1;
                load.backlog_seconds += seconds;
            } else {
                load.decodes += 1;
                load.decode_context_tokens += length;
            }
        }
        load.longest_wait_seconds +=
            load.decodes as f64 * token + load.decode_context_tokens as f64 * (pair + context);
        load
    }
}

#[cfg(test)]
mod tests {
    use hearth_kvstore::KeyRoot;

    use super::*;

    fn meter(cost: StepCost) -> Meter {
        let spec = Spec {
            key_root: KeyRoot::from_bytes([0; 32]),
            block_bytes: 4 << 20,
            window_tokens: 1,
            vocabulary: 1,
            chunk_tokens: 1,
            short_step_tokens: 1,
        };
        Meter::new(&spec, cost, Tier::Hbm)
    }

    #[test]
    fn a_reply_is_given_time_for_its_step_and_to_read_its_prefix() {
        let reply = Standing {
            admitted: true,
            idle: false,
            prefilling: false,
            computed: 100_000,
            length: 100_001,
            lacking_blocks: 0,
        };
        let load = meter(StepCost { step: 3.0, ..StepCost::default() }).load(&[reply], 1, 1);
        assert!(load.longest_wait_seconds >= 3.0 + 100_000.0 * load.rates.nvme_token);
    }

    #[test]
    fn each_tier_gets_its_own_rate_and_one_stall_does_not_ruin_it() {
        let mut meter = meter(StepCost::default());
        let took = |token_micros: u64| Duration::from_micros(token_micros * BLOCK_TOKENS as u64);
        for _ in 0..50 {
            meter.record_load([Tier::Hbm, Tier::Dram, Tier::Dram].into_iter(), took(2 * 40));
            meter.record_load([Tier::Dram, Tier::Nvme].into_iter(), took(40 + 300));
        }
        let Rates { dram_token, nvme_token, .. } = meter.load(&[], 1, 1).rates;
        assert!((dram_token / 40e-6 - 1.0).abs() < 0.02, "{dram_token}");
        assert!((nvme_token / 300e-6 - 1.0).abs() < 0.02, "{nvme_token}");

        meter.record_load([Tier::Nvme].into_iter(), Duration::from_secs(60));
        assert!(meter.load(&[], 1, 1).rates.nvme_token < 2.0 * nvme_token);
    }
}
