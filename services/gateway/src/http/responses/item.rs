//! One output item, and its events from `output_item.added` to `output_item.done`.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Serialize, de::IgnoredAny};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::events::Events;
use crate::{
    http::openai::{
        logprobs::Logprobs,
        tools::{CUSTOM_INPUT, Origin},
    },
    turn::ResponseId,
};

/// Opens `encrypted_content`, and versions it.
const PACKED: &str = "hearth1:";

pub enum Kind {
    Message,
    Reasoning,
    Call { call_id: String, origin: Origin },
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

pub struct Item {
    pub kind: Kind,
    id: String,
    index: usize,
    /// A call's arguments.
    text: String,
    logprobs: Logprobs,
}

/// An item as a response lists it.
#[derive(Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Vec<Part>>,
}

/// The text of a message or of reasoning.
#[derive(Serialize)]
pub struct Part {
    #[serde(flatten)]
    fields: Value,
    /// Written once, since a stream repeats them four times as it ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<Box<RawValue>>,
}

/// The fields of an event that has a whole item.
#[derive(Serialize)]
struct Whole<'a> {
    output_index: usize,
    item: &'a Listed,
}

/// The fields of an event within an item.
#[derive(Serialize)]
struct Within<'a, Rest> {
    item_id: &'a str,
    output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<u32>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Delta { delta: &'a str, logprobs: &'a Logprobs },
    Text { text: &'a str, logprobs: Option<&'a RawValue> },
    Part { part: &'a Part },
}

impl Item {
    pub fn open(kind: Kind, response: ResponseId, index: usize, events: &mut Events) -> Self {
        let prefix = match &kind {
            Kind::Message => "msg",
            Kind::Reasoning => "rs",
            Kind::Call { origin, .. } if origin.is_custom => "ctc",
            Kind::Call { .. } => "fc",
        };
        let id = format!("{prefix}_{response}{index}");
        let item = Self { kind, id, index, text: String::new(), logprobs: Logprobs::default() };
        let listed = item.listed(Status::InProgress, None);
        events.send("response.output_item.added", || Whole { output_index: index, item: &listed });
        if let Some(part) = &item.part() {
            events.send("response.content_part.added", || item.within(Content::Part { part }));
        }
        item
    }

    pub fn push(&mut self, delta: &str, logprobs: Logprobs, events: &mut Events) {
        let plain = || self.within(json!({ "delta": delta }));
        match &self.kind {
            Kind::Message => events.send("response.output_text.delta", || {
                self.within(Content::Delta { delta, logprobs: &logprobs })
            }),
            Kind::Reasoning => events.send("response.reasoning_text.delta", plain),
            // Its input is a string inside these arguments, and is sent once it is whole.
            Kind::Call { origin, .. } if origin.is_custom => {}
            Kind::Call { .. } => events.send("response.function_call_arguments.delta", plain),
        }
        self.text += delta;
        self.logprobs.0.extend(logprobs.0);
    }

    /// Returns the finished item.
    pub fn close(self, mut status: Status, events: &mut Events) -> Listed {
        let part = self.part();
        let field = |name: &str, text: &str| self.within(json!({ name: text }));
        match &self.kind {
            Kind::Message => events.send("response.output_text.done", || {
                let logprobs = part.as_ref().and_then(|part| part.logprobs.as_deref());
                self.within(Content::Text { text: &self.text, logprobs })
            }),
            Kind::Reasoning => {
                events.send("response.reasoning_text.done", || field("text", &self.text));
            }
            Kind::Call { origin, .. } => {
                if serde_json::from_str::<IgnoredAny>(&self.text).is_err() {
                    status = Status::Incomplete;
                }
                if origin.is_custom {
                    let input = self.custom_input();
                    events.send("response.custom_tool_call_input.delta", || field("delta", &input));
                    events.send("response.custom_tool_call_input.done", || field("input", &input));
                } else {
                    let done = || field("arguments", &self.text);
                    events.send("response.function_call_arguments.done", done);
                }
            }
        }
        if let Some(part) = &part {
            events.send("response.content_part.done", || self.within(Content::Part { part }));
        }
        let item = self.listed(status, part);
        let done = || Whole { output_index: self.index, item: &item };
        events.send("response.output_item.done", done);
        item
    }

    fn listed(&self, status: Status, part: Option<Part>) -> Listed {
        let mut item = match &self.kind {
            Kind::Message => json!({ "type": "message", "role": "assistant" }),
            Kind::Reasoning => json!({
                "type": "reasoning",
                "summary": [],
                "encrypted_content": (status != Status::InProgress).then(|| pack(&self.text)),
            }),
            Kind::Call { origin, .. } if origin.is_custom => {
                json!({ "type": "custom_tool_call", "input": self.custom_input() })
            }
            Kind::Call { .. } => json!({ "type": "function_call", "arguments": self.text }),
        };
        if let Kind::Call { call_id, origin } = &self.kind {
            item["call_id"] = json!(call_id);
            item["name"] = json!(origin.name);
            if let Some(namespace) = &origin.namespace {
                item["namespace"] = json!(namespace);
            }
        }
        item["id"] = json!(self.id);
        item["status"] = json!(status);
        let has_content = !matches!(self.kind, Kind::Call { .. });
        Listed { fields: item, content: has_content.then(|| Vec::from_iter(part)) }
    }

    fn part(&self) -> Option<Part> {
        match self.kind {
            Kind::Message => Some(Part {
                fields: json!({ "type": "output_text", "text": self.text, "annotations": [] }),
                logprobs: to_raw_value(&self.logprobs).ok(),
            }),
            Kind::Reasoning => Some(Part {
                fields: json!({ "type": "reasoning_text", "text": self.text }),
                logprobs: None,
            }),
            Kind::Call { .. } => None,
        }
    }

    fn custom_input(&self) -> String {
        let arguments: Value = serde_json::from_str(&self.text).unwrap_or_default();
        arguments[CUSTOM_INPUT].as_str().unwrap_or_default().to_owned()
    }

    fn within<Rest>(&self, rest: Rest) -> Within<'_, Rest> {
        let content_index = (!matches!(self.kind, Kind::Call { .. })).then_some(0);
        Within { item_id: &self.id, output_index: self.index, content_index, rest }
    }
}

/// Some clients send back nothing else of the reasoning. It is only encoded, since the same item
/// shows the same text, and so any replica can read it.
fn pack(reasoning: &str) -> String {
    format!("{PACKED}{}", BASE64_STANDARD.encode(reasoning))
}

pub fn unpack(packed: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(packed.strip_prefix(PACKED)?).ok()?).ok()
}
