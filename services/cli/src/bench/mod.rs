//! `hearth bench`: measurements of a whole server, and of the engine alone.

mod compaction;
mod engine;
mod gateway;
mod gpu;
mod grammar;
mod index;
mod nvme;
mod pool;
pub mod replay;
mod report;
mod sampling;
mod stopwatch;

use crate::model;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replay recorded agent sessions against any Chat Completions server
    Replay(replay::Args),
    /// Time warm turns through a gateway whose model costs nothing
    Gateway(gateway::Args),
    /// Compare the gateway's compaction with a client's, and check long sessions
    Compaction(compaction::Args),
    /// Time puts, gets and existence checks between two processes
    Pool(pool::Args),
    /// Time the scheduler's prefix index and placement, with no server
    Index(index::Args),
    /// Measure the pool's disk tier on this machine's drives
    Nvme(nvme::Args),
    /// Time the built-in engine's prefill and decode, with no server
    Engine {
        #[command(flatten)]
        model: model::Choice,
        #[command(flatten)]
        args: engine::Args,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Time the grammars and parsers of replies, with no server
    Grammar {
        #[command(flatten)]
        model: model::Choice,
    },
    /// Time the choice of a token under each sampling setting, with no model
    Sampling,
    /// Check the CUDA engine and the HBM tier on a GPU, then time them
    Gpu(gpu::Args),
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Replay(args) => replay::run(args).await,
        Command::Gateway(args) => gateway::run(args).await,
        Command::Compaction(args) => compaction::run(args).await,
        Command::Pool(args) => tokio::task::spawn_blocking(move || pool::run(&args)).await?,
        Command::Gpu(args) => tokio::task::spawn_blocking(move || gpu::run(&args)).await?,
        Command::Index(args) => tokio::task::spawn_blocking(move || index::run(&args)).await?,
        Command::Nvme(args) => tokio::task::spawn_blocking(move || nvme::run(&args)).await?,
        Command::Sampling => tokio::task::spawn_blocking(sampling::run).await?,
        Command::Grammar { model } => {
            let folder = model::locate_without_weights(&model.name).await?;
            tokio::task::spawn_blocking(move || grammar::run(&model::load_renderer(&folder)?))
                .await?
        }
        Command::Engine { model, args, json } => {
            let folder = model::locate(&model.name).await?;
            tokio::task::spawn_blocking(move || engine::run(&args, &folder, json)).await?
        }
    }
}
