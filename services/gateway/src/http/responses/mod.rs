//! `POST /v1/responses` and `/v1/responses/input_tokens`.
//!
//! `request` reads the settings and `input` the items. `writer` makes a response and its events of
//! the steps, one `item` after another. `store` serves `previous_response_id`.

mod events;
mod input;
mod item;
mod request;
mod store;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::{Value, json};

pub use self::store::Store;
use self::{request::ResponsesRequest, writer::Writer};
use super::{body::Call, error::ApiError, hints, openai, sse};
use crate::{
    Gateway, blocking,
    turn::{Step, TurnRequest},
};

pub fn routes() -> Router<Gateway> {
    Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/input_tokens", post(count_tokens))
}

async fn create(State(gateway): State<Gateway>, mut call: Call) -> Result<Response, ApiError> {
    let mut request = read(&gateway, &mut call).await?;
    let (conversation, marked) = request.take_conversation()?;
    let ResponsesRequest { options, cache, stream, origins, skipped, echo, mut to_store, .. } =
        request;

    let (tenant, cache) = (call.tenant, cache.resolve(&marked, &call.headers));
    let (input, received) = (conversation.into(), call.received);
    let turn = TurnRequest { tenant: tenant.clone(), input, options, cache, received };
    let mut generation = openai::start(&gateway, turn).await?;
    let mut writer = Writer::new(generation.id(), gateway.model, origins, echo);
    // A response is stored before its client can hear that it has ended.
    let (store, owner) = (gateway.responses, generation.owner());
    let mut keep = move |step: &Step| {
        if let Step::Ended(outcome) = step
            && let Some(exchange) = to_store.take()
        {
            store.keep(&tenant, owner, exchange, outcome);
        }
    };

    let mut response = if stream {
        sse::respond(generation.stream().await?, move |step, frames| {
            writer.write(step.inspect(&mut keep), Some(frames));
        })
    } else {
        while !writer.has_ended() {
            let step = generation.next().await.inspect(&mut keep)?;
            writer.write(Ok(step), None);
        }
        Json(writer.response()).into_response()
    };
    hints::name_skipped(&mut response, &skipped);
    Ok(response)
}

async fn count_tokens(
    State(gateway): State<Gateway>,
    mut call: Call,
) -> Result<Json<Value>, ApiError> {
    let (conversation, _) = read(&gateway, &mut call).await?.take_conversation()?;
    let tokens = gateway.pipeline.count_tokens(&call.tenant, conversation, None).await?;
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": tokens })))
}

/// The request, with the history of the response that it continues.
async fn read(gateway: &Gateway, call: &mut Call) -> Result<ResponsesRequest, ApiError> {
    let mut request = call.parse(ResponsesRequest::parse).await?;
    openai::check_model(gateway, request.model.as_deref())?;
    if let Some(previous) = request.previous {
        let (store, tenant) = (Arc::clone(&gateway.responses), call.tenant.clone());
        let earlier = blocking::run(move || Ok(store.history(&tenant, previous))).await?;
        request.history.prepend(earlier.ok_or_else(|| {
            let message = "this gateway does not hold the response that `previous_response_id` \
                           names: send the whole conversation as `input`";
            ApiError::new(StatusCode::BAD_REQUEST, "previous_response_not_found", message)
        })?);
    }
    Ok(request)
}
