//! `hearth bench gateway`: what a turn costs when the model costs nothing.
//!
//! It starts its own servers on the `sim` engine. Each timing includes the scheduler, a worker and
//! the pool.

pub mod agent;
mod memory;
pub mod server;
mod sessions;
mod warm;

use reqwest::Url;

use super::report::Report;
use crate::model;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: http and grpc]
    parts: Vec<Part>,
    #[command(flatten)]
    model: model::Choice,
    /// Also time `http` against this Chat Completions server, which must serve the same model name
    #[arg(long, value_name = "URL")]
    url: Vec<Url>,
    /// About how long a warm prompt is
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1000..=1_000_000))]
    tokens: u32,
    /// How long each timing of `http` runs
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Conversations at once, when `http` counts requests a second
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=64))]
    clients: u32,
    /// An etcd with no cluster in it, for `memory`
    #[arg(long, value_name = "URL")]
    etcd: Option<String>,
    /// Idle sessions, for `memory`
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    sessions: u32,
    /// Open streams, for `memory`
    #[arg(long, value_name = "N", default_value_t = 2000)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=4096))]
    streams: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// Latency and requests a second of a warm turn over Chat Completions
    Http,
    /// A gRPC turn's latency against the length of its history
    Grpc,
    /// A gateway's memory with many idle sessions and open streams
    Memory,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let usual = [Part::Http, Part::Grpc];
    let mut report = Report::new(args.json);
    for part in if args.parts.is_empty() { &usual } else { args.parts.as_slice() } {
        let (name, rows) = match part {
            Part::Http => ("http", warm::run(&args).await?),
            Part::Grpc => ("grpc", sessions::run(&args).await?),
            Part::Memory => ("memory", memory::run(&args).await?),
        };
        report.add(name, rows)?;
    }
    report.finish()
}
