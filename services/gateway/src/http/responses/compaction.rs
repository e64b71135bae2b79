//! Compaction over Responses: `context_management`, the `compaction` item and `/responses/compact`.
//!
//! A client may drop all that comes before a compaction item. So the item also holds the system
//! messages that opened its input, which count only where the new input has none.

use axum::Json;
use hearth_context::{Message, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    http::{
        context::{Asked, Handover, Report, Summary, When},
        openai::{self, caching, history::History},
    },
    turn::ResponseId,
};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Management {
    Compaction { compact_threshold: Option<usize> },
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Truncation {
    Auto,
    Disabled,
}

pub fn asked(management: Option<Vec<Management>>, truncation: Option<Truncation>) -> Asked {
    let threshold =
        |Management::Compaction { compact_threshold }| compact_threshold.unwrap_or(usize::MAX);
    let earliest = management.into_iter().flatten().map(threshold).min();
    let summary =
        earliest.map(|at| Summary { when: When::At(at), instructions: None, pauses: false });
    Asked { summary, truncates: truncation == Some(Truncation::Auto), ..Asked::default() }
}

/// The system messages that `messages` open with.
pub fn opening(messages: &[Message]) -> &[Message] {
    &messages[..messages.iter().take_while(|message| message.role == Role::System).count()]
}

/// Puts what an item holds in place of all that came before it.
pub fn resume(history: &mut History, packed: Option<&str>) -> Result<(), String> {
    let mut messages = Handover::unpack(None, packed)?;
    let kept = opening(&history.messages).len();
    if kept > 0 {
        messages.drain(..opening(&messages).len());
    }
    history.truncate(kept);
    history.messages.extend(messages);
    Ok(())
}

pub fn item(response: ResponseId, handover: &Handover) -> Value {
    json!({ "type": "compaction", "id": format!("cmp_{response}"), "encrypted_content": handover.pack() })
}

/// The answer to `/responses/compact`.
pub fn compacted(id: ResponseId, report: &Report) -> Json<Value> {
    let (usage, output_tokens) = report.spent.clone().unwrap_or_default();
    Json(json!({
        "id": format!("resp_{id}"),
        "object": "response.compaction",
        "created_at": openai::unix_time_s(),
        "output": Vec::from_iter(report.handover.iter().map(|handover| item(id, handover))),
        "usage": caching::response_usage(&usage, output_tokens, 0),
        "context_window": report.window(0),
    }))
}
