//! `hearth bench engine`: cold prefill and steady decode, through the engine's own queue.

use std::{num::NonZeroUsize, path::Path};

use anyhow::bail;
use hearth_engine::{Engine, InstructionSet, Model};
use hearth_kvstore::{BLOCK_TOKENS, Pool, PoolConfig};
use serde_json::json;

use super::stopwatch::{Stopwatch, TIMED_STEPS, WARM_STEPS, median};

/// The cases to time.
#[derive(clap::Args)]
pub struct Args {
    /// Prompt lengths for cold prefill
    #[arg(long, value_delimiter = ',', default_value = "512,2048,6000")]
    prefill_tokens: Vec<NonZeroUsize>,
    /// Batch sizes for decode
    #[arg(long, value_delimiter = ',', default_value = "1,8")]
    batch: Vec<NonZeroUsize>,
    /// The length of each sequence's own context in decode
    #[arg(long, default_value = "2048")]
    context_tokens: NonZeroUsize,
    /// Runs of each case; the median is reported
    #[arg(long, default_value = "3")]
    repeats: NonZeroUsize,
    /// avx512, avx2 or portable [default: the fastest that this CPU has]
    #[arg(long, value_parser = instruction_set)]
    kernels: Option<InstructionSet>,
}

fn instruction_set(name: &str) -> Result<InstructionSet, String> {
    let available = InstructionSet::available();
    let names: Vec<_> = available.iter().map(ToString::to_string).collect();
    let index = names.iter().position(|known| known == name);
    index.map(|index| available[index]).ok_or_else(|| format!("this CPU has {}", names.join(", ")))
}

/// Times each case and prints its tokens a second.
pub fn run(args: &Args, model_dir: &Path, json: bool) -> anyhow::Result<()> {
    let kernels = args.kernels.unwrap_or_else(InstructionSet::best);
    let context = args.context_tokens.get();
    let mut bench = start(Model::load_for(model_dir, kernels)?, args)?;
    let report = |case: String, rate: f64| {
        if !json {
            println!("{case:<40} {rate:>8.1} tokens/s ({kernels})");
        }
        (rate * 10.0).round() / 10.0
    };

    // Untimed, because the pool is still faulting its pages in.
    bench.time_prefill(context)?;
    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    for tokens in args.prefill_tokens.iter().map(|tokens| tokens.get()) {
        let seconds = median(args.repeats.get(), || bench.time_prefill(tokens))?;
        let rate = report(format!("cold prefill of {tokens} tokens"), tokens as f64 / seconds);
        prefill.push(json!({ "prompt_tokens": tokens, "tokens_per_s": rate }));
    }
    for batch in args.batch.iter().map(|batch| batch.get()) {
        let requests = bench.warm_batch(batch, context)?;
        let seconds = median(args.repeats.get(), || bench.time_decode(&requests))?;
        let rate = report(
            format!("decode of {batch} at {context} tokens"),
            (batch * TIMED_STEPS) as f64 / seconds,
        );
        decode.push(json!({ "batch": batch, "context_tokens": context, "tokens_per_s": rate }));
    }
    if json {
        println!(
            "{}",
            json!({ "kernels": kernels.to_string(), "prefill": prefill, "decode": decode })
        );
    }
    Ok(())
}

fn start(model: Model, args: &Args) -> anyhow::Result<Stopwatch> {
    let largest = |sizes: &[NonZeroUsize]| sizes.iter().max().map_or(0, |size| size.get());
    let (prompt, batch) = (largest(&args.prefill_tokens), largest(&args.batch));
    let decoded = args.context_tokens.get().saturating_add(WARM_STEPS + TIMED_STEPS);
    if prompt.max(decoded) >= model.window_tokens() {
        bail!("a case does not fit the model's window of {} tokens", model.window_tokens());
    }
    // Spare blocks keep every case from eviction and preemption.
    let blocks = |tokens: usize| tokens / BLOCK_TOKENS + 8;
    let blocks = blocks(prompt).max(blocks(decoded).saturating_mul(batch));
    let block_bytes = model.block_bytes();
    let dram_bytes = blocks.saturating_mul(block_bytes.next_multiple_of(4096)) as u64;
    let pool = Pool::open(PoolConfig::new(block_bytes, dram_bytes))?;
    Ok(Stopwatch::new(Engine::start(model, pool)?))
}
