//! `hearth simulate pool`: hit rates by capacity and eviction policy.

use std::{num::NonZeroUsize, path::PathBuf, thread};

use hearth_kvstore::Eviction;
use hearth_simulator::{
    plot::{Plot, Series},
    pool::{Case, Outcome},
    trace::Trace,
};
use serde_json::json;

use super::{Tokens, TraceOptions, write_plot};
use crate::output;

/// Each takes memory for a whole pool.
const MOST_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    trace: TraceOptions,
    /// The pool's size, such as 4M or unlimited; a list sweeps
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1M,2M,4M,8M,16M")]
    capacity_tokens: Vec<Tokens>,
    /// default, lru, or both as a list
    #[arg(long, value_name = "POLICY", value_delimiter = ',', default_value = "default")]
    eviction: Vec<Eviction>,
    /// Write an SVG plot of the hit rates
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let trace = args.trace.read()?;
    let cases = args.capacity_tokens.iter().flat_map(|&Tokens(capacity_tokens)| {
        args.eviction.iter().map(move |&eviction| Case { capacity_tokens, eviction })
    });
    let results = replay_all(&trace, &cases.collect::<Vec<_>>())?;
    if args.json {
        output::print_json(&to_json(&trace, &results))?;
    } else {
        output::print(&to_table(&trace, &results))?;
    }
    args.plot.as_ref().map_or(Ok(()), |path| write_plot(path, &to_plot(&args.eviction, &results)))
}

fn replay_all(trace: &Trace, cases: &[Case]) -> anyhow::Result<Vec<(Case, Outcome)>> {
    cases.iter().try_for_each(|case| case.check(trace))?;
    let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MOST_THREADS);
    let mut results = Vec::new();
    for batch in cases.chunks(threads) {
        thread::scope(|scope| {
            let replays: Vec<_> =
                batch.iter().map(|case| (*case, scope.spawn(|| case.replay(trace)))).collect();
            for (case, replay) in replays {
                let outcome =
                    replay.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                results.push((case, outcome?));
            }
            anyhow::Ok(())
        })?;
    }
    Ok(results)
}

/// A single case's fields also stand at the top level.
fn to_json(trace: &Trace, results: &[(Case, Outcome)]) -> serde_json::Value {
    let describe = |(case, outcome): &(Case, Outcome)| {
        let capacity = Some(case.capacity_tokens).filter(|&tokens| tokens != Tokens::UNLIMITED.0);
        json!({
            "capacity_tokens": capacity,
            "eviction": case.eviction.to_string(),
            "prompt_tokens": outcome.prompt_tokens,
            "recomputed_tokens": outcome.recomputed_tokens,
            "hit_rate": output::round(outcome.hit_rate(), 6),
        })
    };
    let mut report = if let [single] = results { describe(single) } else { json!({}) };
    report["simulated"] = true.into();
    report["requests"] = trace.requests.len().into();
    report["cases"] = results.iter().map(describe).collect();
    report
}

fn to_table(trace: &Trace, results: &[(Case, Outcome)]) -> String {
    let titles = ["CAPACITY", "EVICTION", "HIT RATE", "RECOMPUTED", "OF LRU"];
    let mut rows = vec![titles.map(String::from)];
    for (case, outcome) in results {
        let lru = results.iter().find(|(other, lru)| {
            let is_peer = other.capacity_tokens == case.capacity_tokens;
            is_peer && other.eviction == Eviction::Lru && lru.recomputed_tokens > 0
        });
        let share =
            lru.map(|(_, lru)| outcome.recomputed_tokens as f64 / lru.recomputed_tokens as f64);
        rows.push([
            Tokens(case.capacity_tokens).to_string(),
            case.eviction.to_string(),
            format!("{:.1}%", 100.0 * outcome.hit_rate()),
            outcome.recomputed_tokens.to_string(),
            share.map_or("-".into(), |share| format!("{share:.3}")),
        ]);
    }
    let tokens = results.first().map_or(0, |(_, outcome)| outcome.prompt_tokens);
    let requests = trace.requests.len();
    format!("Simulated: {requests} requests, {tokens} prompt tokens\n\n{}", output::table(&rows))
}

fn to_plot(policies: &[Eviction], results: &[(Case, Outcome)]) -> Plot {
    let series = policies.iter().map(|&policy| {
        let bounded = results.iter().filter(|(case, _)| {
            case.eviction == policy && case.capacity_tokens != Tokens::UNLIMITED.0
        });
        let points = bounded
            .map(|(case, outcome)| (case.capacity_tokens as f64, 100.0 * outcome.hit_rate()));
        Series { name: policy.to_string(), points: points.collect() }
    });
    Plot {
        title: "Hit rate by pool size".into(),
        x_label: "Capacity (tokens)".into(),
        y_label: "Prompt tokens found in the pool (%)".into(),
        log_x: true,
        log_y: false,
        series: series.collect(),
    }
}
