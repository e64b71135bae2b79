//! `hearth worker`: one engine and its share of the pool.
//!
//! It registers only once it can serve. It leaves in the opposite order, so that nobody is sent to
//! it while it drains and its blocks can be fetched until it has.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use futures::future::OptionFuture;
use hearth_cluster::{Member, Registration, Role, ServedModel};
use hearth_kvstore::{Pool, transfer};
use hearth_worker::{Compute, Description, Vllm, Worker};
use reqwest::Url;
use tokio::task::spawn_blocking;

use super::data_dir::DataOptions;
use super::engine::EngineOptions;
use super::joining::{ClusterOptions, ListenOptions, Listening};
use super::servers::Servers;
use super::status::Status;
use super::storage::{self, PoolOptions, Storage};
use super::transfer::TransferOptions;
use super::{Running, gateway};
use crate::config_file::Credentials;
use crate::model::{self, ModelOptions};

#[derive(clap::Args)]
pub struct Args {
    /// The phases of a turn that it takes. A store only lends its DRAM and NVMe
    #[arg(long, env = "HEARTH_ROLE", default_value = "both", value_parser = role_parser())]
    role: Role,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    listen: ListenOptions,
    #[command(flatten)]
    transfer: TransferOptions,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    pool: PoolOptions,
    #[command(flatten)]
    engine: EngineOptions,
    /// The server that --engine vllm works beside
    #[arg(long, env = "HEARTH_VLLM", value_name = "URL", default_value = "http://127.0.0.1:8000", value_parser = http_url)]
    vllm: Url,
}

fn role_parser() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(Role::ALL.map(Role::name)).try_map(|name| {
        Role::ALL.into_iter().find(|role| role.name() == name).ok_or("no such role")
    })
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "http");
    url.ok_or("write it as http://127.0.0.1:8000")
}

pub struct Node {
    description: String,
    registration: Registration,
    status: Status,
    servers: Servers,
    transfer_server: transfer::Server,
    worker: Worker,
    has_drained: bool,
    /// A store has none.
    engine: Option<Compute>,
    stall_timeout: Duration,
    pool: Pool,
    _storage: Storage,
}

pub async fn start(args: Args, credentials: Credentials) -> anyhow::Result<Node> {
    let role = args.role;
    let link = args.cluster.link(credentials.cluster_secret)?;
    let mut servers = Servers::default();
    let listening = args.listen.open(&link, &mut servers).await?;
    let transfer_port = args.transfer.open(&link, &listening).await?;
    let Listening { port, advertised, status, mut description } = listening;
    let storage = args.pool.reserve(&args.data, true)?;

    let (pool, engine, served) = if role == Role::Store {
        (storage.open(None)?, None, None)
    } else {
        let (pool, engine, served) = args.start_engine(&storage).await?;
        (pool, Some(engine), Some(served))
    };
    let transfer = transfer_port.transfer(&pool, &link);
    let member = Member {
        address: advertised.to_string(),
        role,
        transfer_address: Some(transfer.address.clone()),
        model: served,
        draining: false,
    };

    link.members_known().await?;
    let purges = link.etcd.follow_purges(false);
    purges.known().await;
    let worker = Worker::start(hearth_worker::Config {
        engine: engine.clone(),
        pool: pool.clone(),
        role,
        peers: link.peers.clone(),
        transfer: Some(transfer),
        purges,
        shutdown: servers.shutdown(),
    });
    // Before any port is served, so that no purged block can be read from the drives.
    worker.sweep().await;
    let transfer_server = transfer_port.serve(&pool, &link)?;
    description += &format!(" transfer={} role={}", transfer_server.address(), role.name());
    description.extend(member.model.as_ref().map(|served| format!(" model={}", served.name)));
    servers.serve_grpc(port.listener, worker.routes(), Some(link.secret));
    let mut registration = link.etcd.register_worker(member);
    registration.confirmed().await;
    let reporting = worker.clone();
    status.set_metrics(Box::new(move || reporting.metrics()));
    status.set_ready(true);
    Ok(Node {
        description,
        registration,
        status,
        servers,
        transfer_server,
        worker,
        has_drained: false,
        engine,
        stall_timeout: args.engine.stall_timeout,
        pool,
        _storage: storage,
    })
}

impl Args {
    /// Starts the engine, and opens the pool for the size of the engine's blocks.
    async fn start_engine(
        &self,
        storage: &Storage,
    ) -> anyhow::Result<(Pool, Compute, ServedModel)> {
        let model = &self.model;
        if self.engine.is_vllm()? {
            let folder = model::locate_without_weights(model.source()).await?;
            let renderer = gateway::load_renderer(model, &folder).await?;
            let vllm = Vllm::attach(&self.vllm, &renderer, self.engine.stall_timeout).await?;
            let Description { key_root, window_tokens, shard_bytes, .. } = *vllm.description();
            // Its window is no larger than its room.
            let (name, room_tokens) = (model.name().to_owned(), None);
            let served = ServedModel { name, key_root, window_tokens, room_tokens };
            return Ok((storage.open(Some(shard_bytes))?, Compute::Vllm(vllm, renderer), served));
        }
        let folder = self.engine.locate(model).await?;
        let (started, renderer) = tokio::join!(
            self.engine.start(model, &folder, storage),
            gateway::load_renderer(model, &folder),
        );
        let (engine, served) = started?;
        Ok((engine.pool().clone(), Compute::BuiltIn(engine, renderer?), served))
    }
}

impl Node {
    async fn drain(&mut self) {
        self.status.set_ready(false);
        self.registration.mark_draining().await;
        self.worker.drain().await;
        self.has_drained = true;
    }
}

impl Running for Node {
    fn describe(&self) -> String {
        self.description.clone()
    }

    /// An operator's drain ends nothing: the worker stays, out of service, until it is stopped.
    async fn failure(&mut self) -> anyhow::Error {
        loop {
            let engine_failed = self.engine.as_ref().map(|it| it.failed(self.stall_timeout));
            tokio::select! {
                failure = self.servers.failure() => return failure,
                Some(cause) = OptionFuture::from(engine_failed) => {
                    self.worker.abandon_jobs();
                    return anyhow::anyhow!(cause);
                }
                () = self.worker.drain_asked(), if !self.has_drained => {}
            }
            tracing::info!("draining, as an operator asked");
            self.drain().await;
        }
    }

    async fn stop(mut self) -> anyhow::Result<()> {
        if !self.has_drained {
            self.drain().await;
        }
        self.registration.leave().await;
        let stopped = self.servers.stop().await;
        let (transfer_server, pool) = (self.transfer_server, self.pool);
        spawn_blocking(move || {
            drop(transfer_server);
            storage::save(&pool);
        })
        .await?;
        stopped
    }
}
