//! The result budget: the largest of a round's new results become previews.
//!
//! It touches only what the model has not been shown, so it never breaks the prefix.

use std::cmp::Reverse;

use super::preview::{preview, source_path};
use super::{Compactor, Decision, Replacement, ResultState, ShownResult, View};

/// Room for a preview's heading and a line from each end.
const LEAST_PREVIEW_CHARACTERS: usize = 200;

struct Candidate<'a> {
    shown: ShownResult<'a>,
    most_lines: usize,
    preview: Option<String>,
}

impl Candidate<'_> {
    fn text(&self) -> &str {
        self.preview.as_ref().unwrap_or(&self.shown.result.text)
    }

    fn shorten(&mut self, most_characters: usize) {
        let ShownResult { result, call, .. } = self.shown;
        let path = call.filter(|_| !result.is_error).and_then(|(_, call)| source_path(call));
        let path = path.unwrap_or_default();
        self.preview = Some(preview(&result.text, path, most_characters, self.most_lines));
    }
}

impl Compactor<'_> {
    pub(super) fn budget(&self, view: &View) -> Option<Decision> {
        let mut fresh = Vec::new();
        for shown in view.results().into_iter().filter(|shown| shown.state == ResultState::Fresh) {
            let most_lines = self.policy.line_caps.get(shown.tool()).copied().unwrap_or(usize::MAX);
            let mut candidate = Candidate { shown, most_lines, preview: None };
            if most_lines < usize::MAX && shown.result.text.lines().nth(most_lines).is_some() {
                candidate.shorten(usize::MAX);
            }
            fresh.push(candidate);
        }
        if self.policy.budget {
            let characters = |text: &str| text.chars().count();
            self.shorten_largest(&mut fresh, self.limits.budget_characters, characters);
            // Dense text could fill the window with fewer characters, and no summary would help.
            let opening_tokens = self.meter.framing(view).opening;
            let most_tokens = self.limits.hard_tokens.saturating_sub(opening_tokens) / 2;
            if fresh.iter().map(|result| result.text().len()).sum::<usize>() > most_tokens {
                self.shorten_largest(&mut fresh, most_tokens, |text| self.meter.text(text));
            }
        }
        fresh.sort_by_key(|result| result.shown.part);
        let replace = |it: Candidate| Some(Replacement { part: it.shown.part, text: it.preview? });
        let replacements: Vec<_> = fresh.into_iter().filter_map(replace).collect();
        (!replacements.is_empty()).then_some(Decision::Replace(replacements))
    }

    fn shorten_largest(&self, fresh: &mut [Candidate], most: usize, size: impl Fn(&str) -> usize) {
        let share = self.limits.budget_characters / fresh.len().max(1);
        let characters = share.min(self.limits.preview_characters).max(LEAST_PREVIEW_CHARACTERS);
        let mut sized: Vec<_> =
            fresh.iter_mut().map(|result| (size(result.text()), result)).collect();
        sized.sort_by_key(|(size, it)| (Reverse(*size), it.shown.part));
        let mut total: usize = sized.iter().map(|(size, _)| size).sum();
        for (before, candidate) in sized {
            if total > most && candidate.text().chars().nth(characters).is_some() {
                candidate.shorten(characters);
                total = total - before + size(candidate.text());
            }
        }
    }
}
