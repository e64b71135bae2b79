//! The `hearth` command: the server, its operator's commands and its benchmarks.

mod bench;
mod chat;
mod client;
mod config_file;
mod demo;
mod doctor;
mod explain;
#[cfg(test)]
mod fuzz;
mod model;
mod operator;
mod output;
mod roles;
mod simulate;
mod size;
mod table;
mod text_file;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use hearth_cluster::TelemetryConfig;

use crate::roles::telemetry::Observed;
use crate::roles::{gateway, scheduler, serve, store, up, worker};

/// Serves LLM agents and keeps their context warm.
#[derive(Parser)]
#[command(name = "hearth", version)]
struct Hearth {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model, with every role in this process
    #[command(arg = config_file::flag())]
    Up(Observed<up::Args>),
    /// Serve a model's clients, as part of a cluster
    #[command(arg = config_file::flag())]
    Gateway(Observed<gateway::Args>),
    /// Place a cluster's turns on its workers
    #[command(arg = config_file::flag())]
    Scheduler(Observed<scheduler::Args>),
    /// Compute a model and hold a share of the KV pool, as part of a cluster
    #[command(arg = config_file::flag())]
    Worker(Box<Observed<worker::Args>>),
    /// Lend a KV pool to vLLM, SGLang or Python, with no cluster
    #[command(arg = config_file::flag())]
    Store(Observed<store::Args>),
    /// Talk to a running server, one message a line
    Chat(chat::Args),
    #[command(flatten)]
    Operator(operator::Command),
    /// Show how the cache served each turn of a session, and why it missed
    Explain(explain::Args),
    /// Check this machine's GPU, RDMA, memory and disks, and etcd
    #[command(arg = config_file::flag())]
    Doctor(doctor::Args),
    /// Start a throw-away server and play a short agent session on it
    Demo(demo::Args),
    /// Measure a server or the engine
    #[command(subcommand)]
    Bench(bench::Command),
    /// Replay recorded traffic in virtual time, to size a pool or a cluster
    #[command(subcommand)]
    Simulate(simulate::Simulation),
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell that will load it
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn telemetry(&self) -> TelemetryConfig {
        match self {
            Self::Up(role) => role.telemetry("hearth"),
            Self::Gateway(role) => role.telemetry("hearth-gateway"),
            Self::Scheduler(role) => role.telemetry("hearth-scheduler"),
            Self::Worker(role) => role.telemetry("hearth-worker"),
            Self::Store(role) => role.telemetry("hearth-store"),
            _ => TelemetryConfig::default(),
        }
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(code) => code,
        // As under `| head`: the reader has what it wanted.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            report(&error);
            ExitCode::FAILURE
        }
    }
}

fn run() -> anyhow::Result<ExitCode> {
    let arguments: Vec<_> = std::env::args_os().collect();
    let (parser, credentials) = config_file::apply(Hearth::command(), &arguments)?;
    let Hearth { command } = Hearth::from_arg_matches(&parser.get_matches_from(arguments))?;
    // These threads only move requests and tokens. The cores are for the engine.
    let threads = (std::thread::available_parallelism()?.get() / 4).clamp(2, 8);
    // Idle blocking threads are woken in turn, so a few periodic tasks would keep all those of a
    // burst alive through tokio's usual 10 s.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_keep_alive(std::time::Duration::from_secs(1))
        .enable_all()
        .build()?;
    let config = command.telemetry();
    let logs_json = config.json;
    let telemetry = runtime.block_on(async { hearth_cluster::init_telemetry(config) })?;
    let result = runtime.block_on(async {
        match command {
            Command::Up(role) => serve(up::start(role.args, credentials)).await,
            Command::Gateway(role) => serve(gateway::start(role.args, credentials)).await,
            Command::Scheduler(role) => serve(scheduler::start(role.args, credentials)).await,
            Command::Worker(role) => serve(worker::start(role.args, credentials)).await,
            Command::Store(role) => serve(store::start(role.args, credentials)).await,
            Command::Chat(args) => chat::run(args).await,
            Command::Operator(command) => operator::run(command).await,
            Command::Explain(args) => explain::run(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::Demo(args) => demo::run(args).await,
            Command::Bench(command) => bench::run(command).await,
            Command::Simulate(simulation) => simulate::run(simulation).await,
            Command::Completions { shell } => completions(shell),
        }
    });
    drop(telemetry);
    // An interrupted load, or a read of standard input, must not keep the process alive.
    runtime.shutdown_timeout(Duration::from_secs(1));
    match result {
        Err(error) if logs_json => {
            tracing::error!("{error:#}");
            Ok(ExitCode::FAILURE)
        }
        result => result.map(|()| ExitCode::SUCCESS),
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Hearth::command(), "hearth", &mut script);
    Ok(output::print(&String::from_utf8(script)?)?)
}

fn report(error: &anyhow::Error) {
    eprintln!("error: {}", output::printable(&format!("{error:#}")));
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
