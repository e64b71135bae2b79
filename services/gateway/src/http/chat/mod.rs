//! `POST /v1/chat/completions`. The response owns its generation, so hanging up cancels it.

mod request;
mod response;
#[cfg(test)]
mod tests;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};

use self::{request::ChatRequest, response::Completion};
use super::{
    body::Call,
    context::{Asked, Event, Managed},
    error::ApiError,
    openai, sse,
};
use crate::{Gateway, turn::TurnRequest};

pub async fn complete(
    State(gateway): State<Gateway>,
    mut call: Call,
) -> Result<Response, ApiError> {
    let ChatRequest { model, conversation, marked, options, cache, shape } =
        call.parse(ChatRequest::parse).await?;
    openai::check_model(&gateway, model.as_deref())?;

    let (input, cache) = (conversation.into(), cache.resolve(&marked, &call.headers));
    let turn = TurnRequest { tenant: call.tenant, input, options, cache, received: call.received };
    let turn = Managed::new(&gateway, turn, Asked::default());
    let mut completion = Completion::new(turn.id, gateway.model, shape);
    if !shape.stream {
        let outcome;
        (completion.report, outcome) = turn.finish().await.map_err(openai::refusal)?;
        return Ok(Json(completion.whole(&outcome)).into_response());
    }
    let events = turn.stream().await.map_err(openai::refusal)?;
    Ok(sse::respond(events, move |event, frames| match event {
        Event::Report(report) => completion.report = report,
        Event::Step(step) => completion.write(step, frames),
    }))
}
