//! The one conversation model, which every API dialect is translated into.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::digest::Hasher;
use crate::topology::strip_attribution;
use crate::{Day, Digest, Message};

/// Everything that a prompt is made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    /// The system prompt. Static sections are rendered before the others.
    pub system: Vec<Section>,
    /// The tools that the session began with, in any order. Later changes are notices.
    pub tools: Vec<Tool>,
    /// The history, oldest first.
    pub messages: Vec<Message>,
    /// Settings that the template reads.
    pub latches: Latches,
}

impl Conversation {
    /// A lower bound on the size of the rendered prompt.
    pub(crate) fn text_bytes(&self) -> usize {
        let system = self.system.iter().map(|section| section.text.len());
        let tools = self.tools.iter().map(|tool| tool.name.len() + tool.description.len());
        system.chain(tools).chain(self.messages.iter().map(Message::text_bytes)).sum()
    }
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

/// One stretch of the system prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    /// What reports call it. The model does not see it.
    pub name: String,
    /// What it says.
    pub text: String,
    /// It is the same in every session, and so stands before the boundary.
    pub is_static: bool,
}

impl Section {
    /// Covers the text that the model sees.
    pub fn digest(&self) -> Digest {
        Hasher::new("section").text(&strip_attribution(&self.text)).finish()
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool {
    /// What the model calls it.
    pub name: String,
    /// What it does. May be empty.
    pub description: String,
    /// The JSON Schema of its arguments. It is rendered in its own key order.
    pub schema: Value,
    /// Arguments must fit the schema. That constrains decoding, and is not rendered.
    pub strict: bool,
}

impl Tool {
    /// Covers the name, the description and the schema, whatever the order of its keys.
    pub fn digest(&self) -> Digest {
        Hasher::new("tool").text(&self.name).text(&self.description).json(&self.schema).finish()
    }
}

/// What a template reads besides the messages. A session keeps the values that it began with,
/// because a change would rewrite its history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latches {
    /// The date that the template is told. `None` is today.
    pub day: Option<Day>,
    /// The template's `enable_thinking`. `None` leaves it to the template.
    pub thinking: Option<bool>,
}
