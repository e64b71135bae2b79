//! What a request allows its reply to be.

use std::collections::HashSet;

use serde_json::Value;

use crate::Tool;

/// Whether the reply calls a tool, and which.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls at least one tool, and writes no text.
    Required,
    /// It calls this tool once.
    Named(String),
    /// Like `Required`, among the tools whose names start with this.
    Prefixed(String),
    /// It calls no tool.
    None,
}

/// The form of a reply's text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum OutputFormat {
    /// Anything.
    #[default]
    Text,
    /// One JSON object.
    Json,
    /// One value that is valid under this JSON Schema.
    Schema(Value),
}

/// The limits on one reply. None of them changes the prompt, so none breaks the cache.
#[derive(Clone, Copy, Debug)]
pub struct ReplyRules<'a> {
    /// The tools that are offered now.
    pub tools: &'a [Tool],
    /// The names of tools that the model may have been told of, and must not call.
    pub masked: &'a [String],
    /// Whether it calls a tool.
    pub choice: &'a ToolChoice,
    /// It makes at most one call.
    pub one_call_only: bool,
    /// The form of its text.
    pub output: &'a OutputFormat,
    /// The prompt ends inside a thinking block.
    pub in_thinking: bool,
}

impl Default for ReplyRules<'_> {
    fn default() -> Self {
        Self {
            tools: &[],
            masked: &[],
            choice: &ToolChoice::Auto,
            one_call_only: false,
            output: &OutputFormat::Text,
            in_thinking: false,
        }
    }
}

impl<'a> ReplyRules<'a> {
    pub(crate) fn callable(&self) -> impl Iterator<Item = &'a Tool> {
        let is_chosen = |name: &String| match self.choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::Named(chosen) => name == chosen,
            ToolChoice::Prefixed(prefix) => name.starts_with(prefix),
            ToolChoice::None => false,
        };
        let masked: HashSet<_> = self.masked.iter().collect();
        self.tools.iter().filter(move |tool| is_chosen(&tool.name) && !masked.contains(&tool.name))
    }
}
