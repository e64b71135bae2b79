//! `hearth gateway`, and the gateway of `hearth up`. It reads a model's tokenizer and template, and
//! never its weights.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use hearth_cluster::{ClusterView, Enrolment, Peers, Purges, Reloader, Replica, Tenants};
use hearth_context::Renderer;
use hearth_gateway::{CacheConfig, Gateway};
use tokio::task::spawn_blocking;
use tonic::service::Routes;

use super::access::AccessOptions;
use super::address::{Guard, Port};
use super::certificates::PublicTlsOptions;
use super::data_dir::{DataDir, DataOptions};
use super::joining::{ClusterOptions, MetricsOptions, PeerOptions};
use super::servers::Servers;
use super::{Running, status};
use crate::config_file::Credentials;
use crate::model::{self, ModelOptions};

pub const DEFAULT_HTTP: &str = "127.0.0.1:8080";
pub const DEFAULT_GRPC: &str = "127.0.0.1:50051";

/// How long a stopping gateway waits for its running turns, which no other can take over.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    ports: PortOptions,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    peers: PeerOptions,
}

#[derive(clap::Args)]
pub struct PortOptions {
    /// Where to serve HTTP; port 0 picks a free one
    #[arg(long, env = "HEARTH_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP)]
    http: String,
    /// Where to serve gRPC; port 0 picks a free one
    #[arg(long, env = "HEARTH_GRPC", value_name = "ADDR", default_value = DEFAULT_GRPC)]
    grpc: String,
    #[command(flatten)]
    metrics: MetricsOptions,
    #[command(flatten)]
    tls: PublicTlsOptions,
    #[command(flatten)]
    access: AccessOptions,
}

/// A gateway that holds its ports and its folder, and serves only its probes yet.
pub struct Reserved {
    http: Port,
    grpc: Port,
    servers: Servers,
    status: Option<StatusPort>,
    tenants: Tenants,
    reloader: Option<Reloader>,
    cache: CacheConfig,
    sessions: DataDir,
}

/// The port of `--metrics`.
struct StatusPort {
    router: Arc<OnceLock<axum::Router>>,
    description: String,
}

/// The ports of an open gateway, which let no client in and say that it is not ready.
struct Doors {
    http: Port,
    grpc: Port,
    status: Option<StatusPort>,
}

/// A gateway that serves.
pub struct Node {
    pub grpc_address: SocketAddr,
    pub servers: Servers,
    description: String,
    pub gateway: Gateway,
    /// `None` under `hearth up`.
    enrolment: Option<Enrolment>,
    _reloader: Option<Reloader>,
    _sessions: DataDir,
}

pub async fn start(args: Args, credentials: Credentials) -> anyhow::Result<Node> {
    let link = args.cluster.link(credentials.cluster_secret.clone())?;
    let reserved = Reserved::new(&args.ports, &args.data, credentials).await?;
    let (internal, advertised, description) = args.peers.open(&link).await?;
    let folder = model::locate_without_weights(args.model.source()).await?;
    let renderer = load_renderer(&args.model, &folder).await?;
    let (view, purges) = (link.view.clone(), link.etcd.follow_purges(true));
    let (mut node, doors) =
        reserved.open(&args.model, renderer, view, link.peers.clone(), purges)?;

    let enrolment = link.etcd.enrol_gateway(Replica {
        id: node.gateway.store_id()?,
        model: args.model.name().to_owned(),
        address: advertised.to_string(),
    });
    let [for_clients, for_gateways] =
        node.gateway.replica_routes(enrolment.replicas().clone(), link.peers.clone())?;
    node.gateway.catch_up().await;
    node.servers.serve_grpc(internal.listener, for_gateways, Some(link.secret.clone()));
    enrolment.replicas().joined().await;
    doors.serve(&mut node, for_clients);
    link.members_known().await?;
    node.description = format!("{} {description}", node.description);
    node.enrolment = Some(enrolment);
    Ok(node)
}

