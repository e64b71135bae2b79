//! Micro-compaction: stale results give way to a placeholder, and their calls stay.
//!
//! The warm rule reads only the view, so a replica that replays a history clears at the same turns.

use super::restoration::skill_of;
use super::{
    Compactor, Decision, PartAt, Prepared, ResultState, ShownResult, Stage, View, wording,
};

/// The latest results are never stale.
const KEPT_RESULTS: usize = 5;
/// No smaller step is worth a cache break.
const WARM_STEP_TOKENS: usize = 20_000;

impl Compactor<'_> {
    /// The results that may be cleared, oldest first.
    pub fn stale<'v>(&self, view: &'v View) -> Vec<ShownResult<'v>> {
        self.clearable(view, KEPT_RESULTS)
    }

    /// What warm clearing would do now, whether or not the policy runs it on a turn.
    ///
    /// It waits for half of the window to fill, and for a step that frees at least as many tokens as
    /// it makes the workers compute again. Failed calls teach the model most, so they go only if the
    /// window would still be half full.
    pub fn clearing_ahead(&self, view: &View) -> Option<Prepared> {
        let trigger_tokens = (self.limits.window_tokens / 2).min(self.limits.auto_tokens);
        let excess_tokens = self.tokens(view).checked_sub(trigger_tokens)?;
        let (mut parts, mut freed_tokens) = (Vec::new(), 0);
        for (shown, tokens) in self.in_clearing_order(view, KEPT_RESULTS) {
            if !shown.result.is_error || freed_tokens <= excess_tokens {
                parts.push(shown.part);
                freed_tokens += tokens;
            }
        }
        parts.sort_unstable();
        let rewritten_tokens = self.meter.between(view, parts.first()?.message, view.fresh_start());
        let moved_tokens = rewritten_tokens.saturating_sub(freed_tokens);
        let recomputed_tokens = if self.policy.edit_cache { 0 } else { moved_tokens };
        let repays = freed_tokens >= recomputed_tokens.max(self.limits.scaled(WARM_STEP_TOKENS));
        repays.then(|| Prepared::clearing(view, Stage::Warm, parts))
    }

    pub(super) fn clear_cold(&self, view: &View) -> Option<Decision> {
        clear(self.stale(view).iter().map(|shown| shown.part).collect())
    }

    /// The fewest results that free `wanted_tokens`, or else all that have been sent.
    pub(super) fn clear_oldest(&self, view: &View, wanted_tokens: usize) -> Option<Decision> {
        let (mut parts, mut freed_tokens) = (Vec::new(), 0);
        for (shown, tokens) in self.in_clearing_order(view, 0) {
            if freed_tokens < wanted_tokens {
                parts.push(shown.part);
                freed_tokens += tokens;
            }
        }
        clear(parts)
    }

    /// Oldest first and failed calls last, each with the tokens that it frees.
    fn in_clearing_order<'v>(&self, view: &'v View, kept: usize) -> Vec<(ShownResult<'v>, usize)> {
        let placeholder_tokens = self.meter.text(wording::CLEARED);
        let mut results = self.clearable(view, kept);
        results.sort_by_key(|shown| shown.result.is_error);
        let freed = |part| self.meter.part(view, part) - placeholder_tokens;
        results.into_iter().map(|shown| (shown, freed(shown.part))).collect()
    }

    fn clearable<'v>(&self, view: &'v View, kept: usize) -> Vec<ShownResult<'v>> {
        let placeholder_tokens = self.meter.text(wording::CLEARED);
        let fresh_start = view.fresh_start();
        let mut results = view.results();
        results.truncate(results.len().saturating_sub(kept));
        results.retain(|shown| {
            let is_kept = self.policy.kept_tools.iter().any(|tool| tool == shown.tool())
                || shown.call.is_some_and(|(_, call)| skill_of(call).is_some());
            !is_kept
                && shown.state != ResultState::Cleared
                && shown.part.message < fresh_start
                && self.meter.part(view, shown.part) > placeholder_tokens
        });
        results
    }
}

pub(super) fn clear(parts: Vec<PartAt>) -> Option<Decision> {
    (!parts.is_empty()).then_some(Decision::Clear(parts))
}
