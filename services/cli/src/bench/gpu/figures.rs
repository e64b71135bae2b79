//! The timings: cold prefill, a prefix that comes from DRAM, decode, and the copies between tiers.

use std::time::Instant;

use hearth_engine::{Model, Stage};
use hearth_kvstore::{BLOCK_TOKENS, Tier, hbm};
use serde_json::json;

use super::{
    Report,
    rig::{self, Tiers, ask},
};
use crate::{
    bench::stopwatch::{Stopwatch, TIMED_STEPS, WARM_STEPS, median},
    output::round,
};

const REPEATS: usize = 3;
/// 2 GiB of the 8B shape's blocks.
const COPIED_BLOCKS: usize = 512;

/// What is timed, in tokens.
pub struct Cases {
    pub prefills: [usize; 2],
    pub prefix: usize,
    pub suffix: usize,
    pub context: usize,
    pub batches: [usize; 2],
    /// The size of the HBM tier. By default it is what the weights leave.
    pub hbm_blocks: Option<usize>,
}

pub const CASES: Cases = Cases {
    prefills: [2048, 32_768],
    prefix: 32_768,
    suffix: 256,
    context: 8192,
    batches: [1, 32],
    hbm_blocks: None,
};

/// What bounds decode.
pub struct Memory {
    pub weight_bytes: f64,
    pub bytes_per_s: f64,
}

pub fn copies(report: &mut Report, ordinal: usize, block_bytes: usize) -> anyhow::Result<()> {
    let rates = hbm::time_copies(ordinal, block_bytes, COPIED_BLOCKS)?;
    for (direction, scattered, large) in [
        ("HBM to DRAM", rates.scattered_down / 1e9, rates.large_down / 1e9),
        ("DRAM to HBM", rates.scattered_up / 1e9, rates.large_up / 1e9),
    ] {
        let share = scattered / large;
        let line = format!("{scattered:.1} GB/s, {:.0}% of one large copy", 100.0 * share);
        let entry = json!({
            "direction": direction, "scattered_gb_s": round(scattered, 2),
            "large_gb_s": round(large, 2), "share": round(share, 3),
        });
        report.add("copies", entry, &format!("{direction}, scattered blocks"), &line)?;
    }
    Ok(())
}

pub fn engine(
    report: &mut Report,
    model: &Model,
    cases: &Cases,
    memory: &Memory,
) -> anyhow::Result<()> {
    let dram_blocks = 2 * (cases.prefix + cases.suffix) / BLOCK_TOKENS;
    let tiers = Tiers { hbm_blocks: cases.hbm_blocks, dram_blocks, nvme_dir: None };
    let mut watch = Stopwatch::new(rig::start(model, &tiers)?);
    for tokens in cases.prefills {
        let rate = tokens as f64 / cold_seconds(&mut watch, tokens)?;
        let entry = json!({ "prompt_tokens": tokens, "tokens_per_s": round(rate, 1) });
        let case = format!("cold prefill of {tokens} tokens");
        report.add("prefill", entry, &case, &format!("{rate:.0} tokens/s"))?;
    }
    prefix_in_dram(report, &mut watch, cases)?;
    cases.batches.iter().try_for_each(|&batch| decode(report, &mut watch, batch, cases, memory))
}

fn cold_seconds(watch: &mut Stopwatch, tokens: usize) -> anyhow::Result<f64> {
    // cuBLAS loads a kernel when it first meets a shape.
    watch.time_prefill(tokens)?;
    median(REPEATS, || watch.time_prefill(tokens))
}

fn prefix_in_dram(report: &mut Report, watch: &mut Stopwatch, cases: &Cases) -> anyhow::Result<()> {
    let &Cases { prefix, suffix, .. } = cases;
    let cold = cold_seconds(watch, prefix + suffix)?;
    watch.engine.empty_hbm();
    let mut turn = watch.fresh_request(prefix + suffix);
    ask(&watch.engine, turn.clone(), Stage::Whole)?;
    let warm = median(REPEATS, || {
        watch.engine.empty_hbm();
        // Another first token makes the whole suffix new.
        turn.prompt[prefix] = (turn.prompt[prefix] + 1) % watch.engine.spec().vocabulary as u32;
        let started = Instant::now();
        let reply = ask(&watch.engine, turn.clone(), Stage::Whole)?;
        let elapsed = started.elapsed();
        reply.expect_cached(Tier::Dram, prefix).map(|()| elapsed)
    })?;
    let entry = json!({
        "prefix_tokens": prefix, "new_tokens": suffix, "ttft_ms": round(1e3 * warm, 1),
        "cold_ttft_ms": round(1e3 * cold, 1), "speedup": round(cold / warm, 2),
    });
    let line = format!("{:.1} ms, {:.1}x better than cold", 1e3 * warm, cold / warm);
    report.add(
        "prefix",
        entry,
        &format!("TTFT with {prefix} tokens in DRAM and {suffix} new"),
        &line,
    )
}

fn decode(
    report: &mut Report,
    watch: &mut Stopwatch,
    batch: usize,
    cases: &Cases,
    memory: &Memory,
) -> anyhow::Result<()> {
    let (context, case) = (cases.context, format!("decode of {batch} at {} tokens", cases.context));
    let room = batch * (context + 2 * (WARM_STEPS + TIMED_STEPS));
    if room > watch.engine.load().capacity_tokens {
        let entry = json!({ "batch": batch, "context_tokens": context });
        return report.add("skipped", entry, &case, "does not fit in HBM");
    }
    watch.engine.empty_hbm();
    let requests = watch.warm_batch(batch, context)?;
    // The prompts' blocks would otherwise still be on their way to DRAM.
    watch.engine.pool().flush();
    let step = median(REPEATS, || watch.time_decode(&requests))? / TIMED_STEPS as f64;

    let kv_bytes = batch * context * watch.engine.spec().block_bytes / BLOCK_TOKENS;
    let share = (memory.weight_bytes + kv_bytes as f64) / step / memory.bytes_per_s;
    let rate = batch as f64 / step;
    let entry = json!({
        "batch": batch, "context_tokens": context, "tokens_per_s": round(rate, 1),
        "step_ms": round(1e3 * step, 2), "bandwidth_share": round(share, 3),
    });
    let line = format!("{rate:.1} tokens/s, {:.0}% of memory bandwidth", 100.0 * share);
    report.add("decode", entry, &case, &line)
}
