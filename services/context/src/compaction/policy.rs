//! Which stages run, and from what size. Sizes are stated for a window of 200,000 tokens, and
//! shrink with a smaller one. A larger one needs no larger reserves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const FULL_WINDOW_TOKENS: usize = 200_000;
/// Below this a summary's keys leave no room for its text.
const LEAST_SUMMARY_TOKENS: usize = 256;
const LEAST_PREVIEW_CHARACTERS: usize = 1000;

/// What a session or a tenant has asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// New results that are too large become previews.
    pub budget: bool,
    /// For each tool named, the most lines that a result may show.
    pub line_caps: BTreeMap<String, usize>,
    /// The oldest rounds are dropped before a summary is due.
    pub snip: bool,
    /// Stale results are cleared once the prefix has left the pool.
    pub cold: bool,
    /// The idle time after which the pool is asked.
    pub cold_after_seconds: u64,
    /// Stale results are cleared when that repays the cache break.
    pub warm: bool,
    /// The model names stale results while a call is pending.
    pub chosen: bool,
    /// What `warm` and `chosen` clear is cut out of the cached KV, which is approximate.
    pub edit_cache: bool,
    /// Tools whose results are never stale.
    pub kept_tools: Vec<String>,
    /// The history is summarised near the end of the window.
    pub auto: bool,
    /// Brings that earlier. It cannot make it later.
    pub auto_tokens: Option<usize>,
    /// What a summary should attend to.
    pub instructions: Option<String>,
    /// A prompt that is too long all the same is shrunk, and not refused.
    pub reactive: bool,
}

/// A policy's thresholds in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The room for a prompt and its reply.
    pub window_tokens: usize,
    /// The size of the view at which a summary is due.
    pub auto_tokens: usize,
    /// No prompt is longer, unless nothing more can be taken out of it.
    pub hard_tokens: usize,
    /// The most that the model may write for a summary.
    pub summary_tokens: usize,
    /// The room for all the results of one round.
    pub budget_characters: usize,
    /// The room for one preview.
    pub preview_characters: usize,
}

impl Default for Policy {
    fn default() -> Self {
        Self { budget: true, cold: true, warm: true, auto: true, reactive: true, ..Self::off() }
    }
}

impl Policy {
    /// No stage runs unless it is asked for.
    pub fn off() -> Self {
        Self {
            budget: false,
            line_caps: BTreeMap::new(),
            snip: false,
            cold: false,
            cold_after_seconds: 3600,
            warm: false,
            chosen: false,
            edit_cache: false,
            kept_tools: Vec::new(),
            auto: false,
            auto_tokens: None,
            instructions: None,
            reactive: false,
        }
    }
}

impl Limits {
    /// The thresholds of `policy`.
    pub fn new(policy: &Policy, window_tokens: usize) -> Self {
        let scaled = |size| scale(size, window_tokens);
        let summary_tokens = scaled(20_000).max(LEAST_SUMMARY_TOKENS).min(window_tokens / 4);
        let usable_tokens = window_tokens - summary_tokens;
        let latest_tokens = usable_tokens - scaled(13_000);
        Self {
            window_tokens,
            auto_tokens: latest_tokens.min(policy.auto_tokens.unwrap_or(latest_tokens)),
            hard_tokens: usable_tokens - scaled(3000),
            summary_tokens,
            budget_characters: scaled(200_000),
            preview_characters: scaled(8000).max(LEAST_PREVIEW_CHARACTERS).min(scaled(100_000)),
        }
    }

    /// `size`, which is stated for the full window, in this one.
    pub fn scaled(&self, size: usize) -> usize {
        scale(size, self.window_tokens)
    }
}

fn scale(size: usize, window_tokens: usize) -> usize {
    size * window_tokens.min(FULL_WINDOW_TOKENS) / FULL_WINDOW_TOKENS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thresholds_follow_the_window_and_an_override_only_brings_them_earlier() {
        let at = |window_tokens, auto_tokens| {
            let limits = Limits::new(&Policy { auto_tokens, ..Policy::default() }, window_tokens);
            (limits.auto_tokens, limits.hard_tokens)
        };
        assert_eq!(at(200_000, None), (167_000, 177_000));
        assert_eq!(at(1_000_000, None), (967_000, 977_000));
        assert_eq!(at(8192, None), (6841, 7251));
        assert_eq!(at(8192, Some(4000)), (4000, 7251));
        assert_eq!(at(8192, Some(8000)), (6841, 7251));
        assert_eq!(at(0, None), (0, 0));
    }
}
