//! Every word that Hearth itself puts in a prompt, the plain tool format included.
//!
//! The plain format is for templates that know no tools. It is the Hermes syntax, written as
//! ordinary text. Arguments here are already escaped.

use serde_json::{Value, json};

use crate::{Day, ToolFormat, python_json};

pub(crate) const FAILURE: &str = "Error: ";
pub(crate) const TOOLS_ADDED: &str = "You can now call these tools:";
pub(crate) const TOOLS_CHANGED: &str = "These tools have changed. Follow the new definitions:";
pub(crate) const TOOLS_REMOVED: &str = "These tools can no longer be called:";
pub(crate) const TOOLS_OFFERED: &str = "You can call these tools:";

/// The ends of the plain format's markers, after their `<`.
const MARKER_TAILS: [&str; 4] = ["tool_call>", "/tool_call>", "tool_response>", "/tool_response>"];

pub(crate) fn how_to_call(format: ToolFormat) -> &'static str {
    match format {
        ToolFormat::Plain | ToolFormat::Hermes => {
            "To call a tool, write:\n\
             <tool_call>\n{\"name\": \"TOOL\", \"arguments\": {\"PARAMETER\": \"VALUE\"}}\n</tool_call>\n\
             Its result will come in the next message."
        }
        ToolFormat::Qwen3Coder => {
            "To call a tool, write:\n\
             <tool_call>\n<function=TOOL>\n<parameter=PARAMETER>\nVALUE\n</parameter>\n</function>\n</tool_call>\n\
             Its result will come in the next message."
        }
        ToolFormat::Llama3 => {
            "To call a tool, write only:\n\
             {\"name\": \"TOOL\", \"parameters\": {\"PARAMETER\": \"VALUE\"}}\n\
             Its result will come in the next message."
        }
    }
}

/// `heading`, and each of `items` on a line of its own.
pub(crate) fn list(heading: &str, items: &[Value]) -> String {
    items.iter().fold(heading.to_owned(), |text, item| text + "\n" + &json_line(item))
}

pub(crate) fn plain_call(name: &str, arguments: Value) -> String {
    let call = json_line(&json!({ "name": name, "arguments": arguments }));
    format!("<tool_call>\n{call}\n</tool_call>")
}

pub(crate) fn plain_result(text: &str) -> String {
    format!("<tool_response>\n{}\n</tool_response>", defuse(text, "<\\"))
}

/// How many markers [`plain_result`] respells.
pub(crate) fn count_markers(text: &str) -> usize {
    text.split('<').skip(1).filter(|piece| is_marker(piece)).count()
}

/// A system message, for a place where the template takes only the user's.
pub(crate) fn system_as_user(text: &str) -> String {
    format!("<system>\n{text}\n</system>")
}

pub(crate) fn changed_section(name: &str, text: &str) -> String {
    match text {
        "" => format!("The instructions under \"{name}\" no longer apply."),
        text => format!("The instructions under \"{name}\" now read:\n{text}"),
    }
}

pub(crate) fn attachment(name: &str, text: &str) -> String {
    format!("Attachment \"{name}\":\n{text}")
}

pub(crate) fn new_date(day: Day) -> String {
    format!("The date is now {day}.")
}

fn json_line(value: &Value) -> String {
    defuse(&python_json(value, None).unwrap_or_default(), "\\u003c")
}

fn is_marker(after_bracket: &str) -> bool {
    MARKER_TAILS.iter().any(|tail| after_bracket.starts_with(tail))
}

/// Respells the `<` of each marker in `text`. Markers that are ordinary text have no tokens of
/// their own to tell them from a tool's output.
fn defuse(text: &str, bracket: &str) -> String {
    let mut pieces = text.split('<');
    let mut defused = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        defused.push_str(if is_marker(piece) { bracket } else { "<" });
        defused.push_str(piece);
    }
    defused
}
