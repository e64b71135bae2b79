//! `hearth bench replay`: times a server on recorded agent sessions.
//!
//! Sessions advance in rounds, as agents that share a server do. Each prompt is the recorded history,
//! so every server gets the same text whatever it answers.

pub mod completions;
pub mod transcript;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use self::completions::{Client, Measurement};
use self::transcript::Transcript;
use crate::output::{self, round};
use crate::text_file;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines, one Messages-style session a line
    transcripts: PathBuf,
    /// The server
    #[arg(long, default_value = "http://127.0.0.1:8080")]
    url: reqwest::Url,
    /// The name that the server knows its model by [default: the request names none]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Sent as a bearer token
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Use the first N sessions that have enough turns
    #[arg(long, value_name = "N", default_value = "8")]
    sessions: NonZeroUsize,
    /// Stop after this turn
    #[arg(long, value_name = "N", default_value = "10")]
    turns: NonZeroUsize,
    /// Start at this turn, as after a restart
    #[arg(long, value_name = "N", default_value = "1")]
    from_turn: NonZeroUsize,
    /// Requests in flight
    #[arg(long, value_name = "N", default_value = "1")]
    concurrency: NonZeroUsize,
    /// The longest reply
    #[arg(long, value_name = "N", default_value_t = 16)]
    max_tokens: u32,
    /// The longest prompt, in characters; the default fits an 8K window
    #[arg(long, value_name = "N", default_value_t = 20_000)]
    max_chars: usize,
    /// Print the report on one line
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    ensure!(args.from_turn <= args.turns, "--from-turn is past --turns");
    let sessions = choose_sessions(&args)?;
    let client = Client::new(args.url, args.model, args.api_key, args.max_tokens)?;

    let mut measurements = Vec::new();
    let started = Instant::now();
    for turn in args.from_turn.get() - 1..args.turns.get() {
        let round = stream::iter(&sessions).map(|session| client.measure(session.prompt(turn)));
        let round = round.buffer_unordered(args.concurrency.get());
        measurements.extend(round.try_collect::<Vec<_>>().await?);
    }
    let report = report(&measurements, started.elapsed());
    if args.json {
        output::print_json(&report)?;
    } else {
        output::print(&format!("{report:#}\n"))?;
    }
    Ok(())
}

fn choose_sessions(args: &Args) -> anyhow::Result<Vec<Transcript>> {
    let path = args.transcripts.display();
    let text = text_file::read(&args.transcripts)?;
    let mut sessions = Vec::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let session = Transcript::parse(line, args.max_chars)
            .with_context(|| format!("{path}, line {number}, is not one whole session"))?;
        if session.turns() >= args.turns.get() {
            sessions.push(session);
        }
        if sessions.len() == args.sessions.get() {
            return Ok(sessions);
        }
    }
    anyhow::bail!(
        "only {} sessions in {path} have {} turns within --max-chars; lower --sessions or --turns",
        sessions.len(),
        args.turns,
    )
}

/// There is at least one measurement.
fn report(measurements: &[Measurement], wall: Duration) -> serde_json::Value {
    let total = |count: fn(&Measurement) -> u64| -> u64 {
        measurements.iter().map(count).fold(0, u64::saturating_add)
    };
    let mut waits_ms: Vec<f64> =
        measurements.iter().map(|measured| measured.first_token.as_secs_f64() * 1e3).collect();
    waits_ms.sort_by(f64::total_cmp);
    let last = waits_ms.len() - 1;
    let mean = waits_ms.iter().sum::<f64>() / waits_ms.len() as f64;
    let median = waits_ms[last / 2].midpoint(waits_ms[last.div_ceil(2)]);
    json!({
        "requests": measurements.len(),
        "prompt_tokens": total(|measured| measured.prompt_tokens),
        "cached_tokens": total(|measured| measured.cached_tokens),
        "output_tokens": total(|measured| measured.output_tokens),
        "ttft_ms_mean": round(mean, 1),
        "ttft_ms_p50": round(median, 1),
        "ttft_ms_p90": round(waits_ms[last * 9 / 10], 1),
        "wall_s": round(wall.as_secs_f64(), 2),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_sums_tokens_and_ranks_waits() {
        let measurements = [40, 10, 100, 20].map(|wait_ms| Measurement {
            first_token: Duration::from_millis(wait_ms),
            prompt_tokens: 100,
            cached_tokens: 60,
            output_tokens: 5,
        });
        let expected = json!({
            "requests": 4, "prompt_tokens": 400, "cached_tokens": 240, "output_tokens": 20,
            "ttft_ms_mean": 42.5, "ttft_ms_p50": 30.0, "ttft_ms_p90": 40.0, "wall_s": 1.23,
        });
        assert_eq!(report(&measurements, Duration::from_millis(1234)), expected);
    }
}
