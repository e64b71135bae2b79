//! Replays a trace through one pool, to count what an eviction policy makes the engine recompute.
//!
//! A request hits its longest resident prefix, and then stores its whole prompt. The policy hears of
//! a request when it arrives, and of its stop reason only when the recorded server had finished it.

use std::{cmp::Reverse, collections::BinaryHeap};

use hearth_kvstore::{BlockEvent, Eviction, SimTier, Tier, Turn, TurnId};

use crate::trace::{Request, Trace};

/// About 3 GB of memory.
const MAX_HELD_BLOCKS: u64 = 1 << 25;

/// The pool to simulate.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// Rounded down to whole blocks of the trace.
    pub capacity_tokens: u64,
    /// How it makes room.
    pub eviction: Eviction,
}

/// What a replay counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The prompt tokens of all requests.
    pub prompt_tokens: u64,
    /// The prompt tokens that were not in the pool, whether evicted or never seen.
    pub recomputed_tokens: u64,
}

/// Simulating the pool would take too much memory.
#[derive(Debug, thiserror::Error)]
#[error("the pool would hold {0} blocks, and at most {MAX_HELD_BLOCKS} can be simulated")]
pub struct TooLarge(u64);

impl Outcome {
    /// The share of the prompts' tokens that were in the pool.
    pub fn hit_rate(&self) -> f64 {
        (self.prompt_tokens - self.recomputed_tokens) as f64 / self.prompt_tokens.max(1) as f64
    }
}

impl Case {
    /// Refuses a pool that would hold more blocks than can be simulated.
    pub fn check(&self, trace: &Trace) -> Result<(), TooLarge> {
        let held = (self.capacity_tokens / trace.block_tokens).min(trace.distinct_blocks());
        if held > MAX_HELD_BLOCKS { Err(TooLarge(held)) } else { Ok(()) }
    }

    /// Starts from an empty pool that has learned nothing.
    pub fn replay(&self, trace: &Trace) -> Result<Outcome, TooLarge> {
        self.check(trace)?;
        let capacity_blocks = (self.capacity_tokens / trace.block_tokens).min(MAX_HELD_BLOCKS);
        let mut tier = SimTier::new(Tier::Dram, capacity_blocks as usize, self.eviction);
        let mut running = BinaryHeap::new();
        let mut outcome = Outcome::default();
        for (index, request) in trace.requests.iter().enumerate() {
            while let Some(&Reverse((ends, earlier))) = running.peek()
                && ends <= request.arrival
            {
                running.pop();
                let ended: &Request = &trace.requests[earlier];
                tier.end_turn(TurnId(earlier as u64), &ended.block_ids(1), ended.stop, ends);
            }

            let chain = request.block_ids(1);
            let hit_tokens = tier.matched(&chain) as u64 * trace.block_tokens;
            outcome.prompt_tokens += request.prompt_tokens;
            outcome.recomputed_tokens += request.prompt_tokens.saturating_sub(hit_tokens);

            let turn = Turn { subagent: request.subagent, ..Turn::default() };
            tier.begin_turn(TurnId(index as u64), &chain, turn, request.arrival);
            tier.store(&chain, request.arrival, &mut Unwatched);
            if self.eviction != Eviction::Lru {
                running.push(Reverse((request.arrival + request.api_time, index)));
            }
        }
        Ok(outcome)
    }
}

struct Unwatched;

impl Extend<BlockEvent> for Unwatched {
    fn extend<Events: IntoIterator<Item = BlockEvent>>(&mut self, _: Events) {}
}

#[cfg(test)]
mod tests;
