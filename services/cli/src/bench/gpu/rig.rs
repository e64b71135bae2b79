//! Starting engines for the benchmark, and reading their replies.

use std::path::Path;

use anyhow::ensure;
use hearth_engine::{Engine, Event, Lease, Loaded, Model, Request, Sampled, Stage, Usage};
use hearth_kvstore::{NvmeConfig, Pool, PoolConfig, Tier};

/// Everything that one stage of a request sent.
#[derive(Default)]
pub struct Reply {
    pub usage: Usage,
    pub tokens: Vec<Sampled>,
    pub lease: Lease,
}

/// The sizes of an engine's tiers.
pub struct Tiers<'a> {
    /// The size of the HBM tier. By default it is what the weights leave.
    pub hbm_blocks: Option<usize>,
    pub dram_blocks: usize,
    pub nvme_dir: Option<&'a Path>,
}

pub fn open_pool(model: &Model, tiers: &Tiers) -> anyhow::Result<Pool> {
    let dram_bytes = bytes_of(model, tiers.dram_blocks);
    let nvme = tiers.nvme_dir.map(|dir| NvmeConfig::new(dir, 4 * dram_bytes));
    Ok(Pool::open(PoolConfig { nvme, ..PoolConfig::new(model.block_bytes(), dram_bytes) })?)
}

/// Starts an engine with an HBM tier. For a model on the CPU, that is the tier's stand-in.
pub fn start(model: &Model, tiers: &Tiers) -> anyhow::Result<Engine> {
    let hbm_bytes = tiers.hbm_blocks.map(|blocks| bytes_of(model, blocks));
    let loaded = match (model.gpu(), hbm_bytes) {
        (None, Some(hbm_bytes)) => Loaded::on_stand_in(model.clone(), hbm_bytes)?,
        _ => Loaded::on_gpu(model.clone(), hbm_bytes)?,
    };
    Ok(loaded.start(open_pool(model, tiers)?)?)
}

fn bytes_of(model: &Model, blocks: usize) -> u64 {
    (blocks * model.block_bytes().next_multiple_of(4096)) as u64
}

pub fn ask(engine: &Engine, request: Request, stage: Stage) -> anyhow::Result<Reply> {
    let mut events = engine.submit(request, stage)?;
    let (mut reply, mut ended) = (Reply::default(), false);
    while let Some(event) = events.blocking_recv() {
        match event {
            Event::Progress(_) | Event::DeadEnd(_) => {}
            Event::Prompt(usage) => reply.usage = usage,
            Event::Token(token) => reply.tokens.push(token),
            Event::HandOff(lease) => (reply.lease, ended) = (lease, true),
            Event::Finished(_) => ended = true,
        }
    }
    ensure!(ended, "the engine failed in the middle of a reply");
    Ok(reply)
}

impl Reply {
    /// Fails unless `tier` supplied this many tokens, without which a result would prove nothing.
    pub fn expect_cached(&self, tier: Tier, tokens: usize) -> anyhow::Result<()> {
        let cached = &self.usage.cached_tokens;
        ensure!(
            cached.get(&tier) == Some(&tokens),
            "expected {tokens} tokens from {tier:?}, and got {cached:?}"
        );
        Ok(())
    }
}
