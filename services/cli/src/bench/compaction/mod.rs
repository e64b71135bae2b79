//! `hearth bench compaction`: what compaction costs a session, and what it keeps.
//!
//! It starts its own servers, and plays an agent that reads files over gRPC.

mod agent;
mod chosen;
mod client_style;
mod drift;
mod edit;
mod endless;
mod facts;
mod wait;

use std::path::PathBuf;

use anyhow::Context;

use super::{
    gateway::server::{PORTS, Server},
    report::Report,
};
use crate::model;

const SIM: &str = "cost=0,token-bytes=8,chunk=65536";

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: wait]
    parts: Vec<Part>,
    #[command(flatten)]
    model: model::Choice,
    /// Run the simulated engine, with a window of this many tokens
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(4096..=2_000_000))]
    sim_window: Option<u32>,
    /// The length of a session [default: 44 for `wait`, 200 for `endless`, 24 for `chosen`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(5..=100_000))]
    turns: Option<u32>,
    /// The mean size of a result in `wait`. They range from half of it to one and a half
    #[arg(long, value_name = "N", default_value_t = 1200)]
    #[arg(value_parser = clap::value_parser!(u32).range(100..=100_000))]
    result_bytes: u32,
    /// For `drift`: JSON Lines, one Messages-style session a line
    #[arg(long, value_name = "FILE")]
    transcripts: Option<PathBuf>,
    /// The servers' --dram
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    dram: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// The wait and the tokens of one session: compacted by its client, and by the gateway with and
    /// without time between turns
    Wait,
    /// Check a long session with results of 100 bytes to 5 MB, and report its time and memory
    Endless,
    /// Count the early facts that are in view after 1, 3 and 10 summaries
    Facts,
    /// Time the turn after 2,000 of 6,000 tokens are deleted, with and without a cache edit
    Edit,
    /// Measure how far a cache edit moves the next token's distribution
    Drift,
    /// Compare model-chosen clearing with clearing the oldest results
    Chosen,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut report = Report::new(args.json);
    for part in if args.parts.is_empty() { &[Part::Wait] } else { args.parts.as_slice() } {
        let (name, rows) = match part {
            Part::Wait => ("wait", wait::run(&args).await?),
            Part::Endless => ("endless", endless::run(&args).await?),
            Part::Facts => ("facts", facts::run(&args).await?),
            Part::Edit => ("edit", edit::run(&args).await?),
            Part::Chosen => ("chosen", chosen::run(&args).await?),
            Part::Drift => {
                let file = args.transcripts.clone().context("`drift` needs --transcripts")?;
                let folder = model::locate(&args.model.name).await?;
                ("drift", tokio::task::spawn_blocking(move || drift::run(&folder, &file)).await??)
            }
        };
        report.add(name, rows)?;
    }
    report.finish()
}

impl Args {
    /// Starts a server with an empty pool.
    async fn server(&self) -> anyhow::Result<Server> {
        let sim = self.sim_window.map(|window| format!("--sim={SIM},window={window}"));
        let mut arguments = vec!["up", "--prefill=0", "--nvme=0", "--dram", &self.dram];
        arguments.extend(sim.iter().flat_map(|sim| ["--engine=sim", sim]).chain(PORTS));
        Server::start(&self.model.name, &arguments).await
    }
}
