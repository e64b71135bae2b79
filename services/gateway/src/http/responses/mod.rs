//! `POST /v1/responses`, `/v1/responses/compact` and `/v1/responses/input_tokens`.
//!
//! `request` reads the settings and `input` the items. `writer` makes a response and its events of
//! the steps, one `item` after another. `store` serves `previous_response_id`.

mod compaction;
mod events;
mod input;
mod item;
mod request;
mod store;
#[cfg(test)]
mod tests;
mod writer;

use std::{mem, sync::Arc};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use futures::StreamExt;
use hearth_context::Message;
use hearth_kvstore::Owner;
use serde_json::{Value, json};

pub use self::store::Store;
use self::{request::ResponsesRequest, store::Stored, writer::Writer};
use super::{
    body::Call,
    context::{self, Asked, Event, Managed, Report, Summary},
    error::ApiError,
    hints, openai,
    sse::{self, Frames},
};
use crate::{
    Gateway, blocking,
    error::Error,
    turn::{Step, TurnRequest},
};

pub fn routes() -> Router<Gateway> {
    Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/compact", post(compact))
        .route("/v1/responses/input_tokens", post(count_tokens))
}

async fn create(State(gateway): State<Gateway>, mut call: Call) -> Result<Response, ApiError> {
    let mut request = read(&gateway, &mut call).await?;
    let tenant = call.tenant.clone();
    let (turn, opening) = manage(&gateway, call, &mut request)?;
    let ResponsesRequest { stream, origins, skipped, echo, mut to_store, .. } = request;
    let (id, store, mut owner) = (turn.id, gateway.responses, Owner::default());
    let mut writer = Writer::new(id, gateway.model, origins, echo);
    // A response is stored before its client can hear that it has ended.
    let mut pass = move |event, writer: &mut Writer, frames: Option<&mut Frames>| match event {
        Event::Report(mut report) => {
            owner = report.owner;
            reopen(&mut report, &opening);
            if let (Some(handover), Some(exchange)) = (&report.handover, &mut to_store) {
                (exchange.previous, exchange.messages) = (None, handover.messages.clone());
            }
            writer.report = report;
        }
        Event::Step(step) => {
            let ended = match &step {
                Ok(Step::Ended(outcome)) => to_store.take().map(|it| it.with_reply(outcome)),
                _ => None,
            };
            writer.write(step, frames);
            if let Some(exchange) = ended {
                store.keep(&tenant, owner, id, exchange, writer.items());
            }
        }
    };

    let mut events = turn.stream().await.map_err(openai::refusal)?;
    let mut response = if stream {
        sse::respond(events, move |event, frames| pass(event, &mut writer, Some(frames)))
    } else {
        while !writer.has_ended()
            && let Some(event) = events.next().await
        {
            match event {
                Event::Step(Err(error)) => return Err(openai::refusal(error)),
                event => pass(event, &mut writer, None),
            }
        }
        Json(writer.response()).into_response()
    };
    hints::name_skipped(&mut response, &skipped);
    Ok(response)
}

async fn compact(State(gateway): State<Gateway>, mut call: Call) -> Result<Json<Value>, ApiError> {
    let mut request = read(&gateway, &mut call).await?;
    request.asked = Asked { summary: Some(Summary::now(None)), ..Asked::default() };
    let (turn, opening) = manage(&gateway, call, &mut request)?;
    let (mut report, outcome) = turn.finish().await.map_err(openai::refusal)?;
    reopen(&mut report, &opening);
    Ok(compaction::compacted(outcome.id, &report))
}

async fn count_tokens(
    State(gateway): State<Gateway>,
    mut call: Call,
) -> Result<Json<Value>, ApiError> {
    let mut request = read(&gateway, &mut call).await?;
    let (conversation, _) = request.take_conversation()?;
    let edited = context::edited(&gateway, &call.tenant, &conversation, &request.asked).await?;
    let shown = edited.unwrap_or(conversation);
    let tokens = gateway.pipeline.count_tokens(&call.tenant, shown, None).await?;
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": tokens })))
}

/// Takes the request's turn. Also returns the system messages that a compaction item must hold.
fn manage(
    gateway: &Gateway,
    Call { tenant, received, headers, .. }: Call,
    request: &mut ResponsesRequest,
) -> Result<(Managed, Vec<Message>), Error> {
    let asked = mem::take(&mut request.asked);
    let opening = asked.summary.as_ref().map(|_| compaction::opening(&request.history.messages));
    let opening = opening.unwrap_or_default().to_vec();
    let (conversation, marked) = request.take_conversation()?;
    let cache = mem::take(&mut request.cache).resolve(&marked, &headers);
    let options = mem::take(&mut request.options);
    let turn = TurnRequest { tenant, input: conversation.into(), options, cache, received };
    Ok((Managed::new(gateway, turn, asked), opening))
}

fn reopen(report: &mut Report, opening: &[Message]) {
    if let Some(handover) = &mut report.handover {
        handover.messages.splice(..0, opening.iter().cloned());
    }
}

/// The request, with the history of the response that it continues.
async fn read(gateway: &Gateway, call: &mut Call) -> Result<ResponsesRequest, ApiError> {
    let stored = Stored { store: Arc::clone(&gateway.responses), tenant: call.tenant.clone() };
    let for_parsing = stored.clone();
    let mut request = call.parse(move |json| ResponsesRequest::parse(json, &for_parsing)).await?;
    openai::check_model(gateway, request.model.as_deref())?;
    if let Some(previous) = request.previous {
        let earlier = blocking::run(move || Ok(stored.history(previous))).await?;
        request.history.prepend(earlier.ok_or_else(|| {
            let message = "this gateway does not hold the response that `previous_response_id` \
                           names: send the whole conversation as `input`";
            ApiError::new(StatusCode::BAD_REQUEST, "previous_response_not_found", message)
        })?);
    }
    Ok(request)
}
