//! Keeps a session of any length inside the model's window.
//!
//! The history is never changed. A stage looks at the [`View`], which is what the model sees, and
//! writes an [`Entry`] in the decision log. The view follows from the history and that log alone:
//! whatever depended on a clock, the pool, a model or a tokenizer is in the entry.
//!
//! A turn runs [`Compactor::trim`], then a summary if [`Compactor::summary_request`] asks for one,
//! then [`Compactor::fit`]. Each applies the entries that it returns.

mod budget;
mod choice;
mod clearing;
mod cuts;
mod declared;
mod log;
mod meter;
mod notices;
mod policy;
mod preview;
mod reactive;
mod recap;
mod restoration;
mod shown;
mod summary;
mod view;
mod wording;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::choice::ChoiceRequest;
pub use self::declared::{Edit, ToolUses, Trigger};
pub use self::log::{Decision, Entry, Failure, LogError, PartAt, Replacement, Stage};
use self::meter::Meter;
pub use self::policy::{Limits, Policy};
pub use self::preview::preview;
pub use self::reactive::Unfit;
pub use self::shown::{ResultState, ShownResult};
pub use self::summary::{Occasion, SummaryRequest};
pub use self::view::View;
use crate::Renderer;

/// The stages, for one model, window and policy.
#[derive(Clone, Copy)]
pub struct Compactor<'a> {
    /// The thresholds.
    pub limits: Limits,
    policy: &'a Policy,
    meter: Meter<'a>,
}

/// What a turn knows that its history does not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Situation<'a> {
    /// The time since the last turn.
    pub idle: Duration,
    /// The pool still holds the last turn's prompt. It is read only after a long idle time.
    pub prefix_is_cached: bool,
    /// A summary that was written in the background.
    pub prepared: Option<&'a Prepared>,
}

/// A decision that is not in the log yet. It holds while its view only grows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prepared {
    /// Which stage made it.
    pub stage: Stage,
    /// What it would do.
    pub decision: Decision,
    basis: u64,
}

impl Prepared {
    /// Clears `parts` of `view`.
    pub fn clearing(view: &View, stage: Stage, parts: Vec<PartAt>) -> Self {
        Self { stage, decision: Decision::Clear(parts), basis: view.basis() }
    }
}

impl<'a> Compactor<'a> {
    /// This costs nothing.
    pub fn new(renderer: &'a Renderer, policy: &'a Policy, window_tokens: usize) -> Self {
        let limits = Limits::new(policy, window_tokens);
        Self { limits, policy, meter: Meter::new(renderer, window_tokens) }
    }

    /// The length of the view's prompt, to within a few tokens a message.
    pub fn tokens(&self, view: &View) -> usize {
        self.meter.view(view)
    }

    /// The stages that need no model, cheapest first.
    pub fn trim(&self, view: &mut View, situation: &Situation) -> Result<Vec<Entry>, Unfit> {
        self.check_request(view)?;
        let mut entries = Vec::new();
        entries
            .extend(self.budget(view).map(|decision| self.record(view, Stage::Budget, decision)));
        entries.extend(self.snip(view).map(|decision| self.record(view, Stage::Snip, decision)));

        let has_slept = situation.idle.as_secs() >= self.policy.cold_after_seconds;
        if self.policy.cold && has_slept && !situation.prefix_is_cached {
            entries.extend(
                self.clear_cold(view).map(|decision| self.record(view, Stage::Cold, decision)),
            );
        } else if self.policy.warm {
            entries
                .extend(self.clearing_ahead(view).and_then(|prepared| self.adopt(view, &prepared)));
        }

        if let Some(prepared) = situation.prepared.filter(|_| self.is_due(view)) {
            let mut after = view.clone();
            let entry = self.adopt(&mut after, prepared);
            if !self.is_due(&after) {
                *view = after;
                entries.extend(entry);
            }
        }
        Ok(entries)
    }

    /// Logs `prepared`, unless the session has moved another way or it frees nothing by now.
    pub fn adopt(&self, view: &mut View, prepared: &Prepared) -> Option<Entry> {
        let is_ahead =
            matches!(prepared.decision, Decision::Cut { until, .. } if until > view.len());
        if prepared.basis != view.basis() || is_ahead {
            return None;
        }
        let mut after = view.clone();
        let entry = self.record(&mut after, prepared.stage, prepared.decision.clone());
        (entry.tokens_after < entry.tokens_before).then(|| {
            *view = after;
            entry
        })
    }

    fn is_due(&self, view: &View) -> bool {
        self.policy.auto && self.tokens(view) >= self.limits.auto_tokens
    }

    fn record(&self, view: &mut View, stage: Stage, decision: Decision) -> Entry {
        let failures = match (&decision, stage) {
            (Decision::Failure(_), _) => view.failures().saturating_add(1),
            (_, Stage::Memory | Stage::Auto | Stage::Manual | Stage::Clear) => 0,
            _ => view.failures(),
        };
        let mut entry = Entry {
            at: view.len(),
            stage,
            tokens_before: self.tokens(view),
            tokens_after: 0,
            breaks_prefix: view.is_rewritten_by(&decision),
            failures,
            decision,
        };
        view.apply(&entry);
        entry.tokens_after = self.tokens(view);
        entry
    }
}
