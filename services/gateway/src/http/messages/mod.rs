//! Anthropic's Messages API: `POST /v1/messages` and its `count_tokens`.
//!
//! `wire` is the body as clients write it, which `request`, `history` and `tools` translate into a
//! turn. `response` and `events` translate back. The response owns its generation, so hanging up
//! cancels it.

mod edits;
mod events;
mod history;
mod marks;
mod request;
mod response;
mod signature;
#[cfg(test)]
mod tests;
mod tools;
mod wire;

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

use self::{events::Events, request::MessagesRequest, response::Envelope};
use super::{
    body::Call,
    context::{self, Event, Managed, Report},
    error::{ApiError, THREAD_NOT_FOUND},
    hints, models, sse,
};
use crate::{Gateway, turn::TurnRequest};

pub async fn create(State(gateway): State<Gateway>, mut call: Call) -> Result<Response, ApiError> {
    let request = read(&gateway, &mut call).await?;
    request.check_limit()?;
    let MessagesRequest { conversation, options, cache, asked, skipped_tools, shape, .. } = request;
    let Call { tenant, received, .. } = call;
    let turn = TurnRequest { tenant, input: conversation.into(), options, cache, received };
    let turn = Managed::new(&gateway, turn, asked);

    let mut envelope =
        Envelope { id: turn.id, model: gateway.model, shape, report: Report::default() };
    let mut response = if shape.stream {
        let mut events = Events::new(envelope);
        sse::respond(turn.stream().await?, move |event, frames| match event {
            Event::Report(report) => events.envelope.report = report,
            Event::Step(step) => events.write(step, frames),
        })
    } else {
        let outcome;
        (envelope.report, outcome) = turn.finish().await?;
        Json(envelope.whole(outcome)).into_response()
    };
    hints::name_skipped(&mut response, &skipped_tools);
    Ok(response)
}

pub async fn count_tokens(
    State(gateway): State<Gateway>,
    mut call: Call,
) -> Result<Response, ApiError> {
    let MessagesRequest { conversation, options, asked, skipped_tools, shape, .. } =
        read(&gateway, &mut call).await?;
    let edited = context::edited(&gateway, &call.tenant, &conversation, &asked).await?;
    let count = |conversation| {
        gateway.pipeline.count_tokens(&call.tenant, conversation, options.prefill.clone())
    };
    let original_tokens = count(conversation).await?;
    let tokens = match edited {
        Some(edited) => count(edited).await?,
        None => original_tokens,
    };
    let mut count = json!({ "input_tokens": tokens });
    if shape.reports_edits {
        count["context_management"] = json!({ "original_input_tokens": original_tokens });
    }
    let mut response = Json(count).into_response();
    hints::name_skipped(&mut response, &skipped_tools);
    Ok(response)
}

async fn read(gateway: &Gateway, call: &mut Call) -> Result<MessagesRequest, ApiError> {
    let cache = hints::caching(&call.headers);
    let request = call.parse(move |json| MessagesRequest::parse(json, cache)).await?;
    if request.continues_thread {
        let message = "this server keeps no `thread`: send the whole history";
        return Err(ApiError::new(StatusCode::NOT_FOUND, THREAD_NOT_FOUND, message));
    }
    match &request.model {
        Some(model) if *model != *gateway.model && !is_vendor_name(model) => {
            Err(models::not_found(gateway))
        }
        _ => Ok(request),
    }
}

/// Agents send titles, summaries and subagents to Anthropic's other models, whichever they were told
/// to use. The served model answers those too.
fn is_vendor_name(model: &str) -> bool {
    let model = model.to_ascii_lowercase();
    ["claude", "anthropic", "haiku", "sonnet", "opus"].iter().any(|word| model.contains(word))
}
