//! Asking the model for a summary, and judging what it wrote.
//!
//! The request is a prefix of the session's own prompt and one more message, so nearly all of it is
//! cached. The last round is not summarised: it stays in view, word for word. A schema with bounded
//! strings holds the reply, so even a small model ends in time and in form.

use std::cmp::Reverse;

use serde_json::{Map, Value, json};

use super::reactive::LEAST_TEXT_TOKENS;
use super::recap::Recap;
use super::wording::{self, DRAFT, PARTS, SummaryPart};
use super::{Compactor, Decision, Entry, Failure, Prepared, Stage, View, notices};
use crate::{Conversation, Message, OutputFormat, Part, Role, ToolResult};

const MAX_RETRIES: u32 = 3;
/// Well under what prose and code average, so that a reply is seldom cut off.
const CHARACTERS_PER_TOKEN: usize = 2;
/// An allowance for the JSON keys and the punctuation around the notes.
const ENVELOPE_TOKENS: usize = 80;
/// With less room than this, none is spent on a draft.
const DRAFTING_TOKENS: usize = 4000;
/// Summarising less than this would not pay for the recap.
const LEAST_GAIN_TOKENS: usize = 20_000;
/// The growth of one turn that is allowed for, even if none has been seen.
const LEAST_LEAD_TOKENS: usize = 25_000;
const FIRST_REQUEST_TOKENS: usize = 10_000;

/// Why a summary is wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// A turn is waiting. There is a request only past the threshold.
    Auto,
    /// The session is idle. There is a request only if the next turn may pass the threshold.
    Ahead,
    /// The client asks, whatever the threshold and the breaker say.
    Manual {
        /// What the summary should attend to.
        instructions: Option<String>,
    },
}

/// A turn to run outside the session, with tools masked. It must not itself be compacted.
#[derive(Clone, Debug)]
pub struct SummaryRequest {
    /// Its input.
    pub conversation: Conversation,
    /// The form of its reply.
    pub output: OutputFormat,
    /// The length of its reply.
    pub max_tokens: u32,
    stage: Stage,
    view: View,
    /// The messages that the model is shown. All before their end are replaced.
    shown: std::ops::Range<usize>,
    retries: u32,
}

