//! Turns a flat list of messages, as both of OpenAI's dialects send it, into a conversation.
//!
//! Only the system messages that open the list become the system prompt. Later ones stay in place.

use hearth_context::{Conversation, Message, Part, Place, Role, Section, ToolCall, ToolResult};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

use crate::{
    http::one_or_many::OneOrMany,
    turn::limits::{MAX_VALUES, count_values},
};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

pub type Content = Option<OneOrMany<ContentPart>>;

#[derive(Default, Deserialize)]
#[serde(expecting = "a content part object")]
pub struct ContentPart {
    r#type: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    prompt_cache_breakpoint: Option<IgnoredAny>,
}

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    /// The messages that hold a cache breakpoint, in order.
    marked: Vec<usize>,
    /// Inside strings, where the limit on the body did not see them.
    argument_values: usize,
}

impl From<String> for ContentPart {
    fn from(text: String) -> Self {
        Self { text: Some(text), ..Self::default() }
    }
}

impl History {
    pub fn say(&mut self, speaker: Speaker, content: Content) -> Result<(), String> {
        let role = match speaker {
            Speaker::System | Speaker::Developer => Role::System,
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
            Speaker::Tool => return self.answer(None, content),
        };
        let text = self.read(content)?;
        self.messages.push(Message::new(role, text));
        Ok(())
    }

    pub fn answer(&mut self, call_id: Option<String>, content: Content) -> Result<(), String> {
        let (call_id, text) = (call_id.unwrap_or_default(), self.read(content)?);
        let result = Part::Result(ToolResult { call_id, text, is_error: false });
        self.messages.push(Message::with_parts(Role::Tool, vec![result]));
        Ok(())
    }

    /// Arguments come as JSON in a string. Those that do not parse are kept as text: a model wrote
    /// them, and a refusal would end its conversation for good.
    pub fn call(
        &mut self,
        id: Option<String>,
        name: String,
        arguments: Value,
    ) -> Result<Part, String> {
        let arguments = match arguments {
            Value::Null => Map::new().into(),
            Value::String(json) if json.trim().is_empty() => Map::new().into(),
            Value::String(json) => {
                self.argument_values += count_values(json.as_bytes());
                if self.argument_values > MAX_VALUES {
                    return Err(format!("the calls have more than {MAX_VALUES} JSON values"));
                }
                serde_json::from_str(&json).unwrap_or(Value::String(json))
            }
            parsed => parsed,
        };
        Ok(Part::Call(ToolCall { id: id.unwrap_or_default(), name, arguments }))
    }

    /// The text of the message that is added next.
    pub fn read(&mut self, content: Content) -> Result<String, String> {
        let mut parts = content.iter().flat_map(|content| &content.0);
        if parts.any(|part| part.prompt_cache_breakpoint.is_some()) {
            self.marked.push(self.messages.len());
        }
        text(content)
    }

    pub fn truncate(&mut self, count: usize) {
        self.messages.truncate(count);
        self.marked.retain(|&index| index < count);
    }

    pub fn prepend(&mut self, earlier: Vec<Message>) {
        self.marked.iter_mut().for_each(|index| *index += earlier.len());
        self.messages.splice(..0, earlier);
    }

    /// Returns the conversation and the places of its breakpoints. The first breakpoint ends the
    /// static text, if it is in the system prompt.
    pub fn finish(mut self) -> (Conversation, Vec<Place>) {
        let is_system = |message: &&Message| message.role == Role::System;
        // A conversation needs one message, even if that is a system message.
        let but_last = &self.messages[..self.messages.len().saturating_sub(1)];
        let section_count = but_last.iter().take_while(is_system).count();
        let boundary = self.marked.first().filter(|&&index| index < section_count);
        let sections = self.messages.drain(..section_count).enumerate();
        let system = sections.map(|(index, message)| Section {
            name: format!("system[{index}]"),
            text: message.text().into_owned(),
            is_static: boundary.is_some_and(|&last| index <= last),
        });
        let system = system.collect();
        let places = self.marked.iter().map(|&index| match index.checked_sub(section_count) {
            Some(index) => Place::Message(index),
            None => Place::Section(index),
        });
        (Conversation { system, ..self.messages.into() }, places.collect())
    }
}

/// Joins the parts by line breaks.
pub fn text(content: Content) -> Result<String, String> {
    let mut texts = content.into_iter().flat_map(|content| content.0).map(|part| {
        match part.r#type.as_deref().unwrap_or("text") {
            "text" | "input_text" | "output_text" | "reasoning_text" | "refusal" => {
                part.text.or(part.refusal).ok_or_else(|| "a text part has no `text`".to_owned())
            }
            other => Err(format!("content of type `{other:.64}` is not supported, only text")),
        }
    });
    let first = texts.next().transpose()?.unwrap_or_default();
    texts.try_fold(first, |joined, text| Ok(joined + "\n" + &text?))
}
