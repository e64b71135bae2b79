//! Conversations, and their translation to and from a model's tokens. It does no I/O.
//!
//! One rule governs it: a turn's prompt and output are a token prefix of the next turn's prompt,
//! unless the model's own template rewrites them.
//!
//! On the way in, `draft` writes a conversation as the template's input, `template` runs over it,
//! and `splice` turns the output into ids. `habits` finds out beforehand what the template does.
//! On the way out, `grammar` limits what the model may write, and `reply` reads it.

pub mod compaction;
mod conversation;
mod day;
mod digest;
mod draft;
mod encoder;
mod escape;
mod files;
mod grammar;
mod habits;
mod json;
mod kept;
mod message;
mod prompt;
mod renderer;
mod reply;
mod splice;
mod stop;
mod template;
pub mod topology;
mod vocabulary;
mod wording;

pub use conversation::{Conversation, Latches, Section, Tool};
pub use day::Day;
pub use digest::Digest;
pub use files::{LoadError, ModelFiles};
pub use grammar::{GrammarError, Matcher};
pub use habits::ToolFormat;
pub use hearth_kvstore::Token;
pub use json::python_json;
pub use message::{Generated, Message, Part, Role, ToolCall, ToolResult};
pub use prompt::{Extension, Place, Prompt, Seam, Span};
pub use renderer::{RenderError, Renderer};
pub use reply::{OutputFormat, ReplyParser, ReplyRules, ReplyStep, ToolChoice};
