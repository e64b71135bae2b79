//! Writes a reply as a Message object. Its three counts of input tokens are disjoint, and add up to
//! the prompt.

use std::sync::Arc;

use hearth_context::Part;
use hearth_proto::v1::{self, MissCause};
use serde_json::{Value, json};

use super::signature;
use crate::{
    http::context::{Handover, Report},
    turn::{Diagnosis, Outcome, ResponseId, StopReason},
};

/// What the client asked its response to hold.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub stream: bool,
    pub omits_thinking: bool,
    /// It asked for context edits, and is told which were applied.
    pub reports_edits: bool,
}

/// What is known of a response before its reply.
pub struct Envelope {
    pub id: ResponseId,
    pub model: Arc<str>,
    pub shape: Shape,
    pub report: Report,
}

impl Envelope {
    pub fn whole(&self, outcome: Outcome) -> Value {
        let mut message = self.opening(&outcome.usage, &outcome.diagnosis);
        message["usage"]["output_tokens"] = outcome.output_tokens.into();
        let (reason, sequence) = self.stop(&outcome.stop);
        (message["stop_reason"], message["stop_sequence"]) = (reason.into(), sequence.into());
        let mut message = self.with_context(message, &outcome);
        let blocks = outcome.message.parts.into_iter().filter_map(|part| self.block(part));
        message["content"] = self.compaction().into_iter().chain(blocks).collect();
        message
    }

    /// The block that opens the content, which is empty if the summary failed.
    pub fn compaction(&self) -> Option<Value> {
        let handover = self.report.handover.as_ref();
        (handover.is_some() || self.report.has_failed).then(|| {
            json!({
                "type": "compaction",
                "content": handover.map(|handover| &handover.text),
                "encrypted_content": handover.map(Handover::pack),
            })
        })
    }

    /// The message before any of its content.
    pub fn opening(&self, prompt: &v1::PromptUsage, diagnosis: &Diagnosis) -> Value {
        let mut usage = usage(prompt, 0);
        usage["cache_creation"] = json!({
            "ephemeral_5m_input_tokens": prompt.written_5m_tokens,
            "ephemeral_1h_input_tokens": prompt.written_1h_tokens,
        });
        let tiers = prompt.cached_by_tier.iter().map(|read| (read.tier().name(), read.tokens));
        usage["cached_by_tier"] = tiers.collect();
        json!({
            "id": format!("msg_{}", self.id),
            "type": "message",
            "role": "assistant",
            "model": *self.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage,
            "context_window": self.report.window(prompt.prompt_tokens),
            "diagnostics": miss_reason(diagnosis).map(|reason| json!({ "cache_miss_reason": reason })),
        })
    }

    /// What a stream adds to the message after its content.
    pub fn closing(&self, outcome: &Outcome) -> Value {
        let (reason, sequence) = self.stop(&outcome.stop);
        let delta = json!({
            "type": "message_delta",
            "delta": { "stop_reason": reason, "stop_sequence": sequence },
            "usage": usage(&outcome.usage, outcome.output_tokens),
        });
        self.with_context(delta, outcome)
    }

    fn with_context(&self, mut object: Value, outcome: &Outcome) -> Value {
        let Report { totals, spent, is_paused, .. } = &self.report;
        object["context_window"] = self.report.window_after(outcome);
        if self.shape.reports_edits {
            let edits = [
                ("clear_thinking_20251015", "cleared_thinking_turns", totals.thinking),
                ("clear_tool_uses_20250919", "cleared_tool_uses", totals.tool_uses),
            ];
            let applied = edits.into_iter().filter(|(_, _, cleared)| cleared.count > 0);
            let applied = applied.map(|(kind, counted, cleared)| {
                json!({ "type": kind, counted: cleared.count, "cleared_input_tokens": cleared.tokens })
            });
            object["context_management"] = json!({ "applied_edits": applied.collect::<Value>() });
        }
        if let Some((prompt, output_tokens)) = spent {
            let iteration = |kind: &str, mut usage: Value| {
                usage["type"] = kind.into();
                usage
            };
            let summary = iteration("compaction", usage(prompt, *output_tokens));
            let reply = iteration("message", usage(&outcome.usage, outcome.output_tokens));
            let iterations = [summary].into_iter().chain((!is_paused).then_some(reply));
            object["usage"]["iterations"] = iterations.collect();
        }
        object
    }

    fn stop<'a>(&self, reason: &'a StopReason) -> (&'static str, Option<&'a str>) {
        match reason {
            _ if self.report.is_paused => ("compaction", None),
            StopReason::EndTurn => ("end_turn", None),
            StopReason::ToolUse => ("tool_use", None),
            StopReason::StopString(text) => ("stop_sequence", Some(text)),
            StopReason::MaxTokens | StopReason::Cancelled => ("max_tokens", None),
            StopReason::Window => ("model_context_window_exceeded", None),
        }
    }

    fn block(&self, part: Part) -> Option<Value> {
        match part {
            Part::Text(text) => (!text.is_empty()).then(|| json!({ "type": "text", "text": text })),
            Part::Thinking(text) => Some(json!({
                "type": "thinking",
                "thinking": if self.shape.omits_thinking { "" } else { &text },
                "signature": signature::sign(&text, self.shape.omits_thinking),
            })),
            Part::Call(call) => Some(json!({
                "type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments,
            })),
            Part::Result(_) => None,
        }
    }
}

fn usage(prompt: &v1::PromptUsage, output_tokens: u32) -> Value {
    json!({
        "input_tokens": prompt.plain_tokens(),
        "cache_creation_input_tokens": prompt.written_tokens(),
        "cache_read_input_tokens": prompt.cached_tokens,
        "output_tokens": output_tokens,
    })
}

/// `type` is always one that the SDKs know. `cause` tells apart what they have no word for.
fn miss_reason(diagnosis: &Diagnosis) -> Option<Value> {
    let miss = match diagnosis {
        Diagnosis::None | Diagnosis::Hit => return None,
        Diagnosis::NotFound => return Some(json!({ "type": "previous_message_not_found" })),
        Diagnosis::Miss(miss) => miss,
    };
    let kind = match miss.cause() {
        MissCause::Model => "model_changed",
        MissCause::System => "system_changed",
        MissCause::Tools => "tools_changed",
        MissCause::Message | MissCause::Compaction => "messages_changed",
        _ => "unavailable",
    };
    Some(json!({
        "type": kind,
        "cache_missed_input_tokens": miss.missed_tokens,
        "cause": miss.cause().name(),
        "subject": miss.subject,
        "explanation": miss.explanation,
        "advice": miss.advice,
    }))
}
