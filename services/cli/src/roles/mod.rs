//! The commands that serve: `gateway`, `scheduler` and `worker`, and `up`, which is all three.
//! `store` is a pool with no cluster.
//!
//! Each group of options lives beside the code that starts its part, and both are shared by every
//! command that has that part. Whatever can fail at once does so before a model loads.

pub mod access;
mod address;
mod certificates;
mod data_dir;
mod engine;
pub mod gateway;
mod heap;
mod joining;
pub mod scheduler;
mod secret;
mod servers;
mod status;
mod storage;
pub mod store;
pub mod telemetry;
mod transfer;
pub mod up;
pub mod worker;

pub use self::{data_dir::DataOptions, joining::ClusterOptions, storage::PoolOptions};
use crate::output;

/// A process that has started.
pub trait Running {
    /// Its addresses, as words such as `http=127.0.0.1:8080`.
    fn describe(&self) -> String;

    /// Waits for a part to end by itself, which none should.
    async fn failure(&mut self) -> anyhow::Error;

    /// Lets its work end, and stops.
    async fn stop(self) -> anyhow::Result<()>;
}

/// Serves until a signal comes or a part fails.
pub async fn serve(
    start: impl Future<Output = anyhow::Result<impl Running>>,
) -> anyhow::Result<()> {
    let signal = hearth_cluster::shutdown_on_signal()?;
    let Some(started) = signal.run_until_cancelled(start).await else {
        return Ok(());
    };
    let mut running = started?;
    heap::keep_trimmed()?;
    // Scripts wait for this line, and read the ports from it.
    output::print(&format!("Hearth is ready: {}\n", running.describe()))?;

    let failure = signal.run_until_cancelled(running.failure()).await;
    tracing::info!("stopping");
    let stopped = running.stop().await;
    failure.map_or(stopped, Err)
}
