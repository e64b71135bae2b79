//! `hearth up`: every role in one process, with one copy of the weights and one KV pool.

mod cluster;
mod data_dir;
mod options;
mod servers;
mod settings;
mod size;

use std::path::PathBuf;

pub use cluster::Cluster;
pub use options::Options;
pub use settings::{DEFAULT_GRPC, DEFAULT_HTTP, Settings};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// A TOML file of tenants and of any of these settings; flags and variables override it
    #[arg(long, env = "HEARTH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let signal = hearth_cluster::shutdown_on_signal()?;
    let file = args.config.as_deref().map(Options::read).transpose()?;
    let settings = Settings::resolve(args.options.or(file.unwrap_or_default()))?;
    let model = settings.model.clone();
    let Some(started) = signal.run_until_cancelled(Cluster::start(settings)).await else {
        return Ok(());
    };
    let mut cluster = started?;
    // Scripts wait for this line, and read the ports from it.
    output::print(&format!(
        "Hearth is ready: http={} grpc={} model={model}\n",
        cluster.http_address, cluster.grpc_address,
    ))?;

    let failure = signal.run_until_cancelled(cluster.failure()).await;
    tracing::info!("stopping");
    let stopped = cluster.stop().await;
    failure.map_or(stopped, Err)
}
