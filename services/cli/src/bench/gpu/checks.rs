//! Whether a model gives the same answers on another device, from every tier, and across a hand-off.
//!
//! Each token of a reply is compared with a cold prefill of everything before it. So near ties
//! cannot lead the two apart, and decode is compared with prefill.

use anyhow::{Context, ensure};
use hearth_engine::{Engine, Model, Request, Sampled, Stage};
use hearth_kvstore::{BLOCK_TOKENS, Chain, Splice, Stretch, Tier};

use super::rig::{self, Tiers, ask};
use crate::bench::stopwatch::request;

/// On the log-probability of each of the likeliest tokens.
pub const TOLERANCE: f32 = 0.2;
const COMPARED_TOKENS: usize = 10;
/// The reference lists more, since rounding reorders them.
const REFERENCE_TOKENS: usize = 200;
/// It ends within a block, and the next turn's reply crosses into another.
const PREFIX_TOKENS: usize = 20 * BLOCK_TOKENS + 11;
const PROMPT_TOKENS: usize = PREFIX_TOKENS + 51;
const REPLY_TOKENS: usize = 4;
const EDITED: Stretch = Stretch { from: 300, to: 45, tokens: 370 };
const TIERS: Tiers = Tiers { hbm_blocks: Some(64), dram_blocks: 64, nvme_dir: None };

/// Returns the largest difference of a log-probability.
type Check = fn(&Subject) -> anyhow::Result<f32>;

pub const CHECKS: [(&str, Check); 6] = [
    ("GPU against CPU", Subject::against_cpu),
    ("cached in HBM against recomputed", |subject| subject.cached_in(Tier::Hbm)),
    ("cached in DRAM against recomputed", |subject| subject.cached_in(Tier::Dram)),
    ("cached on NVMe against recomputed", |subject| subject.cached_in(Tier::Nvme)),
    ("disaggregated against local", Subject::disaggregated),
    ("edited on the GPU against the CPU", Subject::edited),
];

/// A model under test, and the same one on the CPU.
pub struct Subject {
    pub model: Model,
    pub on_cpu: Model,
}

impl Subject {
    fn against_cpu(&self) -> anyhow::Result<f32> {
        let engine = rig::start(&self.model, &TIERS)?;
        let reply = ask(&engine, turn(&engine), Stage::Whole)?;
        let pool = rig::open_pool(&self.on_cpu, &TIERS)?;
        difference(&reply.tokens, &Engine::start(self.on_cpu.clone(), pool)?)
    }

    fn cached_in(&self, tier: Tier) -> anyhow::Result<f32> {
        let folder = tempfile::tempdir()?;
        let tiers = Tiers { nvme_dir: (tier == Tier::Nvme).then(|| folder.path()), ..TIERS };
        let mut engine = rig::start(&self.model, &tiers)?;
        ask(&engine, request(&engine, PREFIX_TOKENS, 0), Stage::Whole)?;
        if tier != Tier::Hbm {
            engine.empty_hbm();
        }
        if tier == Tier::Nvme {
            engine.pool().flush();
            drop(engine);
            engine = rig::start(&self.model, &tiers)?;
        }
        let reply = ask(&engine, turn(&engine), Stage::Whole)?;
        reply.expect_cached(tier, PREFIX_TOKENS)?;
        difference(&reply.tokens, &engine)
    }

    fn edited(&self) -> anyhow::Result<f32> {
        let on_cpu = Engine::start(self.on_cpu.clone(), rig::open_pool(&self.on_cpu, &TIERS)?)?;
        let expected = after_an_edit(&on_cpu, REFERENCE_TOKENS)?;
        let sampled = after_an_edit(&rig::start(&self.model, &TIERS)?, COMPARED_TOKENS)?;
        largest_gap(&sampled, &expected)
    }

    fn disaggregated(&self) -> anyhow::Result<f32> {
        self.handed_over(<[u8]>::copy_from_slice)
    }