impl Compactor<'_> {
    /// `None` if no summary is due, or there is too little to summarise.
    pub fn summary_request(&self, view: &View, occasion: Occasion) -> Option<SummaryRequest> {
        let (stage, wishes) = match occasion {
            Occasion::Auto if self.is_due(view) => (Stage::Auto, None),
            Occasion::Ahead if self.is_nearly_due(view) => (Stage::Memory, None),
            Occasion::Manual { instructions } => (Stage::Manual, instructions),
            Occasion::Auto | Occasion::Ahead => return None,
        };
        let until = view.cuts().pop()?;
        let tokens = self.meter.between(view, view.start(), until);
        let least_tokens = self.limits.scaled(LEAST_GAIN_TOKENS).min(self.limits.auto_tokens / 4);
        if stage != Stage::Manual && (view.is_broken() || tokens < least_tokens) {
            return None;
        }

        let max_tokens = self.limits.summary_tokens;
        let parts = allot(max_tokens, tokens + self.meter.recap(view));
        let wishes = wishes.as_ref().or(self.policy.instructions.as_ref());
        let wishes = wishes.filter(|wishes| !wishes.trim().is_empty());
        let wishes = wishes.map(|wishes| self.meter.cut(wishes, max_tokens));
        let instruction = wording::summary_instruction(&parts, wishes.as_deref());
        let kept_tokens = self.meter.between(view, until, view.len());
        let needed = self.tokens(view) - kept_tokens + self.meter.text(&instruction) + max_tokens;
        let mut conversation = view.between(view.start(), until);
        conversation.messages.push(Message::new(Role::User, instruction));
        let request = SummaryRequest {
            conversation,
            output: OutputFormat::Schema(schema(&parts)),
            max_tokens: max_tokens as u32,
            stage,
            view: view.clone(),
            shown: view.start()..until,
            retries: 0,
        };
        let gap_tokens = needed.checked_sub(self.limits.window_tokens);
        Some(gap_tokens.and_then(|gap| self.reduce(&request, gap)).unwrap_or(request))
    }

    /// `request`, which overflowed by `gap_tokens`, without its oldest rounds. A fifth goes if the
    /// gap is not known. `None` if no progress can be made, or after three retries.
    pub fn shorten(
        &self,
        request: &SummaryRequest,
        gap_tokens: Option<usize>,
    ) -> Option<SummaryRequest> {
        let SummaryRequest { view, shown, retries, max_tokens, .. } = request;
        let wanted_tokens = match gap_tokens {
            Some(gap_tokens) => gap_tokens + *max_tokens as usize,
            None => self.meter.between(view, shown.start, shown.end) / 5,
        };
        let shorter = self.reduce(request, wanted_tokens).filter(|_| *retries < MAX_RETRIES);
        Some(SummaryRequest { retries: retries + 1, ..shorter? })
    }

    /// The cut that `reply` allows.
    pub fn read_summary(
        &self,
        request: &SummaryRequest,
        reply: &Message,
    ) -> Result<Prepared, Failure> {
        let (view, until) = (&request.view, request.shown.end);
        let notes = read_notes(reply)?;
        let mut recap = Recap::of(self, view, until, self.limits.scaled(FIRST_REQUEST_TOKENS));
        recap.notes = notes;
        let notices = notices::standing(view, until);
        let decision = Decision::Cut { until, recap: recap.write(), notices };
        let prepared = Prepared { stage: request.stage, decision, basis: view.basis() };
        self.adopt(&mut view.clone(), &prepared).ok_or(Failure::FreesNothing)?;
        Ok(prepared)
    }

    /// Logs how an attempt ended. A failure changes nothing but the breaker's count.
    pub fn conclude(&self, view: &mut View, attempt: Result<Prepared, Failure>) -> Entry {
        let adopted =
            attempt.and_then(|prepared| self.adopt(view, &prepared).ok_or(Failure::FreesNothing));
        adopted.unwrap_or_else(|failure| self.record(view, Stage::Auto, Decision::Failure(failure)))
    }

    /// Whether a round like the largest in view would pass the threshold.
    fn is_nearly_due(&self, view: &View) -> bool {
        let (cuts, auto_tokens) = (view.cuts(), self.limits.auto_tokens);
        let rounds = cuts.windows(2).map(|round| self.meter.between(view, round[0], round[1]));
        let lead_tokens = rounds.fold(self.limits.scaled(LEAST_LEAD_TOKENS), usize::max);
        let room_tokens = auto_tokens.saturating_sub(self.meter.framing(view).opening);
        self.policy.auto && self.tokens(view) + lead_tokens.min(room_tokens * 2 / 5) >= auto_tokens
    }

    /// Drops the oldest rounds, and then cuts the last one, which may be a reply that fills the window.
    fn reduce(&self, request: &SummaryRequest, tokens: usize) -> Option<SummaryRequest> {
        let mut shorter = self.without_oldest(request, tokens).unwrap_or_else(|| request.clone());
        let mut freed = self.meter.between(&request.view, request.shown.start, shorter.shown.start);
        let (_instruction, messages) = shorter.conversation.messages.split_last_mut()?;
        let mut messages: Vec<_> = messages.iter_mut().collect();
        messages.sort_by_key(|message| Reverse(message.text_bytes()));
        for message in messages {
            if freed < tokens {
                // With some to spare, since the gap is an estimate.
                freed += self.cut_middles(message, tokens - freed + LEAST_TEXT_TOKENS);
            }
        }
        (freed > 0).then_some(shorter)
    }

    /// Returns how many tokens that freed.
    fn cut_middles(&self, message: &mut Message, wanted_tokens: usize) -> usize {
        let mut freed = 0;
        for part in &mut message.parts {
            if let Part::Text(text) | Part::Thinking(text) | Part::Result(ToolResult { text, .. }) =
                part
            {
                let tokens = self.meter.text(text);
                let cut_tokens =
                    tokens.saturating_sub(LEAST_TEXT_TOKENS).min(wanted_tokens - freed);
                *text = self.meter.cut(text, tokens - cut_tokens).into_owned();
                freed += cut_tokens;
            }
        }
        message.generated.take_if(|_| freed > 0);
        freed
    }

    fn without_oldest(&self, request: &SummaryRequest, tokens: usize) -> Option<SummaryRequest> {
        let SummaryRequest { view, shown, .. } = request;
        let mut from = self.cut_past(view, shown.start, shown.end, tokens)?;
        // A reply that must lose its middle anyway keeps the request that it answers.
        let is_enough = self.meter.between(view, shown.start, from) >= tokens;
        let before = &view.item(from - 1).message;
        let answers_a_call = before.parts.iter().any(|part| matches!(part, Part::Result(_)));
        if !is_enough && before.role == Role::User && !answers_a_call {
            from = Some(from - 1).filter(|&request| request > shown.start)?;
        }
        let mut conversation = view.between(from, shown.end);
        if conversation.messages.first()?.role == Role::Assistant {
            conversation.messages.insert(0, Message::new(Role::User, wording::GAP));
        }
        conversation.messages.extend(request.conversation.messages.last().cloned());
        Some(SummaryRequest { conversation, shown: from..shown.end, ..request.clone() })
    }
}

/// The parts to write, each with its most characters. Notes on `source_tokens` stay well under that.
fn allot(max_tokens: usize, source_tokens: usize) -> Vec<(&'static SummaryPart, usize)> {
    let tokens = max_tokens.saturating_sub(ENVELOPE_TOKENS).min(source_tokens / 2);
    let draft = (tokens >= DRAFTING_TOKENS).then_some(&DRAFT);
    let parts: Vec<_> = draft.into_iter().chain(&PARTS).collect();
    let weights: usize = parts.iter().map(|part| part.weight).sum();
    let characters = |part: &SummaryPart| tokens * CHARACTERS_PER_TOKEN * part.weight / weights;
    parts.into_iter().map(|part| (part, characters(part).max(1))).collect()
}

fn schema(parts: &[(&SummaryPart, usize)]) -> Value {
    let mut properties = Map::new();
    for (part, most) in parts {
        let least = usize::from(part.is_needed);
        let text = json!({ "type": "string", "minLength": least, "maxLength": most });
        properties.insert(part.name.to_owned(), text);
    }
    let required: Vec<_> = properties.keys().collect();
    json!({ "type": "object", "properties": properties, "required": required })
}

fn read_notes(reply: &Message) -> Result<[String; PARTS.len()], Failure> {
    let text = reply.text();
    if reply.calls().next().is_some() {
        return Err(Failure::CalledTool);
    }
    if text.trim().is_empty() {
        return Err(Failure::Empty);
    }
    let written: Value = serde_json::from_str(&text).map_err(|_| Failure::Malformed)?;
    let mut notes: [String; PARTS.len()] = Default::default();
    for (part, note) in PARTS.iter().zip(&mut notes) {
        *note = written[part.name].as_str().ok_or(Failure::Malformed)?.trim().to_owned();
    }
    let says_something = notes.iter().any(|note| note.chars().any(char::is_alphanumeric));
    if says_something { Ok(notes) } else { Err(Failure::Empty) }
}
