//! The HTTP port. Everything under `/v1` needs a key where tenants are configured, and counts
//! against that tenant's rate.

mod body;
mod chat;
mod context;
mod error;
mod hints;
mod messages;
mod models;
mod one_or_many;
mod openai;
mod responses;
mod sse;
mod status;

use axum::{
    Router,
    extract::{DefaultBodyLimit, FromRequestParts, Request, State},
    http::{StatusCode, request::Parts},
    middleware::{self, Next},
    response::Response,
    routing::{get, post},
};

use self::{body::MAX_BODY_BYTES, error::ApiError};
pub use self::{context::Courses, responses::Store as ResponseStore};
use crate::{Gateway, auth::TenantName, intake};

pub fn router(gateway: Gateway, has_metrics: bool) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(chat::complete))
        .merge(responses::routes())
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::get))
        .merge(status::probes())
        .merge(if has_metrics { status::public_metrics() } else { Router::new() })
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "unknown_url", "no such endpoint"))
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "wrong_method",
                "this endpoint takes another method",
            )
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(gateway.clone(), take_in))
        .layer(middleware::from_fn(error::finish))
        .with_state(gateway)
}

pub fn status_router(gateway: Gateway) -> Router {
    status::probes().merge(status::private_metrics()).with_state(gateway)
}

async fn take_in(
    State(gateway): State<Gateway>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    Ok(intake::serve(gateway, request, next).await?)
}

impl FromRequestParts<Gateway> for TenantName {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, ApiError> {
        let tenant = TenantName::authenticate(&gateway.tenants, &parts.headers)?;
        gateway.admit(&tenant)?;
        Ok(tenant)
    }
}
