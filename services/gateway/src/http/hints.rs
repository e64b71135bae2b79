//! Reads the headers in which agents name their session or subagent, and writes the header that
//! lists skipped tools.

use axum::{
    http::{HeaderMap, HeaderValue},
    response::Response,
};
use hearth_proto::v1::TurnHints;

use crate::turn::{Caching, SessionName};

/// Claude Code's, Codex's and opencode's. The first that is present counts.
const SESSION_HEADERS: [&str; 6] = [
    "x-claude-code-session-id",
    "session-id",
    "thread-id",
    "x-session-id",
    "x-session-affinity",
    "x-opencode-session-id",
];
const SUBAGENT_HEADER: &str = "x-claude-code-agent-id";
const MAX_SESSION_BYTES: usize = 256;

const SKIPPED_HEADER: &str = "hearth-skipped-tools";
const MOST_SKIPPED_NAMES: usize = 16;
const MAX_NAME_CHARACTERS: usize = 64;

/// It is only a hint, so one that is unfit is passed over.
pub fn session(headers: &HeaderMap) -> Option<&str> {
    let mut values = SESSION_HEADERS.iter().filter_map(|name| headers.get(*name)?.to_str().ok());
    values.find(|value| is_fit(value))
}

/// Whether an operator could give `name` to a purge or a pin.
pub fn is_fit(name: &str) -> bool {
    (1..=MAX_SESSION_BYTES).contains(&name.len())
}

pub fn caching(headers: &HeaderMap) -> Caching {
    Caching {
        session: session(headers).map(|name| SessionName::Hint(name.to_owned())),
        hints: TurnHints { subagent: headers.contains_key(SUBAGENT_HEADER), ..Default::default() },
        ..Caching::default()
    }
}

/// Names the tools that the model was not offered.
pub fn name_skipped(response: &mut Response, tools: &[String]) {
    let plain = |name: &String| -> String {
        let is_plain = |letter: char| letter.is_ascii_graphic() && letter != ',';
        let letters = name.chars().take(MAX_NAME_CHARACTERS);
        letters.map(|letter| if is_plain(letter) { letter } else { '?' }).collect()
    };
    let names: Vec<_> = tools.iter().take(MOST_SKIPPED_NAMES).map(plain).collect();
    if !names.is_empty()
        && let Ok(value) = HeaderValue::try_from(names.join(", "))
    {
        response.headers_mut().insert(SKIPPED_HEADER, value);
    }
}