    /// Prefills on one engine and decodes on another, whose pool gets the blocks through `carry`.
    pub(super) fn handed_over(&self, carry: fn(&mut [u8], &[u8])) -> anyhow::Result<f32> {
        let prefiller = rig::start(&self.model, &TIERS)?;
        let decoder = rig::start(&self.model, &TIERS)?;
        let mut reply = ask(&prefiller, turn(&prefiller), Stage::Prefill)?;
        let blocks = prefiller.pool().get(reply.lease.ids());
        ensure!(blocks.len() == PROMPT_TOKENS.div_ceil(BLOCK_TOKENS), "the hand-off lacks blocks");
        let copies = blocks.into_iter().map(|block| {
            let block = block.context("a block of the hand-off cannot be read")?;
            let mut copy = decoder.pool().allocate()?;
            carry(&mut copy, &block);
            Ok(copy.publish(block.key().clone()))
        });
        let lease = copies.collect::<anyhow::Result<_>>()?;
        let first_token = reply.tokens.first().map(|sampled| sampled.token);
        let rest = ask(&decoder, turn(&decoder), Stage::Decode { first_token, lease })?;
        reply.tokens.extend(rest.tokens);
        difference(&reply.tokens, &prefiller)
    }
}

fn turn(engine: &Engine) -> Request {
    let mut turn = Request { max_tokens: REPLY_TOKENS, ..request(engine, PROMPT_TOKENS, 0) };
    turn.sampling.top_logprobs = Some(COMPARED_TOKENS);
    turn
}

/// The next token once most of the start of [`turn`] has been deleted from the cache.
fn after_an_edit(engine: &Engine, listed_tokens: usize) -> anyhow::Result<Sampled> {
    let mut turn = Request { max_tokens: 1, ..turn(engine) };
    ask(engine, turn.clone(), Stage::Whole)?;
    let source = Chain::new(engine.key_root(), turn.scope.clone()).block_ids(&turn.prompt);
    turn.prompt.drain(EDITED.to..EDITED.from);
    turn.splice = Splice::new(source.into(), vec![EDITED]);
    turn.scope.record(turn.splice.as_ref().context("there is nothing to carry")?.edit());
    turn.sampling.top_logprobs = Some(listed_tokens);
    let mut reply = ask(engine, turn, Stage::Whole)?;
    ensure!(reply.usage.carried_tokens == EDITED.tokens, "the edit was not made");
    reply.tokens.pop().context("the edited prompt gave no token")
}

fn largest_gap(sampled: &Sampled, expected: &Sampled) -> anyhow::Result<f32> {
    ensure!(sampled.top.len() == COMPARED_TOKENS, "a token came without its alternatives");
    let gaps = sampled.top.iter().map(|&(token, logprob)| {
        let same = expected.top.iter().find(|&&(other, _)| other == token);
        let gap = same.map(|&(_, expected)| (logprob - expected).abs());
        gap.filter(|gap| !gap.is_nan()).unwrap_or(f32::INFINITY)
    });
    Ok(gaps.fold(0.0, f32::max))
}

/// Compares the reply to [`turn`] with what `reference` computes from nothing.
fn difference(reply: &[Sampled], reference: &Engine) -> anyhow::Result<f32> {
    ensure!(reply.len() == REPLY_TOKENS, "the reply has {} tokens", reply.len());
    let mut cold = Request { max_tokens: 1, ..turn(reference) };
    cold.sampling.top_logprobs = Some(REFERENCE_TOKENS);
    let mut largest = 0_f32;
    for sampled in reply {
        cold.scope.purge_epoch += 1;
        let expected = ask(reference, cold.clone(), Stage::Whole)?.tokens.pop();
        let expected = expected.context("the reference gave no token")?;
        largest = largest.max(largest_gap(sampled, &expected)?);
        cold.prompt.push(sampled.token);
    }
    Ok(largest)
}
