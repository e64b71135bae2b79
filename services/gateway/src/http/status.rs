//! Probes and metrics. Series that name tenants are only for the port of their own, or an operator.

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

pub fn probes() -> Router<Gateway> {
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready))
}

/// For the clients' port.
pub fn public_metrics() -> Router<Gateway> {
    let page = async |State(gateway): State<Gateway>, headers: HeaderMap| {
        let identity = Identity::authenticate(&gateway.tenants, &headers);
        metrics(gateway, matches!(identity, Ok(Identity::Operator))).await
    };
    Router::new().route("/metrics", get(page))
}

/// For a port that clients cannot reach.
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
    // The gateway's own counts matter most when the scheduler is down.
    let pool = gateway.router.pool_usage().await.unwrap_or_default();
    let text = gateway.metrics.encode(&pool).map_err(|error| Error::Internal(error.to_string()))?;
    let mut text = text + &gateway.router.view().metrics();
    if names_tenants {
        text += &gateway.refusals.metrics();
    }
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}
