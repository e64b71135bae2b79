//! How full a window is and what was compacted, for people and for programs.

use hearth_proto::v1::{Compaction, WindowUse};
use serde_json::{Value, json};

pub fn percent_full(window: &WindowUse) -> u64 {
    100 * u64::from(window.used_tokens) / u64::from(window.window_tokens.max(1))
}

pub fn window_json(window: &WindowUse) -> Value {
    json!({
        "used_tokens": window.used_tokens,
        "window_tokens": window.window_tokens,
        "compact_at_tokens": Some(window.compact_at_tokens).filter(|&tokens| tokens > 0),
    })
}

pub fn steps_json(steps: &[Compaction]) -> Value {
    let step = |step: &Compaction| {
        json!({
            "stage": step.stage,
            "tokens_before": step.tokens_before,
            "tokens_after": step.tokens_after,
            "breaks_prefix": step.breaks_prefix,
            "results": step.result_count,
            "failure": Some(&step.failure).filter(|failure| !failure.is_empty()),
        })
    };
    steps.iter().map(step).collect()
}

/// A phrase with no full stop.
pub fn describe(step: &Compaction) -> String {
    let Compaction { stage, tokens_before, tokens_after, result_count, failure, .. } = step;
    if !failure.is_empty() {
        return format!("not compacted: {failure} ({} in a row)", step.failures_in_a_row);
    }
    let results = match result_count {
        0 => String::new(),
        1 => ", 1 result".to_owned(),
        count => format!(", {count} results"),
    };
    format!("compacted from {tokens_before} to {tokens_after} tokens ({stage}{results})")
}
