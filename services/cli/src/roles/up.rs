//! `hearth up`: every role in one process, with one copy of the weights and one KV pool.
//!
//! The roles talk over the same gRPC services as separate processes would, on loopback ports that a
//! random secret guards. They stop from the outside in, so that open turns can end and their blocks
//! reach the disk.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::{Args as _, FromArgMatches};
use hearth_cluster::{ClusterSecret, ClusterView, Member, Peers, Purges, Role};
use hearth_kvstore::Pool;
use hearth_worker::{Compute, Worker};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::address::Port;
use super::data_dir::DataOptions;
use super::engine::EngineOptions;
use super::gateway::{PortOptions, Reserved};
use super::scheduler::{Disaggregate, PlacementOptions};
use super::servers::Servers;
use super::storage::{self, PoolOptions, Storage};
use super::{Running, gateway};
use crate::config_file::Credentials;
use crate::model::ModelOptions;

/// Each worker takes a port and a few connections, and they all share one engine.
const MAX_WORKERS_PER_ROLE: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    ports: PortOptions,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    pool: PoolOptions,
    #[command(flatten)]
    engine: EngineOptions,
    /// Prefill workers; with 0, decode workers compute their own prompts
    #[arg(long, env = "HEARTH_PREFILL", value_name = "N", default_value_t = 1)]
    prefill: usize,
    /// Decode workers
    #[arg(long, env = "HEARTH_DECODE", value_name = "N", default_value_t = 1)]
    decode: usize,
    #[command(flatten)]
    placement: PlacementOptions,
}

impl Args {
    /// A server on free ports, whatever the `HEARTH_*` variables say.
    pub fn throw_away(model: &str, data_dir: &Path) -> anyhow::Result<Self> {
        let flags = ["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0", "--model", model];
        let flags =
            flags.map(OsStr::new).into_iter().chain(["--data-dir".as_ref(), data_dir.as_ref()]);
        let command = Self::augment_args(clap::Command::new("up").no_binary_name(true));
        let matches = command.mut_args(|flag| flag.env(None)).try_get_matches_from(flags)?;
        Ok(Self::from_arg_matches(&matches)?)
    }

    /// The role of each worker to start.
    fn roles(&self) -> anyhow::Result<Vec<Role>> {
        let Self { prefill, decode, .. } = *self;
        ensure!(
            prefill <= MAX_WORKERS_PER_ROLE,
            "--prefill must be from 0 to {MAX_WORKERS_PER_ROLE}"
        );
        ensure!(
            (1..=MAX_WORKERS_PER_ROLE).contains(&decode),
            "--decode must be from 1 to {MAX_WORKERS_PER_ROLE}"
        );
        ensure!(
            prefill > 0 || self.placement.disaggregate != Disaggregate::Always,
            "--disaggregate always needs a prefill worker, and --prefill is 0"
        );
        Ok([vec![Role::Prefill; prefill], vec![Role::Decode; decode]].concat())
    }
}

pub struct Node {
    gateway: gateway::Node,
    /// The scheduler and the workers.
    internal: Servers,
    engine: Compute,
    stall_timeout: Duration,
    pool: Pool,
    _membership: watch::Sender<Vec<Member>>,
    _storage: Storage,
}

pub async fn start(args: Args, credentials: Credentials) -> anyhow::Result<Node> {
    let roles = args.roles()?;
    let reserved = Reserved::new(&args.ports, &args.data, credentials).await?;
    let storage = args.pool.reserve(&args.data, false)?;

    let folder = args.engine.locate(&args.model).await?;
    let (started, renderer) = tokio::join!(
        args.engine.start(&args.model, &folder, &storage),
        gateway::load_renderer(&args.model, &folder),
    );
    let ((engine, served), renderer) = (started?, renderer?);

    let compute = Compute::BuiltIn(engine.clone(), renderer.clone());
    let secret = ClusterSecret::random();
    let peers = Peers::new(secret.clone());
    let mut internal = Servers::default();
    let (membership, workers) = watch::channel(Vec::new());
    let (purges, mut last_worker) = (Purges::default(), None);
    for role in roles {
        let port = Port::private().await?;
        let worker = Worker::start(hearth_worker::Config {
            engine: Some(compute.clone()),
            pool: engine.pool().clone(),
            role,
            peers: peers.clone(),
            transfer: None,
            purges: purges.clone(),
            shutdown: internal.shutdown(),
        });
        internal.serve_grpc(port.listener, worker.routes(), Some(secret.clone()));
        let (address, model) = (port.address.to_string(), Some(served.clone()));
        let member = Member { address, role, transfer_address: None, model, draining: false };
        membership.send_modify(|members| members.push(member));
        last_worker = Some(worker);
    }
    let port = Port::private().await?;
    let metrics = hearth_scheduler::Metrics::default();
    let routes =
        args.placement.routes(workers.clone(), peers.clone(), metrics.clone(), internal.shutdown());
    internal.serve_grpc(port.listener, routes, Some(secret));

    let (_, schedulers) = watch::channel(vec![port.address.to_string()]);
    let gateway = reserved.serve(
        &args.model,
        renderer,
        ClusterView { workers, schedulers },
        peers,
        purges,
    )?;
    gateway.gateway.add_metrics(move || {
        let pages = last_worker.iter().map(Worker::pool_metrics).chain([metrics.encode()]);
        pages.flatten().collect()
    });
    Ok(Node {
        gateway,
        internal,
        pool: engine.pool().clone(),
        engine: compute,
        stall_timeout: args.engine.stall_timeout,
        _membership: membership,
        _storage: storage,
    })
}

impl Node {
    pub fn grpc_address(&self) -> SocketAddr {
        self.gateway.grpc_address
    }
}

impl Running for Node {
    fn describe(&self) -> String {
        self.gateway.describe()
    }

    async fn failure(&mut self) -> anyhow::Error {
        tokio::select! {
            failure = self.gateway.failure() => failure,
            failure = self.internal.failure() => failure,
            cause = self.engine.failed(self.stall_timeout) => anyhow!(cause),
        }
    }

    /// Somebody at a terminal is waiting, so turns get only the servers' short grace.
    async fn stop(mut self) -> anyhow::Result<()> {
        let public = self.gateway.servers.stop().await;
        let internal = self.internal.stop().await;
        let pool = self.pool;
        spawn_blocking(move || storage::save(&pool)).await?;
        public.and(internal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_that_could_not_serve_is_refused() {
        let roles = |prefill, decode, disaggregate| {
            let mut args = Args::throw_away("model", "data".as_ref()).unwrap();
            args.placement.disaggregate = disaggregate;
            Args { prefill, decode, ..args }.roles()
        };
        assert_eq!(roles(0, 1, Disaggregate::Auto).unwrap(), [Role::Decode]);
        assert!(roles(0, 1, Disaggregate::Always).is_err());
        assert!(roles(1, 0, Disaggregate::Auto).is_err());
        assert!(roles(usize::MAX, 1, Disaggregate::Auto).is_err());
    }
}
