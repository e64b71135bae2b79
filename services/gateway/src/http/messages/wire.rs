//! A Messages request as clients write it. `null` is the same as absent, and unknown fields are
//! skipped.
//!
//! Each of the API's unions is one struct with the fields of all its members, because serde would
//! copy a tagged enum's input before it read it.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::edits::{Compaction, Management};
use crate::{http::one_or_many::OneOrMany, turn::Ttl};

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Body {
    pub model: Option<String>,
    pub system: Option<OneOrMany<Block>>,
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Tool>>,
    pub tool_choice: Option<ToolChoice>,
    pub max_tokens: Option<u64>,
    pub stream: Option<bool>,
    pub stop_sequences: Option<Vec<String>>,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub thinking: Option<Thinking>,
    pub output_config: Option<OutputConfig>,
    /// Where the first beta had `output_config.format`.
    pub output_format: Option<Format>,
    pub cache_control: Option<CacheControl>,
    pub diagnostics: Option<Diagnostics>,
    pub context_management: Option<Management>,
    pub compaction: Option<Compaction>,
    pub thread: Option<Thread>,
    pub mcp_servers: Option<Vec<McpServer>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message object")]
pub struct Message {
    pub role: Role,
    pub content: Option<OneOrMany<Block>>,
    pub clear_at: Option<ClearAt>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    User,
    Assistant,
    System,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClearAt {
    Never,
    NextUserMessage,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a content block object")]
pub struct Block {
    pub r#type: String,
    pub cache_control: Option<CacheControl>,
    pub text: Option<String>,
    // thinking
    pub thinking: Option<String>,
    pub signature: Option<String>,
    // tool_use
    pub id: Option<String>,
    pub name: Option<String>,
    pub input: Option<Value>,
    // tool_result
    pub tool_use_id: Option<String>,
    pub content: Option<OneOrMany<Block>>,
    pub is_error: Option<bool>,
    pub status: Option<String>,
    // compaction, whose text is `content`
    pub encrypted_content: Option<String>,
    // tool_reference
    pub tool_name: Option<String>,
    // tool_addition and tool_removal
    pub tool: Option<Box<ToolChange>>,
}

impl From<String> for Block {
    fn from(text: String) -> Self {
        Self { r#type: "text".to_owned(), text: Some(text), ..Self::default() }
    }
}

/// Its `scope` is not read: only the operator can share a prefix between tenants.
#[derive(Clone, Copy, Deserialize)]
#[serde(expecting = "a `cache_control` object")]
pub struct CacheControl {
    ttl: Option<Lifetime>,
}

#[derive(Clone, Copy, Deserialize)]
enum Lifetime {
    #[serde(rename = "5m")]
    FiveMinutes,
    #[serde(rename = "1h")]
    OneHour,
}

impl CacheControl {
    pub fn ttl(self) -> Ttl {
        match self.ttl {
            Some(Lifetime::OneHour) => Ttl::OneHour,
            Some(Lifetime::FiveMinutes) | None => Ttl::FiveMinutes,
        }
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a tool object")]
pub struct Tool {
    pub r#type: Option<String>,
    pub name: Option<String>,
    pub description: Option<String>,
    pub input_schema: Option<Value>,
    pub input_examples: Option<Vec<Value>>,
    pub strict: Option<bool>,
    pub defer_loading: Option<bool>,
    pub cache_control: Option<CacheControl>,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool's reference or definition")]
pub struct ToolChange {
    pub r#type: String,
    pub name: Option<String>,
    pub definition: Option<Tool>,
}

#[derive(Deserialize)]
#[serde(expecting = "a `tool_choice` object")]
pub struct ToolChoice {
    pub r#type: ChoiceKind,
    pub name: Option<String>,
    pub disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChoiceKind {
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Deserialize)]
#[serde(expecting = "a `thinking` object")]
pub struct Thinking {
    pub r#type: ThinkingKind,
    pub display: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ThinkingKind {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

#[derive(Deserialize)]
#[serde(expecting = "an `output_config` object")]
pub struct OutputConfig {
    pub format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Format {
    JsonSchema { schema: Value },
}

#[derive(Deserialize)]
#[serde(expecting = "a `diagnostics` object")]
pub struct Diagnostics {
    pub previous_message_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a `thread` object")]
pub struct Thread {
    pub previous_message_id: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "an MCP server object")]
pub struct McpServer {
    pub name: String,
}

/// A field that its block's type requires.
pub fn required<T>(field: Option<T>, name: &str) -> Result<T, String> {
    field.ok_or_else(|| format!("`{name}` is required"))
}
