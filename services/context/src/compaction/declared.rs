//! Clearing as a client declares it, in Anthropic's `context_management`.
//!
//! A trigger is judged on the view, and so on what earlier turns left uncleared. Clearing therefore
//! moves in steps, and the prefix holds between them.

use super::clearing::clear;
use super::{Compactor, Entry, PartAt, Prepared, Stage, View, wording};
use crate::{Part, Role};

const DEFAULT_TRIGGER_TOKENS: usize = 100_000;

/// One rule of a client's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Clears all thinking but that of the latest turns. A turn runs from one user message to the next.
    Thinking {
        /// How many turns keep theirs.
        kept_turns: usize,
    },
    /// Clears the oldest tool results.
    ToolUses(ToolUses),
}

/// When tool results are cleared, and which.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolUses {
    /// When to clear. By default, that is once the window is half full.
    pub trigger: Option<Trigger>,
    /// How many of the latest stay. Those that the model has not seen stay in any case.
    pub kept: usize,
    /// A step that would free less is not taken.
    pub least_tokens: usize,
    /// Tools whose results stay.
    pub excluded: Vec<String>,
    /// Tools whose calls lose their arguments too. `None` is all of them.
    pub with_inputs: Option<Vec<String>>,
}

/// What the view must pass for a step to be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// This many tokens.
    Tokens(usize),
    /// This many results that are not cleared.
    Uses(usize),
}

impl Compactor<'_> {
    /// Takes a step if `edit` calls for one. Also returns how many turns or uses it cleared.
    pub fn edit(&self, view: &mut View, edit: &Edit) -> Option<(Entry, usize)> {
        match edit {
            Edit::Thinking { kept_turns } => {
                let (parts, turns) = old_thinking(view, *kept_turns);
                Some((self.record(view, Stage::Thinking, clear(parts)?), turns))
            }
            Edit::ToolUses(rule) => {
                let (parts, uses) = self.old_uses(view, rule)?;
                let mut after = view.clone();
                let entry =
                    self.adopt(&mut after, &Prepared::clearing(view, Stage::Warm, parts))?;
                (entry.tokens_before - entry.tokens_after >= rule.least_tokens).then(|| {
                    *view = after;
                    (entry, uses)
                })
            }
        }
    }

    fn old_uses(&self, view: &View, rule: &ToolUses) -> Option<(Vec<PartAt>, usize)> {
        let mut results = view.results();
        results.retain(|shown| shown.result.text != wording::CLEARED);
        let default = Trigger::Tokens(self.limits.scaled(DEFAULT_TRIGGER_TOKENS));
        let is_triggered = match rule.trigger.unwrap_or(default) {
            Trigger::Tokens(tokens) => self.tokens(view) > tokens,
            Trigger::Uses(uses) => results.len() > uses,
        };
        if !is_triggered {
            return None;
        }
        let fresh_start = view.fresh_start();
        let names = |tools: &[String], tool: &str| tools.iter().any(|name| name == tool);
        results.retain(|shown| !names(&rule.excluded, shown.tool()));
        results.truncate(results.len().saturating_sub(rule.kept));
        results.retain(|shown| shown.part.message < fresh_start);

        let calls = results.iter().filter_map(|shown| shown.call);
        let inputs = calls.filter(|(_, call)| {
            rule.with_inputs.as_ref().is_none_or(|tools| names(tools, &call.name))
        });
        let parts = results.iter().map(|shown| shown.part).chain(inputs.map(|(at, _)| at));
        Some((parts.collect(), results.len()))
    }
}

fn old_thinking(view: &View, kept_turns: usize) -> (Vec<PartAt>, usize) {
    let (mut parts, mut turns, mut is_counted) = (Vec::new(), 0, false);
    let mut last_asked = None;
    for (at, part) in view.parts().rev() {
        match part {
            Part::Thinking(text) if !text.is_empty() => {
                turns += usize::from(!std::mem::replace(&mut is_counted, true));
                parts.extend((turns > kept_turns).then_some(at));
            }
            // Each message is looked through once, however many texts it has.
            Part::Text(_) if last_asked.replace(at.message) != Some(at.message) => {
                let message = &view.item(at.message).message;
                let is_answer = message.parts.iter().any(|part| matches!(part, Part::Result(_)));
                is_counted &= message.role != Role::User || is_answer;
            }
            _ => {}
        }
    }
    (parts, turns.saturating_sub(kept_turns))
}
