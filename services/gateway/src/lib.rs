//! The gateway: where clients meet the cluster.
//!
//! `grpc` and `http` translate their protocols and nothing more. Both run the one pipeline in
//! `turn`; gRPC turns reach it through `session`, which keeps each conversation in `store`.
//! `compaction` keeps a conversation inside the window.
//! `homes` finds the gateway that has a session, and `retirement` moves it to another.
//! `cache` remembers recent turns and explains their misses, and `routing` finds each a worker.
//! `operator` watches and steers the workers.

mod auth;
mod blocking;
mod cache;
mod compaction;
mod error;
mod grpc;
mod homes;
mod http;
mod intake;
mod lifecycle;
mod metrics;
mod operator;
mod retirement;
mod routing;
mod session;
mod store;
mod turn;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use hearth_cluster::{ClusterView, Peers, Purges, Replicas, Tenants};
use hearth_context::{
    RenderError, Renderer,
    topology::{GlobalPrefix, GlobalPrefixes},
};
use serde::Deserialize;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

pub use crate::{cache::Prices, compaction::Policies};
use crate::{
    grpc::Port,
    homes::Homes,
    http::ResponseStore,
    intake::Intake,
    metrics::Metrics,
    operator::{Nodes, Purger},
    retirement::Retirement,
    routing::Router,
    session::Sessions,
    store::Store,
    turn::Pipeline,
};

/// What a gateway serves, and where it finds the rest of the cluster.
pub struct Config {
    /// The model's name, as HTTP clients give it and as its workers register it.
    pub model: String,
    /// The model's chat template and tokenizer.
    pub renderer: Arc<Renderer>,
    /// The folder of the session store. It is created if it is missing.
    pub sessions_dir: PathBuf,
    /// Who may call.
    pub tenants: Tenants,
    /// The workers and the schedulers.
    pub view: ClusterView,
    /// Connections to them.
    pub peers: Peers,
    /// The cluster's purges. The gateway adds those that it has on disk.
    pub purges: Purges,
    /// The operator's part of the cache contract.
    pub cache: CacheConfig,
}

/// The `[prices]`, `[compaction]` and `[[global_prefix]]` tables of a config file.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CacheConfig {
    /// What reports charge for each kind of prompt token.
    pub prices: Prices,
    /// The prompts whose start all tenants share.
    #[serde(rename = "global_prefix", alias = "global-prefix")]
    pub global_prefixes: Vec<GlobalPrefix>,
    /// Which stages of compaction run, for each tenant.
    pub compaction: Policies,
}

/// Why a gateway did not start.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The session store in this folder.
    #[error("cannot open the sessions in {}", .0.display())]
    Sessions(PathBuf, #[source] store::StoreError),
    /// The list of purges in this folder.
    #[error("cannot read purges.json in {}", .0.display())]
    Purges(PathBuf, #[source] std::io::Error),
    /// The model's template refused a registered prefix.
    #[error("cannot render a [[global_prefix]]")]
    GlobalPrefix(#[source] RenderError),
}

/// One gateway. Its gRPC routes and its HTTP router share all state.
#[derive(Clone)]
pub struct Gateway {
    model: Arc<str>,
    tenants: Tenants,
    intake: Intake,
    router: Arc<Router>,
    metrics: Arc<Metrics>,
    pipeline: Arc<Pipeline>,
    sessions: Arc<Sessions>,
    responses: Arc<ResponseStore>,
    nodes: Nodes,
    purger: Arc<Purger>,
    more_metrics: Arc<OnceLock<Box<dyn Fn() -> String + Send + Sync>>>,
    _quotas: Arc<AbortOnDropHandle<()>>,
    courses: Arc<http::Courses>,
}

impl Gateway {
    /// Opens the session store, which blocks. The cluster need not be up yet.
    pub fn open(config: Config) -> Result<Self, OpenError> {
        let store = Store::open(&config.sessions_dir)
            .map_err(|source| OpenError::Sessions(config.sessions_dir.clone(), source))?;
        let prefixes = config.cache.global_prefixes.clone();
        let prefixes = GlobalPrefixes::new(Arc::clone(&config.renderer), prefixes)
            .map_err(OpenError::GlobalPrefix)?;
        let metrics = Arc::new(Metrics::new());
        let (model, view) = (config.model.clone(), config.view.clone());
        let router = Arc::new(Router::new(model, view, config.peers.clone(), Arc::clone(&metrics)));
        let pipeline =
            Arc::new(Pipeline::new(&config, prefixes, Arc::clone(&router), Arc::clone(&metrics)));
        let sessions = Sessions::start(store, Arc::clone(&pipeline), config.renderer);
        let responses = Arc::new(ResponseStore::new(pipeline.purges.clone()));
        let (dir, courses) = (config.sessions_dir, Arc::default());
        let purger = Purger::start(&dir, config.purges, &sessions, &pipeline, &responses, &courses)
            .map_err(|source| OpenError::Purges(dir, source))?;
        let nodes =
            Nodes { view: config.view, peers: config.peers, tenants: config.tenants.clone() };
        Ok(Self {
            model: config.model.into(),
            tenants: config.tenants,
            intake: Intake::default(),
            more_metrics: Arc::default(),
            _quotas: Arc::new(AbortOnDropHandle::new(tokio::spawn(nodes.clone().keep_quotas()))),
            responses,
            nodes,
            purger,
            sessions,
            courses,
            router,
            metrics,
            pipeline,
        })
    }

    /// Waits until it has carried out the purges that came while it was down.
    pub async fn catch_up(&self) {
        self.purger.caught_up().await;
    }

    /// Adds to its metrics those of other roles in this process. Only the first call counts.
    pub fn add_metrics(&self, encode: impl Fn() -> String + Send + Sync + 'static) {
        self.more_metrics.get_or_init(|| Box::new(encode));
    }

    /// Refuses new turns, and waits until the running ones have ended and are stored.
    pub async fn drain(&self) {
        self.pipeline.running.close();
        self.pipeline.running.wait().await;
    }

    /// `SessionService` and `AdminService`, for a gateway that is the only one.
    pub fn grpc_routes(&self) -> Routes {
        Port { gateway: self.clone(), homes: None, retirement: None, is_internal: false }.routes()
    }

    /// The gRPC routes of one of several gateways: first those for clients, then those that only
    /// the other gateways may reach.
    pub fn replica_routes(
        &self,
        replicas: Replicas,
        peers: Peers,
    ) -> Result<[Routes; 2], store::StoreError> {
        let homes = Arc::new(Homes::new(replicas, peers));
        let retirement = Some(Retirement::start(Arc::clone(&homes), Arc::clone(&self.sessions))?);
        let port =
            Port { gateway: self.clone(), homes: Some(homes), retirement, is_internal: false };
        Ok([port.clone().routes(), Port { is_internal: true, ..port }.routes()])
    }

    /// Names the session store, wherever it is moved.
    pub fn store_id(&self) -> Result<String, store::StoreError> {
        self.sessions.store.id()
    }

    /// Whether the store is known to hold no session.
    pub fn has_no_sessions(&self) -> bool {
        self.sessions.store.is_empty().unwrap_or(false)
    }

    /// Anthropic's and OpenAI's APIs, the model list, health checks and metrics.
    pub fn http_router(&self) -> axum::Router {
        http::router(self.clone(), true)
    }

    /// Two routers: one for clients, which has no metrics, and one with only health checks and
    /// metrics.
    pub fn split_http_routers(&self) -> [axum::Router; 2] {
        [http::router(self.clone(), false), http::status_router(self.clone())]
    }
}
