//! The port for probes and metrics. It is served from launch, so that a process looks alive during
//! a long start.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use hearth_cluster::ClusterView;
use tonic::codegen::Service;

type Encode = Box<dyn Fn() -> Result<String, std::fmt::Error> + Send + Sync>;

/// The probes and metrics of a worker or a scheduler.
#[derive(Clone)]
pub struct Status {
    view: ClusterView,
    ready: Arc<AtomicBool>,
    own_metrics: Arc<OnceLock<Encode>>,
}

impl Status {
    pub fn new(view: ClusterView) -> Self {
        Self { view, ready: Arc::default(), own_metrics: Arc::default() }
    }

    /// Ready means that it has registered and is not draining. An etcd that fails later changes
    /// nothing, or its outage would take every member out of service.
    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    /// Adds the role's own metrics.
    pub fn set_metrics(&self, encode: Encode) {
        self.own_metrics.get_or_init(|| encode);
    }

    pub fn router(&self) -> Router {
        Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .with_state(self.clone())
    }
}

/// A router that is alive and not ready, until a gateway's own is put in the cell.
pub fn awaiting(own: Arc<OnceLock<Router>>) -> Router {
    let answer = async move |request: Request| match own.get() {
        Some(router) => router.clone().call(request).await.into_response(),
        None => (StatusCode::SERVICE_UNAVAILABLE, "starting\n").into_response(),
    };
    Router::new().route("/healthz", get(async || "ok\n")).fallback(answer)
}

async fn ready(State(status): State<Status>) -> (StatusCode, &'static str) {
    if status.ready.load(Ordering::Relaxed) {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "starting or draining\n")
    }
}

async fn metrics(State(status): State<Status>) -> String {
    let own = status.own_metrics.get().and_then(|encode| encode().ok());
    status.view.metrics() + &own.unwrap_or_default()
}
