//! Asking the model which results it is done with.
//!
//! As for a summary, the request is a cached prefix and one more message, and nothing of it enters
//! the session. A schema allows only the numbers on offer, and a failed call is never among them.

use serde::Deserialize;
use serde_json::json;

use super::{Compactor, PartAt, Prepared, ShownResult, Stage, View, wording};
use crate::{Conversation, Message, OutputFormat, Role};

/// The model is asked again once this much more has become stale.
const STEP_TOKENS: usize = 20_000;
const MOST_OFFERED: usize = 32;
/// How much of a call is quoted, to tell its result from the others.
const CALL_TOKENS: usize = 32;
const ENVELOPE_TOKENS: usize = 16;
const TOKENS_A_NUMBER: usize = 4;

/// A turn to run outside the session, with tools masked.
#[derive(Clone, Debug)]
pub struct ChoiceRequest {
    /// Its input.
    pub conversation: Conversation,
    /// The form of its reply.
    pub output: OutputFormat,
    /// The length of its reply.
    pub max_tokens: u32,
    offered: Vec<PartAt>,
    view: View,
}

#[derive(Deserialize)]
struct Answer {
    done_with: Vec<usize>,
}

impl Compactor<'_> {
    /// `None` unless a call is pending, and enough is stale after the result last `asked` about.
    pub fn choice_request(&self, view: &View, asked: Option<PartAt>) -> Option<ChoiceRequest> {
        view.messages().next_back().filter(|_| self.policy.chosen)?.1.calls().next()?;
        let until = view.cuts().pop()?;
        let mut stale = self.stale(view);
        stale.retain(|shown| !shown.result.is_error && shown.part.message < until);
        stale.drain(..stale.len().saturating_sub(MOST_OFFERED));
        let offered: Vec<_> = stale.iter().map(|shown| shown.part).collect();
        let unasked = offered.iter().filter(|&&part| Some(part) > asked);
        let tokens: usize = unasked.map(|&part| self.meter.part(view, part)).sum();
        if tokens < self.limits.scaled(STEP_TOKENS).max(1) {
            return None;
        }

        let mut conversation = view.between(view.start(), until);
        let calls = stale.iter().map(|shown| self.quote_call(shown));
        conversation.messages.push(Message::new(Role::User, wording::choice_instruction(calls)));
        let numbers = json!({ "enum": Vec::from_iter(1..=offered.len()) });
        let list = json!({ "type": "array", "items": numbers, "maxItems": offered.len() });
        let schema = json!({ "type": "object", "properties": { "done_with": list }, "required": ["done_with"] });
        Some(ChoiceRequest {
            conversation,
            output: OutputFormat::Schema(schema),
            max_tokens: (ENVELOPE_TOKENS + TOKENS_A_NUMBER * offered.len()) as u32,
            offered,
            view: view.clone(),
        })
    }

    fn quote_call(&self, shown: &ShownResult) -> String {
        let call = shown.call.map(|(_, call)| format!("{} {}", call.name, call.arguments));
        let call = call.unwrap_or_default();
        self.meter.cut(&call, CALL_TOKENS).replace('\n', " ")
    }
}

impl ChoiceRequest {
    /// The latest result on offer.
    pub fn last_offered(&self) -> Option<PartAt> {
        self.offered.last().copied()
    }

    /// The clearing that `reply` asks for. `None` if it names nothing, or is not an answer.
    pub fn read(&self, reply: &Message) -> Option<Prepared> {
        let Answer { done_with } = serde_json::from_str(&reply.text()).ok()?;
        let named = (1..).zip(&self.offered).filter(|(number, _)| done_with.contains(number));
        let parts: Vec<_> = named.map(|(_, &part)| part).collect();
        (!parts.is_empty()).then(|| Prepared::clearing(&self.view, Stage::Chosen, parts))
    }
}
