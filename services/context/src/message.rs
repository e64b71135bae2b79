//! A message and its digest. Two messages with the same digest mean the same, and the cache treats
//! them as one.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::digest::Hasher;
use crate::topology::{Notice, strip_attribution};
use crate::{Digest, Token};

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The agent's instructions.
    System,
    /// The person, or the agent speaking for them.
    User,
    /// The model.
    Assistant,
    /// A tool that the agent ran.
    Tool,
}

impl Role {
    /// The name that chat templates know it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// One message of a conversation. Nothing in it becomes a control token, whatever it spells.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// What it says, in order. Only a reply thinks and calls, and only the others hold results.
    pub parts: Vec<Part>,
    /// The ids that the model wrote, which stand in the prompt if they mean what `parts` mean.
    pub generated: Option<Generated>,
    /// What the server announced right after this message.
    pub notices: Vec<Notice>,
}

/// One block of a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// Ordinary text.
    Text(String),
    /// The model's reasoning.
    Thinking(String),
    /// The model asks for a tool to be run.
    Call(ToolCall),
    /// What a tool gave.
    Result(ToolResult),
}

/// A request to run a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Pairs it with its result, for the client. The model does not see it.
    pub id: String,
    /// The tool.
    pub name: String,
    /// An object, unless the model or the client wrote something else.
    pub arguments: Value,
}

/// The answer to a [`ToolCall`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolResult {
    /// The call's id.
    pub call_id: String,
    /// The tool's output.
    pub text: String,
    /// The tool failed, and `text` says how.
    pub is_error: bool,
}

/// A reply as the model wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generated {
    /// Its ids, without the stop token.
    pub tokens: Vec<Token>,
    /// The digest of the message that they were read as.
    pub meaning: Digest,
}

impl Message {
    /// A message of text alone.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self::with_parts(role, vec![Part::Text(text.into())])
    }

    /// A message known only by its content.
    pub fn with_parts(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, generated: None, notices: Vec::new() }
    }

    /// The reply that `tokens` were read as. Not for one that a stop string cut, whose tokens say
    /// more than its parts.
    pub fn reply(parts: Vec<Part>, tokens: Vec<Token>) -> Self {
        let message = Self::with_parts(Role::Assistant, parts);
        Self { generated: Some(Generated { tokens, meaning: message.digest() }), ..message }
    }

    /// Its text parts, end to end.
    pub fn text(&self) -> Cow<'_, str> {
        self.joined(|part| if let Part::Text(text) = part { Some(text) } else { None })
    }

    /// Its thinking parts, end to end.
    pub fn thinking(&self) -> Cow<'_, str> {
        self.joined(|part| if let Part::Thinking(text) = part { Some(text) } else { None })
    }

    /// Its calls, in order.
    pub fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.parts
            .iter()
            .filter_map(|part| if let Part::Call(call) = part { Some(call) } else { None })
    }

    /// A lower bound on its size in a prompt.
    pub fn text_bytes(&self) -> usize {
        let bytes = self.parts.iter().map(|part| match part {
            Part::Text(text) | Part::Result(ToolResult { text, .. }) => text.len(),
            Part::Call(call) => call.name.len(),
            // A template may drop it.
            Part::Thinking(_) => 0,
        });
        bytes.sum()
    }

    /// Covers what it means, and so not call ids, generated ids or notices.
    ///
    /// A reply keeps its digest through what clients do to it: parsing and rewriting arguments,
    /// trimming text, and gathering text, thinking and calls into a field each.
    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::new(self.role.name());
        if self.role == Role::Assistant {
            hasher.text(self.thinking().trim()).text(self.text().trim());
            for call in self.calls() {
                hasher.text(&call.name).json(&call.arguments);
            }
            return hasher.finish();
        }
        for part in &self.parts {
            match part {
                Part::Text(text) if self.role == Role::System => {
                    hasher.text("text").text(&strip_attribution(text))
                }
                Part::Text(text) => hasher.text("text").text(text),
                Part::Result(result) => {
                    hasher.text(if result.is_error { "error" } else { "result" }).text(&result.text)
                }
                Part::Thinking(_) | Part::Call(_) => continue,
            };
        }
        hasher.finish()
    }

    fn joined(&self, pick: fn(&Part) -> Option<&String>) -> Cow<'_, str> {
        let mut joined = Cow::default();
        for text in self.parts.iter().filter_map(pick) {
            joined += text.as_str();
        }
        joined
    }
}
