//! What the model sees: a fold over the history and the log.
//!
//! It holds nothing that is out of view, so its size follows the window and not the session's age.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use serde_json::json;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::meter::{Framing, Size};
use super::{Decision, Entry, PartAt, ResultState, wording};
use crate::topology::Notice;
use crate::{Conversation, Message, Part, Role};

/// After this many failed summaries in a row, only a client can ask for another.
const MAX_FAILURES: u32 = 3;

/// A session as the model sees it. A clone shares the messages.
#[derive(Clone, Debug)]
pub struct View {
    pub(super) opening: Arc<Opening>,
    /// Stands for the messages before `start`.
    pub(super) recap: Arc<Item>,
    start: usize,
    pub(super) items: Vec<Arc<Item>>,
    failures: u32,
}

#[derive(Debug)]
pub(super) struct Opening {
    pub conversation: Conversation,
    pub framing: OnceLock<Framing>,
}

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub message: Message,
    /// The parts that are no longer whole.
    pub edits: BTreeMap<usize, ResultState>,
    pub size: OnceLock<Size>,
}

impl Item {
    fn new(message: Message) -> Arc<Self> {
        Arc::new(Self { message, edits: BTreeMap::new(), size: OnceLock::new() })
    }

    fn recap(text: &str, notices: &[Notice]) -> Arc<Self> {
        Self::new(Message { notices: notices.to_vec(), ..Message::new(Role::User, text) })
    }
}

impl View {
    /// The view of a history that begins with `opening`.
    pub fn new(opening: Conversation) -> Self {
        Self::starting_at(opening, 0)
    }

    /// A view whose next message is number `start`, which a cut in the log has named.
    pub fn starting_at(mut conversation: Conversation, start: usize) -> Self {
        let items = conversation.messages.drain(..).map(Item::new).collect();
        let opening = Arc::new(Opening { conversation, framing: OnceLock::new() });
        Self { opening, recap: Item::recap("", &[]), start, items, failures: 0 }
    }

    /// Takes the history's next `messages`, and applies each entry of `log` where it was written.
    /// The entries that belong after later messages are left in `log`.
    pub fn replay(&mut self, messages: impl IntoIterator<Item = Message>, log: &mut &[Entry]) {
        let mut messages = messages.into_iter();
        loop {
            while let Some((entry, rest)) = log.split_first()
                && entry.at <= self.len()
            {
                self.apply(entry);
                *log = rest;
            }
            let Some(message) = messages.next() else { return };
            self.push(message);
        }
    }

    /// Takes the history's next message.
    pub fn push(&mut self, message: Message) {
        self.items.push(Item::new(message));
    }

    /// Takes the next message of a history that a client keeps. That may open with a recap which the
    /// client was handed, and which the next one then builds on.
    pub fn push_echoed(&mut self, message: Message) {
        let is_recap =
            |part: &Part| matches!(part, Part::Text(text) if text.starts_with(wording::RECAP));
        if self.is_empty() && matches!(&message.parts[..], [part] if is_recap(part)) {
            (self.recap, self.start) = (Item::new(message), 1);
        } else {
            self.push(message);
        }
    }

    /// Puts another system prompt and other tools before the same messages.
    pub fn reopen(&mut self, opening: Conversation) {
        if opening != self.opening.conversation {
            self.opening = Self::new(opening).opening;
        }
    }

    /// Takes the log's next entry. What it says of messages that are out of view is ignored.
    pub fn apply(&mut self, entry: &Entry) {
        self.failures = entry.failures;
        match &entry.decision {
            Decision::Replace(replacements) => {
                replacements.iter().for_each(|it| self.edit(it.part, Some(&it.text)));
            }
            Decision::Clear(parts) => parts.iter().for_each(|&part| self.edit(part, None)),
            Decision::Cut { until, recap, notices } => {
                let count = until.saturating_sub(self.start).min(self.items.len());
                self.items.drain(..count);
                self.start += count;
                self.recap = Item::recap(recap, notices);
            }
            Decision::Failure(_) => {}
        }
    }

    /// How many messages the history has.
    pub fn len(&self) -> usize {
        self.start + self.items.len()
    }

    /// Whether the history has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first message in view.
    pub fn start(&self) -> usize {
        self.start
    }

    /// How many summaries in a row have failed.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Whether automatic summaries have stopped.
    pub fn is_broken(&self) -> bool {
        self.failures >= MAX_FAILURES
    }

    /// What a prompt is rendered from.
    pub fn conversation(&self) -> Conversation {
        self.between(self.start, self.len())
    }

    /// The messages after the last reply, as they are shown.
    pub fn fresh(&self) -> Vec<Message> {
        let items = &self.items[self.fresh_start() - self.start..];
        items.iter().map(|item| item.message.clone()).collect()
    }

    /// The opening, the recap and the messages in `from..until`.
    pub(super) fn between(&self, from: usize, until: usize) -> Conversation {
        let mut conversation = self.opening.conversation.clone();
        let (recap, messages) = (&self.recap.message, &mut conversation.messages);
        let has_text = !recap.text().is_empty();
        messages.extend(has_text.then(|| recap.clone()));
        messages.extend((from..until).map(|index| self.item(index).message.clone()));
        if let Some(first) = messages.first_mut().filter(|_| !has_text) {
            first.notices.splice(..0, recap.notices.iter().cloned());
        }
        conversation
    }

    pub(super) fn item(&self, index: usize) -> &Item {
        &self.items[index - self.start]
    }

    pub(super) fn messages(&self) -> impl DoubleEndedIterator<Item = (usize, &Message)> {
        (self.start..self.len()).map(|index| (index, &self.item(index).message))
    }

    pub(super) fn parts(&self) -> impl DoubleEndedIterator<Item = (PartAt, &Part)> {
        self.messages().flat_map(|(message, Message { parts, .. })| {
            parts.iter().enumerate().map(move |(part, it)| (PartAt { message, part }, it))
        })
    }

    /// The first message that the model has not been shown.
    pub(super) fn fresh_start(&self) -> usize {
        let last_reply = self.messages().rfind(|(_, message)| message.role == Role::Assistant);
        last_reply.map_or(self.start, |(index, _)| index + 1)
    }

    /// A digest of the recap and the start, which changes with each cut.
    pub(super) fn basis(&self) -> u64 {
        xxh3_64_with_seed(self.recap.message.text().as_bytes(), self.start as u64)
    }

    pub(super) fn is_rewritten_by(&self, decision: &Decision) -> bool {
        let fresh_start = self.fresh_start();
        match decision {
            Decision::Replace(all) => all.iter().any(|it| it.part.message < fresh_start),
            Decision::Clear(parts) => parts.iter().any(|part| part.message < fresh_start),
            Decision::Cut { .. } => true,
            Decision::Failure(_) => false,
        }
    }

    /// Replaces a part's text, or else clears it.
    fn edit(&mut self, at: PartAt, preview: Option<&str>) {
        let index = at.message.checked_sub(self.start);
        let Some(item) = index.and_then(|index| self.items.get_mut(index)) else { return };
        let item = Arc::make_mut(item);
        match item.message.parts.get_mut(at.part) {
            Some(Part::Result(result)) => result.text = preview.unwrap_or(wording::CLEARED).into(),
            Some(Part::Text(text) | Part::Thinking(text)) => *text = preview.unwrap_or("").into(),
            Some(Part::Call(call)) => call.arguments = json!({}),
            None => return,
        }
        let state = if preview.is_some() { ResultState::Replaced } else { ResultState::Cleared };
        item.edits.insert(at.part, state);
        item.message.generated = None;
        item.size = OnceLock::new();
    }
}
