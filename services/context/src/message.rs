//! The one conversation model, which every API dialect is translated into.

use crate::Token;

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// What it says. It never becomes a control token, whatever it spells.
    pub text: String,
    /// The ids that the model wrote for `text`, without its stop token. They are ignored unless they
    /// decode to exactly `text`.
    pub generated: Option<Vec<Token>>,
}

impl Message {
    /// A message known only by its text.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, text: text.into(), generated: None }
    }
}
