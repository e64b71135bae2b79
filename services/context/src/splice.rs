//! Finds the model's earlier replies in a rendered prompt, so that their own ids can stand there.
//!
//! Searching for a reply's text would also find a user quoting it. So the template runs a second time
//! with a placeholder for each reply, and that outline says where to look. A reply is found only
//! where the prompt holds exactly its text, so splicing never changes a prompt's text. It does bring
//! back any control token that the model wrote inside a reply, which has no text: the rest of that
//! reply was computed after it.

use std::ops::Range;

use crate::escape::MARK;

/// What stands for message number `index` in the outline. Escaped text cannot spell it, because
/// there a hex digit follows every mark.
pub(crate) fn placeholder(index: usize) -> String {
    format!("{MARK}#{index};")
}

/// A reply that came through the template unchanged.
#[derive(Debug, PartialEq)]
pub(crate) struct Splice {
    pub message: usize,
    pub range: Range<usize>,
}

/// The unchanged replies of `prompt`, in order. `text_of` gives a message's text as the template got it.
pub(crate) fn locate<'a>(
    prompt: &str,
    outline: &str,
    text_of: impl Fn(usize) -> Option<&'a str>,
) -> Vec<Splice> {
    let mut splices = Vec::new();
    let opening = format!("{MARK}#");
    let mut parts = outline.split(&opening);
    let Some(mut rest) = parts.next().and_then(|preamble| prompt.strip_prefix(preamble)) else {
        return splices;
    };
    for part in parts {
        let Some((message, following)) = split_index(part) else { break };
        let Some(text) = text_of(message) else { break };
        let start = prompt.len() - rest.len();
        if let Some(after) = rest.strip_prefix(text).and_then(|rest| rest.strip_prefix(following)) {
            splices.push(Splice { message, range: start..start + text.len() });
            rest = after;
        } else if let Some((_rewritten, after)) = rest.split_once(following) {
            rest = after;
        } else {
            break;
        }
    }
    splices
}

fn split_index(part: &str) -> Option<(usize, &str)> {
    let (digits, following) = part.split_once(';')?;
    Some((digits.parse().ok()?, following))
}
