//! Tells that an input is far past the window without rendering it, which would take some forty bytes
//! of memory for each of its own. An input that might fit is never refused here.

use std::borrow::Cow;

use hearth_context::{Part, Renderer, Tool, topology::Notice};
use serde_json::Value;

use super::{
    Input,
    limits::{MAX_DEPTH, measure},
};

/// Up to this size, rendering is cheap and gives the exact length.
const SMALL_BYTES: usize = 1 << 20;
/// Text that fits its window seldom has half as many bytes for each token of that.
const SUSPECT_BYTES_PER_TOKEN: usize = 8;

/// Something that every prompt shows.
enum Shown<'a> {
    Text(&'a str),
    Json(&'a Value),
}

/// About how many bytes the template is given.
pub fn bytes(input: &Input) -> usize {
    let size = |shown| match shown {
        Shown::Text(text) => text.len(),
        Shown::Json(value) => measure(value, MAX_DEPTH).unwrap_or(0),
    };
    shown(input).map(size).sum()
}

/// Part of the input's tokens, if those alone fill the window twice. The margin covers what cutting
/// the text into pieces adds, and what a template trims.
pub fn excess_tokens(renderer: &Renderer, input: &Input, window_tokens: usize) -> Option<usize> {
    if bytes(input) <= SMALL_BYTES.max(SUSPECT_BYTES_PER_TOKEN * window_tokens) {
        return None;
    }
    let mut count = 0;
    for shown in shown(input) {
        let text = match shown {
            Shown::Text(text) => Cow::Borrowed(text),
            Shown::Json(value) => Cow::Owned(value.to_string()),
        };
        for tokens in renderer.count_by_piece(text.trim()) {
            count += tokens.ok()?;
            if count >= 2 * window_tokens {
                return Some(count);
            }
        }
    }
    None
}

fn shown(input: &Input) -> impl Iterator<Item = Shown<'_>> {
    let (system, tools) = match input {
        Input::Whole(conversation) => (&conversation.system[..], &conversation.tools[..]),
        Input::Continued { .. } => (&[][..], &[][..]),
    };
    let parts = input.messages().iter().flat_map(|message| &message.parts);
    let parts = parts.filter_map(|part| match part {
        Part::Text(text) => Some(Shown::Text(text)),
        Part::Result(result) => Some(Shown::Text(&result.text)),
        Part::Call(call) => Some(Shown::Json(&call.arguments)),
        // A template may drop it.
        Part::Thinking(_) => None,
    });
    let notices = input.messages().iter().flat_map(|message| &message.notices);
    let notices = notices.filter_map(|notice| match notice {
        Notice::Section { text, .. } | Notice::Attachment { text, .. } => Some(Shown::Text(text)),
        Notice::Tools { .. } | Notice::Date(_) => None,
    });
    let sections = system.iter().map(|section| Shown::Text(&section.text));
    sections.chain(tools.iter().flat_map(of_tool)).chain(parts).chain(notices)
}

fn of_tool(tool: &Tool) -> [Shown<'_>; 2] {
    [Shown::Text(&tool.description), Shown::Json(&tool.schema)]
}
