//! The last resort: the prompt is counted exactly, and shrunk by its excess.
//!
//! What the model can best do without goes first. The new request's own text is never cut: if that
//! cannot fit, the turn is refused and the view stays as it was.

use std::cmp::Reverse;

use super::clearing::clear;
use super::recap::Recap;
use super::{
    Compactor, Decision, Entry, Limits, PartAt, Policy, Replacement, Stage, View, notices, wording,
};
use crate::{Part, Role};

/// A cut leaves this much of a text, which is enough to say what it was.
pub(super) const LEAST_TEXT_TOKENS: usize = 48;

/// No compaction can make room for a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "prompt is too long: {prompt_tokens} tokens > {most_tokens} maximum, even with the history \
     compacted: the new message cannot fit the window beside the system prompt and the tools, \
     which take {opening_tokens}"
)]
pub struct Unfit {
    /// The least that the prompt can have.
    pub prompt_tokens: usize,
    /// The most that it may have.
    pub most_tokens: usize,
    /// The system prompt's and the tools' share.
    pub opening_tokens: usize,
}

/// Frees some tokens, or else as many as it can.
type Step<'a> = fn(&Compactor<'a>, &View, usize) -> Option<Decision>;

impl<'a> Compactor<'a> {
    /// Brings the prompt under the hard stop, or failing that into the window. What the recap loses
    /// is lost to every later one, so the reply gives up half of its room first.
    pub fn fit(&self, view: &mut View) -> Result<Vec<Entry>, Unfit> {
        let Limits { hard_tokens, window_tokens, .. } = self.limits;
        let near_tokens = Limits::new(&Policy::off(), window_tokens).auto_tokens;
        let is_near = self.policy.reactive && self.tokens(view) >= near_tokens;
        if !is_near || self.meter.exactly(view) <= hard_tokens {
            return Ok(Vec::new());
        }
        // With no summary to come, the excess alone would break the prefix again on every turn.
        let mut after = view.clone();
        let step = (view.is_broken() || !self.policy.auto).then(|| self.large_step(view)).flatten();
        let first = step.map(|decision| self.record(&mut after, Stage::Reactive, decision));
        let last_tokens = window_tokens.saturating_sub(1);
        let mut shrink = |most_tokens, last: &[_]| self.shrink(&mut after, most_tokens, last);
        let rest = shrink(hard_tokens, &[])
            .or_else(|_| shrink(hard_tokens.midpoint(last_tokens), &[Self::shorten_recap]))
            .or_else(|_| {
                shrink(last_tokens, &[Self::shorten_recap, Self::clear_all, Self::drop_recap])
            })?;
        *view = after;
        Ok(first.into_iter().chain(rest).collect())
    }

