//! The gateway: where clients meet the cluster.
//!
//! `grpc` and `http` translate their protocols and nothing more. Both run the one pipeline in
//! `turn`; gRPC turns reach it through `session`, which keeps each conversation in `store`.

mod auth;
mod blocking;
mod error;
mod grpc;
mod http;
mod metrics;
mod scheduler;
mod session;
mod store;
mod turn;

use std::{path::PathBuf, sync::Arc};

use hearth_cluster::{Peers, Tenants};
use hearth_context::Renderer;
use hearth_kvstore::KeyRoot;
use tonic::service::Routes;

use crate::{
    metrics::Metrics, scheduler::Scheduler, session::Sessions, store::Store, turn::Pipeline,
};

/// What a gateway serves, and where it finds the rest of the cluster.
pub struct Config {
    /// The model's name, as HTTP clients give it.
    pub model: String,
    /// The model's chat template and tokenizer.
    pub renderer: Arc<Renderer>,
    /// The root of the workers' block ids.
    pub key_root: KeyRoot,
    /// The most tokens that a prompt and its reply may have together.
    pub window_tokens: usize,
    /// The folder of the session store. It is created if it is missing.
    pub sessions_dir: PathBuf,
    /// Who may call.
    pub tenants: Tenants,
    /// The `host:port` of the scheduler.
    pub scheduler_address: String,
    /// Connections to the scheduler and the workers.
    pub peers: Peers,
}

/// Why a gateway did not start.
#[derive(Debug, thiserror::Error)]
#[error("cannot open the sessions in {}", dir.display())]
pub struct OpenError {
    dir: PathBuf,
    source: store::StoreError,
}

/// One gateway. Its gRPC routes and its HTTP router share all state.
#[derive(Clone)]
pub struct Gateway {
    model: Arc<str>,
    tenants: Tenants,
    scheduler: Scheduler,
    metrics: Arc<Metrics>,
    pipeline: Arc<Pipeline>,
    sessions: Sessions,
}

impl Gateway {
    /// Opens the session store, which blocks. The cluster need not be up yet.
    pub fn open(config: Config) -> Result<Self, OpenError> {
        let store = Store::open(&config.sessions_dir)
            .map_err(|source| OpenError { dir: config.sessions_dir.clone(), source })?;
        let scheduler = Scheduler::new(config.peers.clone(), &config.scheduler_address);
        let metrics = Arc::new(Metrics::new());
        let pipeline = Arc::new(Pipeline::new(&config, scheduler.clone(), Arc::clone(&metrics)));
        Ok(Self {
            model: config.model.into(),
            tenants: config.tenants,
            sessions: Sessions::new(store, Arc::clone(&pipeline), config.key_root),
            scheduler,
            metrics,
            pipeline,
        })
    }

    /// `SessionService` and `AdminService`.
    pub fn grpc_routes(&self) -> Routes {
        grpc::routes(self.clone())
    }

    /// Chat Completions, the model list, health checks and metrics.
    pub fn http_router(&self) -> axum::Router {
        http::router(self.clone())
    }
}
