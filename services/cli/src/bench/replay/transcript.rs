//! A recorded session in the Messages form, flattened to plain chat messages.
//!
//! Tool calls and results are written out as text, so that a server's way of rendering tools does not
//! change the prompt.

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::output;

pub struct Transcript {
    messages: Vec<Message>,
    /// For each turn, how many messages its prompt has.
    prompt_lengths: Vec<usize>,
}

#[derive(Serialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(skip)]
    pub is_result: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
struct Recording {
    #[serde(default)]
    system: Value,
    messages: Vec<RecordedMessage>,
}

#[derive(Deserialize)]
struct RecordedMessage {
    role: Role,
    content: Value,
}

impl Transcript {
    /// Keeps the start of the session, as far as it fits in `max_chars`.
    pub fn parse(line: &str, max_chars: usize) -> anyhow::Result<Self> {
        let recording: Recording = serde_json::from_str(line)?;
        let mut transcript = Self { messages: Vec::new(), prompt_lengths: Vec::new() };
        let system = flatten(&recording.system)?;
        let mut chars = system.chars().count();
        if !system.is_empty() {
            transcript.messages.push(Message {
                role: Role::System,
                content: system,
                is_result: false,
            });
        }
        for RecordedMessage { role, content } in recording.messages {
            let is_result = content[0]["type"] == "tool_result";
            let content = match flatten(&content)?.trim() {
                // Some servers refuse an empty message.
                "" => "(empty)".to_owned(),
                text => text.to_owned(),
            };
            chars += content.chars().count();
            if chars > max_chars {
                break;
            }
            transcript.messages.push(Message { role, content, is_result });
            if role == Role::User {
                transcript.prompt_lengths.push(transcript.messages.len());
            }
        }
        Ok(transcript)
    }

    pub fn turns(&self) -> usize {
        self.prompt_lengths.len()
    }

    /// The history up to the user message of `turn`, counted from 0.
    pub fn prompt(&self, turn: usize) -> &[Message] {
        &self.messages[..self.prompt_lengths[turn]]
    }
}

fn flatten(content: &Value) -> anyhow::Result<String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(blocks) => {
            Ok(blocks.iter().map(flatten_block).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        _ => bail!("content must be a string or a list of blocks"),
    }
}

fn flatten_block(block: &Value) -> anyhow::Result<String> {
    let field = |name: &str| block.get(name).with_context(|| format!("a block has no {name:?}"));
    match field("type")?.as_str() {
        Some("text") => flatten(field("text")?),
        Some("tool_result") => flatten(&block["content"]),
        Some("tool_use") => {
            let call = json!({ "name": field("name")?, "arguments": field("input")? });
            // Python's default spelling, so that a replay written in Python sends the same tokens.
            let json = hearth_context::python_json(&call, None)?;
            Ok(output::escape_json(&json, |character| character > '~'))
        }
        _ => bail!("a block of type {} cannot be replayed as text", block["type"]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: &str = r#"{"system": "Be brief.", "messages": [
        {"role": "user", "content": " Café hours? "},
        {"role": "assistant", "content": [{"type": "text", "text": "Looking."},
            {"type": "tool_use", "id": "1", "name": "find", "input": {"q": "café", "n": [1, 2]}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": ""}]}
    ]}"#;

    #[test]
    fn each_user_message_ends_a_prompt() {
        let transcript = Transcript::parse(SESSION, usize::MAX).unwrap();
        assert_eq!(transcript.turns(), 2);
        let call = r#"{"name": "find", "arguments": {"q": "caf\u00e9", "n": [1, 2]}}"#;
        let expected = json!([
            { "role": "system", "content": "Be brief." },
            { "role": "user", "content": "Café hours?" },
            { "role": "assistant", "content": format!("Looking.\n{call}") },
            { "role": "user", "content": "(empty)" },
        ]);
        assert_eq!(json!(transcript.prompt(1)), expected);
    }

    #[test]
    fn the_limit_counts_characters() {
        assert_eq!(Transcript::parse(SESSION, 20).unwrap().turns(), 1);
        assert_eq!(Transcript::parse(SESSION, 19).unwrap().turns(), 0);
    }
}
