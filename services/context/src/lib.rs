//! Conversations, and their translation to and from a model's tokens. It does no I/O.
//!
//! One rule governs it: a turn's prompt and output are a token prefix of the next turn's prompt,
//! unless the model's own template rewrites them.

mod encoder;
mod escape;
mod files;
mod json;
mod message;
mod renderer;
mod reply;
mod splice;
mod stop;
mod template;
mod vocabulary;

pub use files::{LoadError, ModelFiles};
pub use hearth_kvstore::Token;
pub use json::python_json;
pub use message::{Message, Role};
pub use renderer::{RenderError, Renderer};
pub use reply::{Piece, ReplyDecoder};
