//! What a response says of its window, the same in every dialect.

use hearth_context::compaction::{Entry, Stage};
use hearth_kvstore::Owner;
use hearth_proto::v1;
use serde_json::{Value, json};

use super::Handover;
use crate::turn::{Outcome, ViewFacts};

#[derive(Default)]
pub struct Report {
    pub facts: ViewFacts,
    pub totals: Totals,
    pub handover: Option<Handover>,
    /// The client asked for a summary, and this turn's has failed.
    pub has_failed: bool,
    /// The usage of the summary's own request, and its output tokens.
    pub spent: Option<(v1::PromptUsage, u32)>,
    /// The response ends after its handover.
    pub is_paused: bool,
    /// Whose purge removes what the response leaves behind.
    pub owner: Owner,
}

/// What the view lacks of the request's history, whichever turn took it out.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub removed_tokens: usize,
    pub thinking: Cleared,
    pub tool_uses: Cleared,
}

#[derive(Clone, Copy, Default)]
pub struct Cleared {
    pub count: usize,
    pub tokens: usize,
}

impl Totals {
    pub fn add(&mut self, entry: &Entry) {
        self.removed_tokens += freed_tokens(entry);
    }

    pub fn add_edit(&mut self, entry: &Entry, count: usize) {
        self.add(entry);
        let cleared =
            if entry.stage == Stage::Thinking { &mut self.thinking } else { &mut self.tool_uses };
        cleared.count += count;
        cleared.tokens += freed_tokens(entry);
    }
}

impl Report {
    pub fn window_after(&self, outcome: &Outcome) -> Value {
        self.window(outcome.usage.prompt_tokens + outcome.output_tokens)
    }

    /// The `context_window` field, for a prompt and a reply of `used_tokens`.
    pub fn window(&self, used_tokens: u32) -> Value {
        let ViewFacts { compactions, window_tokens, compact_at_tokens, .. } = &self.facts;
        let step = |step: &v1::Compaction| {
            json!({
                "stage": step.stage,
                "tokens_before": step.tokens_before,
                "tokens_after": step.tokens_after,
                "breaks_prefix": step.breaks_prefix,
                "failure": (!step.failure.is_empty()).then_some(&step.failure),
            })
        };
        let paused_tokens =
            compactions.last().filter(|_| self.is_paused).map(|last| last.tokens_after);
        json!({
            "used_tokens": paused_tokens.unwrap_or(used_tokens),
            "window_tokens": window_tokens,
            "compact_at_tokens": (*compact_at_tokens > 0).then_some(compact_at_tokens),
            "removed_tokens": self.totals.removed_tokens,
            "compactions": compactions.iter().map(step).collect::<Value>(),
        })
    }
}

fn freed_tokens(entry: &Entry) -> usize {
    entry.tokens_before.saturating_sub(entry.tokens_after)
}
