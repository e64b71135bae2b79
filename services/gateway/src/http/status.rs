//! The gateway's probes and metrics. Series that name tenants are served only on the `--metrics`
//! port, or to an operator.

use std::time::Duration;

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use prometheus_client::encoding::prometheus_text;

use super::error::ApiError;
use crate::{Gateway, auth::Identity, error::Error};

/// For each worker. A scrape has ten seconds, and a worker that is left out makes the gauges dip.
const SCRAPE_WAIT: Duration = Duration::from_secs(1);

pub fn probes() -> Router<Gateway> {
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready))
}

/// `/metrics` on the clients' port.
pub fn public_metrics() -> Router<Gateway> {
    let page = async |State(gateway): State<Gateway>, headers: HeaderMap| {
        let identity = Identity::authenticate(&gateway.tenants, &headers);
        metrics(gateway, matches!(identity, Ok(Identity::Operator))).await
    };
    Router::new().route("/metrics", get(page))
}

/// `/metrics` on a port that clients cannot reach.
pub fn private_metrics() -> Router<Gateway> {
    Router::new().route("/metrics", get(|State(gateway)| metrics(gateway, true)))
}

/// Ready means that a turn would find a worker.
async fn ready(State(gateway): State<Gateway>) -> (StatusCode, String) {
    match gateway.pipeline.check_open().and(gateway.router.check_ready().await) {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    }
}

async fn metrics(gateway: Gateway, names_tenants: bool) -> Result<impl IntoResponse, ApiError> {
    let pool = gateway.nodes.pool(Some(SCRAPE_WAIT)).await;
    let text = gateway.metrics.encode(pool, gateway.pipeline.running_turns(), names_tenants);
    let mut text = text.map_err(|error| Error::Internal(error.to_string()))?;
    text += &gateway.router.view().metrics();
    text.extend(gateway.more_metrics.get().map(|encode| encode()));
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}