pub async fn load_renderer(model: &ModelOptions, folder: &Path) -> anyhow::Result<Arc<Renderer>> {
    let folder = folder.to_owned();
    let renderer = spawn_blocking(move || model::load_renderer(&folder)).await?;
    renderer.map(Arc::new).with_context(|| format!("cannot load {}", model.source()))
}

impl Reserved {
    pub async fn new(
        ports: &PortOptions,
        data: &DataOptions,
        credentials: Credentials,
    ) -> anyhow::Result<Self> {
        let (tenants, reloader) = ports.access.watch(&credentials)?;
        let guard = if tenants.is_empty() {
            Guard::Missing("add a [[tenant]] table with name and api_keys to a --config file")
        } else {
            Guard::Present
        };
        let (tls, mut servers, router) = (ports.tls.watch()?, Servers::default(), Arc::default());
        let status =
            ports.metrics.serve(status::awaiting(Arc::clone(&router)), guard, &mut servers);
        Ok(Self {
            http: Port::open("--http", &ports.http, guard).await?.with_tls(tls.clone()),
            grpc: Port::open("--grpc", &ports.grpc, guard).await?.with_tls(tls),
            status: status.await?.map(|description| StatusPort { router, description }),
            servers,
            tenants,
            reloader,
            cache: credentials.cache,
            sessions: data.open("sessions")?,
        })
    }

    /// Serves as the only gateway.
    pub fn serve(
        self,
        model: &ModelOptions,
        renderer: Arc<Renderer>,
        view: ClusterView,
        peers: Peers,
        purges: Purges,
    ) -> anyhow::Result<Node> {
        let (mut node, doors) = self.open(model, renderer, view, peers, purges)?;
        let routes = node.gateway.grpc_routes();
        doors.serve(&mut node, routes);
        Ok(node)
    }

    fn open(
        self,
        model: &ModelOptions,
        renderer: Arc<Renderer>,
        view: ClusterView,
        peers: Peers,
        purges: Purges,
    ) -> anyhow::Result<(Node, Doors)> {
        let Self { http, grpc, servers, status, tenants, reloader, cache, sessions } = self;
        let gateway = Gateway::open(hearth_gateway::Config {
            model: model.name().to_owned(),
            renderer,
            sessions_dir: sessions.path.clone(),
            tenants,
            view,
            peers,
            purges,
            cache,
        })?;
        let mut description =
            format!("http={} grpc={} model={}", http.address, grpc.address, model.name());
        if let Some(status) = &status {
            description += &status.description;
        }
        let node = Node {
            grpc_address: grpc.address,
            servers,
            description,
            gateway,
            enrolment: None,
            _reloader: reloader,
            _sessions: sessions,
        };
        Ok((node, Doors { http, grpc, status }))
    }
}

impl Doors {
    fn serve(self, node: &mut Node, routes: Routes) {
        let for_clients = match self.status {
            None => node.gateway.http_router(),
            Some(status) => {
                let [for_clients, for_monitoring] = node.gateway.split_http_routers();
                status.router.get_or_init(|| for_monitoring);
                for_clients
            }
        };
        node.servers.serve_http(self.http.listener, for_clients);
        node.servers.serve_grpc(self.grpc.listener, routes, None);
    }
}

impl Running for Node {
    fn describe(&self) -> String {
        self.description.clone()
    }

    async fn failure(&mut self) -> anyhow::Error {
        self.servers.failure().await
    }

    async fn stop(mut self) -> anyhow::Result<()> {
        if tokio::time::timeout(DRAIN_LIMIT, self.gateway.drain()).await.is_err() {
            tracing::warn!("turns were still running after {DRAIN_LIMIT:?}");
        }
        let stopped = self.servers.stop().await;
        // One that has sessions stays on record, so that their ids stay taken.
        if let Some(enrolment) = self.enrolment.filter(|_| self.gateway.has_no_sessions()) {
            enrolment.leave().await;
        }
        stopped
    }
}
