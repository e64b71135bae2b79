//! What one request would meet on one worker, and what it would cost there. Times are in seconds.
//!
//! A cost is the request's own wait for its first token, plus a charge for the work that it adds:
//! a choice that is a little sooner for one request and takes a second from the others is how a
//! cluster collapses under load.

use hearth_cluster::Role;

use super::{Request, flights::Shared};
use crate::{Held, Rates, load::Work};

/// Replies are taken to have this many tokens left, since `max_tokens` is only a bound.
const REPLY_TOKENS: f64 = 256.0;
/// A fetch costs this before its first byte.
const FETCH_LATENCY: f64 = 1e-3;
/// The charge for each second of computing or fetching.
const WORK_CHARGE: f64 = 1.0;
/// The charge for each second for which a prompt holds up another request's reply.
const STALL_CHARGE: f64 = 0.2;
/// The charge for each second of a prompt on a worker that is set aside for replies to come.
const DECODER_CHARGE: f64 = 1.0;
/// The charge for each second by which replies get longer, the request's own and the others'.
const REPLY_CHARGE: f64 = 0.05;

/// One worker, as it looks to one request.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub role: Role,
    pub held: Held,
    pub in_flight: Shared,
    pub work: Work,
    /// Zero if it is not known.
    pub capacity_tokens: u64,
    pub rates: Rates,
}

/// The way to a first token on one worker.
#[derive(Clone, Copy, Debug)]
pub struct Prefill {
    /// The leading blocks that it will not compute.
    pub reused_blocks: usize,
    pub fetches: bool,
    /// Waiting for running requests to leave room.
    pub room: f64,
    /// The time until the prefix is in the tier that the engine computes in.
    pub restored: f64,
    pub ttft: f64,
    /// The time to the first token if the worker were idle.
    pub ttft_alone: f64,
    /// The engine's time for this prompt.
    pub compute: f64,
    pub charge: f64,
}

/// A reply on one worker.
#[derive(Clone, Copy, Debug)]
pub struct Decode {
    pub inter_token: f64,
    /// The time between tokens if the worker were idle.
    pub inter_token_alone: f64,
    pub charge: f64,
}

/// Taking a prompt over from the worker that computes it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TakeOver {
    pub room: f64,
    /// Runs while the other worker computes.
    pub pull: f64,
    pub restore: f64,
    pub charge: f64,
}

impl Candidate {
    /// Fetches what `best_copy` has beyond its own blocks, if that is cheaper than computing it.
    pub fn prefill(&self, request: &Request, best_copy: Held) -> Prefill {
        let room = self.room(request);
        let by_itself = self.prefill_after(request, Held::default(), room);
        if best_copy.blocks <= by_itself.reused_blocks {
            return by_itself;
        }
        let fetching = self.prefill_after(request, best_copy, room);
        if fetching.ttft + fetching.charge < by_itself.ttft + by_itself.charge {
            fetching
        } else {
            by_itself
        }
    }

    pub fn decode(&self, request: &Request) -> Decode {
        let own_share = self.rates.decoding(1, request.prompt_tokens);
        let others_share = self.decoding_soon();
        let lengthening = others_share + own_share * self.work.requests() as f64;
        Decode {
            inter_token: self.rates.step + own_share + others_share,
            inter_token_alone: self.rates.step + own_share,
            charge: REPLY_CHARGE * reply_tokens(request) * lengthening,
        }
    }

    /// The engine's time that the reply takes from others.
    pub fn reply_work(&self, request: &Request) -> f64 {
        reply_tokens(request) * self.rates.decoding(1, request.prompt_tokens)
    }

    pub fn take_over(&self, request: &Request) -> TakeOver {
        let lacking = request.prompt_tokens.saturating_sub(request.tokens(self.held.blocks));
        let pull = FETCH_LATENCY + lacking as f64 * self.rates.peer_token;
        TakeOver {
            room: self.room(request),
            pull,
            restore: self.restore(request, request.blocks.len()),
            charge: WORK_CHARGE * pull,
        }
    }

    fn prefill_after(&self, request: &Request, copy: Held, room: f64) -> Prefill {
        let Self { held, in_flight, work, rates, .. } = self;
        let fetched_blocks = copy.blocks.saturating_sub(held.blocks);
        let mut fetch = 0.0;
        if fetched_blocks > 0 {
            fetch = FETCH_LATENCY
                + request.tokens(fetched_blocks) as f64 * rates.peer_token
                + request.tokens(fetched_blocks.min(copy.on_disk)) as f64 * rates.nvme_token;
        }
        let stored_blocks = held.blocks + fetched_blocks;
        let restore = self.restore(request, stored_blocks);

        let reused_blocks = stored_blocks.max(in_flight.blocks);
        // A full hit still computes one token.
        let cached = request.tokens(reused_blocks).min(request.prompt_tokens.saturating_sub(1));
        let tokens = request.prompt_tokens - cached;
        let compute = rates.prefill(cached, tokens);
        let sharing_steps =
            rates.steps(tokens) * rates.decoding(work.decodes, work.decode_context_tokens);

        // Short prompts go first, so no other takes more than this one's time before it, beyond
        // the chunk that is under way. And what this one does not wait for, it holds up.
        let chunk = rates.step + rates.token * rates.chunk_tokens as f64;
        let mut queue = work.backlog_seconds.min(work.prefills.max(1) as f64 * (compute + chunk));
        if in_flight.blocks > stored_blocks {
            queue = queue.max(in_flight.seconds);
        }
        let restored = fetch.max(room) + restore;
        let set_aside = if self.role == Role::Decode { DECODER_CHARGE } else { 0.0 };
        let stalling = STALL_CHARGE * work.decodes as f64 + set_aside;
        Prefill {
            reused_blocks,
            fetches: fetched_blocks > 0,
            room,
            restored,
            ttft: restored + queue + compute + sharing_steps,
            ttft_alone: fetch + restore + compute,
            compute,
            charge: WORK_CHARGE * (compute + fetch) + stalling * compute,
        }
    }

    /// Bringing the first `blocks` up from the worker's own tiers.
    fn restore(&self, request: &Request, blocks: usize) -> f64 {
        let below_hbm = blocks.saturating_sub(self.held.in_hbm);
        request.tokens(self.held.on_disk) as f64 * self.rates.nvme_token
            + request.tokens(below_hbm) as f64 * self.rates.dram_token
    }

    /// What the worker's requests will add to each step, once their prompts are done.
    fn decoding_soon(&self) -> f64 {
        let admitted_tokens = self.work.committed_tokens.min(self.capacity_tokens);
        let context_tokens = self.work.decode_context_tokens.max(admitted_tokens);
        self.rates.decoding(self.work.requests(), context_tokens)
    }

    /// The wait until enough running requests have ended. It takes at least one of them.
    fn room(&self, request: &Request) -> f64 {
        let Self { work, capacity_tokens, .. } = *self;
        let needed = request.prompt_tokens.saturating_sub(request.tokens(self.in_flight.blocks));
        let lacking = (work.committed_tokens + needed).saturating_sub(capacity_tokens);
        if lacking == 0 || capacity_tokens == 0 || work.requests() == 0 {
            return 0.0;
        }
        let replies = if self.role.decodes() { REPLY_TOKENS } else { 0.0 };
        let turnover = replies * (self.rates.step + self.decoding_soon());
        let share = lacking as f64 / capacity_tokens as f64 + 1.0 / work.requests() as f64;
        turnover * share + work.backlog_seconds * share.min(1.0)
    }
}

fn reply_tokens(request: &Request) -> f64 {
    REPLY_TOKENS.min(request.max_tokens as f64)
}
