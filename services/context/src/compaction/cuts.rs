//! Dropping the oldest rounds, with no model. No cut parts a call from its result.

use super::recap::Recap;
use super::{Compactor, Decision, Entry, Stage, View, notices};
use crate::Role;

impl View {
    /// The messages before which the view may be cut, in order. Its end counts if nothing is awaited.
    pub(super) fn cuts(&self) -> Vec<usize> {
        // For each message, how many results from there on answer a call before it.
        let mut awaited = vec![0_isize; self.items.len() + 1];
        for shown in self.results() {
            let first = shown.call.map_or(shown.part.message, |(call, _)| call.message + 1);
            awaited[first - self.start()] += 1;
            awaited[shown.part.message + 1 - self.start()] -= 1;
        }
        (1..awaited.len()).for_each(|index| awaited[index] += awaited[index - 1]);
        let is_cut = |&index: &usize| {
            let before = &self.item(index - 1).message;
            let follows_answer = before.role == Role::Assistant && before.calls().next().is_none();
            let opens_reply = index < self.len()
                && self.item(index).message.role == Role::Assistant
                && before.role != Role::Assistant;
            (follows_answer || opens_reply) && awaited[index - self.start()] == 0
        };
        (self.start() + 1..=self.len()).filter(is_cut).collect()
    }
}

impl Compactor<'_> {
    /// Empties the view, and closes the breaker. Tools and instructions stay as they are now.
    pub fn clear(&self, view: &mut View) -> Entry {
        let (until, recap) = (view.len(), String::new());
        let decision = Decision::Cut { until, recap, notices: notices::standing(view, until) };
        self.record(view, Stage::Clear, decision)
    }

    pub(super) fn snip(&self, view: &View) -> Option<Decision> {
        let is_due = self.tokens(view) >= self.limits.auto_tokens * 9 / 10;
        (self.policy.snip && is_due).then(|| self.large_step(view))?
    }

    /// Halves what follows the opening, so that the prefix then holds for many turns.
    pub(super) fn large_step(&self, view: &View) -> Option<Decision> {
        let tokens = self.meter.between(view, view.start(), view.len());
        let decision = self.drop_oldest(view, (tokens + self.meter.recap(view)) / 2)?;
        let entry = self.record(&mut view.clone(), Stage::Snip, decision);
        let is_large = entry.tokens_after + self.limits.scaled(20_000) <= entry.tokens_before;
        is_large.then_some(entry.decision)
    }

    /// The fewest rounds that hold `wanted_tokens`, or else all but the last.
    pub(super) fn drop_oldest(&self, view: &View, wanted_tokens: usize) -> Option<Decision> {
        let until = self.cut_past(view, view.start(), view.len(), wanted_tokens)?;
        let first_request_tokens = self.limits.window_tokens / 4;
        let recap = Recap::of(self, view, until, first_request_tokens).write();
        Some(Decision::Cut { until, recap, notices: notices::standing(view, until) })
    }

    /// The first cut inside `from..until` that has `wanted_tokens` before it, or else the last.
    pub(super) fn cut_past(
        &self,
        view: &View,
        from: usize,
        until: usize,
        wanted_tokens: usize,
    ) -> Option<usize> {
        let (mut last, mut tokens) = (from, 0);
        for cut in view.cuts().into_iter().filter(|&cut| from < cut && cut < until) {
            tokens += self.meter.between(view, last, cut);
            last = cut;
            if tokens >= wanted_tokens {
                break;
            }
        }
        (last > from).then_some(last)
    }
}