    /// Brings the prompt down to `most_tokens`, or changes nothing. `last` follow the usual steps.
    fn shrink(
        &self,
        view: &mut View,
        most_tokens: usize,
        last: &[Step<'a>],
    ) -> Result<Vec<Entry>, Unfit> {
        let steps: [Step<'a>; 6] = [
            Self::drop_outdated,
            Self::clear_oldest,
            Self::drop_oldest,
            Self::cut_results,
            Self::cut_replies,
            Self::clear_arguments,
        ];
        let (mut after, mut entries) = (view.clone(), Vec::new());
        let mut tokens = self.meter.exactly(view);
        for &step in steps.iter().chain(last) {
            if tokens > most_tokens {
                entries.extend(self.take(step, &mut after, &mut tokens, most_tokens));
            }
        }
        if tokens > most_tokens {
            return Err(self.unfit(view, tokens, most_tokens));
        }
        *view = after;
        Ok(entries)
    }

    /// Refuses a request that plainly cannot fit, before any work is spent on a summary.
    pub(super) fn check_request(&self, view: &View) -> Result<(), Unfit> {
        let fresh_start = view.fresh_start();
        let fresh = view.parts().rev().take_while(|(at, _)| at.message >= fresh_start);
        let texts = fresh.filter_map(|(_, part)| match part {
            Part::Text(text) => Some(text),
            _ => None,
        });
        let (texts, Limits { window_tokens, .. }) = (texts.collect::<Vec<_>>(), self.limits);
        let opening_tokens = self.meter.framing(view).opening;
        let bytes: usize = texts.iter().map(|text| text.len()).sum();
        if !self.policy.reactive || opening_tokens + bytes < window_tokens {
            return Ok(());
        }
        let tokens = opening_tokens + texts.iter().map(|text| self.meter.text(text)).sum::<usize>();
        if tokens < window_tokens {
            return Ok(());
        }
        Err(self.unfit(view, tokens, window_tokens.saturating_sub(1)))
    }

    fn unfit(&self, view: &View, prompt_tokens: usize, most_tokens: usize) -> Unfit {
        Unfit { prompt_tokens, most_tokens, opening_tokens: self.meter.framing(view).opening }
    }

    /// Asks `step` for the excess, and for more while the exact count shows that it fell short.
    fn take(
        &self,
        step: Step<'a>,
        view: &mut View,
        tokens: &mut usize,
        most: usize,
    ) -> Option<Entry> {
        let (before, tokens_before) = (view.clone(), *tokens);
        let (mut wanted_tokens, mut taken) = (tokens_before - most, None::<Entry>);
        for attempt in 0.. {
            let decision = step(self, &before, wanted_tokens)?;
            if taken.as_ref().is_none_or(|entry| entry.decision != decision) {
                *view = before.clone();
                taken = Some(self.record(view, Stage::Reactive, decision));
                *tokens = self.meter.exactly(view);
            }
            if *tokens <= most || wanted_tokens >= tokens_before {
                break;
            }
            wanted_tokens += (*tokens - most) << attempt;
        }
        taken
    }

    /// A cut announces again what a later message may since have changed.
    fn drop_outdated(&self, view: &View, _: usize) -> Option<Decision> {
        let (until, recap) = (view.start(), &view.recap.message);
        let notices = notices::standing(view, until);
        let is_fewer = notices.len() < recap.notices.len();
        is_fewer.then(|| Decision::Cut { until, recap: recap.text().into_owned(), notices })
    }

    fn cut_results(&self, view: &View, wanted_tokens: usize) -> Option<Decision> {
        let results = view.results().into_iter();
        let texts = results.map(|shown| (shown.part, shown.result.text.as_str()));
        self.cut_largest(view, texts.collect(), wanted_tokens)
    }

    fn cut_replies(&self, view: &View, wanted_tokens: usize) -> Option<Decision> {
        let texts = view.parts().filter_map(|(at, part)| match part {
            Part::Text(text) | Part::Thinking(text) => (view.item(at.message).message.role
                == Role::Assistant)
                .then_some((at, text.as_str())),
            _ => None,
        });
        self.cut_largest(view, texts.collect(), wanted_tokens)
    }

    fn cut_largest(
        &self,
        view: &View,
        mut texts: Vec<(PartAt, &str)>,
        mut wanted_tokens: usize,
    ) -> Option<Decision> {
        texts.sort_by_key(|(part, _)| Reverse(self.meter.part(view, *part)));
        let mut replacements = Vec::new();
        for (part, text) in texts {
            let tokens = self.meter.part(view, part);
            let freed_tokens = wanted_tokens.min(tokens.saturating_sub(LEAST_TEXT_TOKENS));
            if freed_tokens > 0 {
                let text = self.meter.cut(text, tokens - freed_tokens).into_owned();
                replacements.push(Replacement { part, text });
                wanted_tokens -= freed_tokens;
            }
        }
        (!replacements.is_empty()).then_some(Decision::Replace(replacements))
    }

    fn clear_arguments(&self, view: &View, _: usize) -> Option<Decision> {
        let calls = view.parts().filter(|(_, part)| matches!(part, Part::Call(_)));
        let large = calls.filter(|(at, _)| self.meter.part(view, *at) > LEAST_TEXT_TOKENS);
        clear(large.map(|(at, _)| at).collect())
    }

    /// For a round of more calls than the window has room for, even when each is cut short.
    fn clear_all(&self, view: &View, _: usize) -> Option<Decision> {
        let cleared_tokens = self.meter.text(wording::CLEARED);
        let parts = view.parts().filter(|(at, part)| {
            matches!(part, Part::Call(_) | Part::Result(_))
                && self.meter.part(view, *at) > cleared_tokens
        });
        clear(parts.map(|(at, _)| at).collect())
    }

    fn shorten_recap(&self, view: &View, wanted_tokens: usize) -> Option<Decision> {
        let mut recap = Recap::read(&view.recap.message.text());
        recap.shed(self, wanted_tokens);
        Self::replace_recap(view, recap.write())
    }

    fn drop_recap(&self, view: &View, _: usize) -> Option<Decision> {
        Self::replace_recap(view, wording::GAP.to_owned())
    }

    fn replace_recap(view: &View, recap: String) -> Option<Decision> {
        let until = view.start();
        let notices = notices::standing(view, until);
        (view.recap.message.text_bytes() > recap.len()).then_some(Decision::Cut {
            until,
            recap,
            notices,
        })
    }
}
