//! What an HTTP conversation fixed at its first turn, and what has been announced since.
//!
//! A change of tools or of date would rewrite the start of the prompt. It becomes a notice after the
//! newest message instead, and the notices are put back in place on every later turn.

use std::sync::Arc;

use hearth_context::{
    Day, Latches, Message, Tool,
    topology::{Notice, ToolSet},
};

use super::{divergence::tool_set_bytes, shelf::Key};

/// A conversation that changes more often than this starts again, at the cost of a miss.
const MOST_NOTICES: usize = 256;

#[derive(Clone)]
pub struct Setup {
    /// Names the tools that are in the prefix.
    pub first_tools: Key,
    pub latches: Latches,
    /// Equal for setups that render a history alike.
    identity: Key,
    offered: ToolSet,
    told_day: Option<Day>,
    /// With the index of the message that each follows.
    notices: Vec<(usize, Notice)>,
    pub bytes: usize,
}

/// What a request says of itself.
pub struct Offer<'a> {
    pub tools: &'a [Tool],
    pub tool_set: &'a ToolSet,
    pub tools_key: Key,
    /// `None` if the template does not show it.
    pub today: Option<Day>,
    pub thinking: Option<bool>,
}

impl Setup {
    pub fn new(offer: &Offer) -> Self {
        let offered = offer.tool_set.clone();
        let latches = Latches { day: offer.today, thinking: offer.thinking };
        Self {
            first_tools: offer.tools_key,
            latches,
            identity: offer.tools_key.then_text(&format!("{latches:?}")),
            told_day: offer.today,
            notices: Vec::new(),
            bytes: size_of::<Self>() + tool_set_bytes(&offered),
            offered,
        }
    }

    /// Whether a later turn can build on this.
    pub fn serves(&self, offer: &Offer) -> bool {
        self.notices.len() < MOST_NOTICES
            && (offer.thinking.is_none() || offer.thinking == self.latches.thinking)
    }

    pub fn offers(&self, tools: &ToolSet) -> bool {
        self.offered == *tools
    }

    pub fn offered_digest(&self) -> u128 {
        self.offered.digest().0
    }

    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    /// The setup of a later turn, whose newest message is at `index`.
    pub fn follow(self: &Arc<Self>, offer: &Offer, index: usize) -> Arc<Self> {
        let new_day = offer.today.filter(|&today| Some(today) != self.told_day);
        if new_day.is_none() && self.offers(offer.tool_set) {
            return Arc::clone(self);
        }
        let mut offered = self.offered.clone();
        let notices = offered.update(offer.tools).into_iter().chain(new_day.map(Notice::Date));
        let mut next = Self { offered, told_day: offer.today, ..Self::clone(self) };
        for notice in notices {
            let text = format!("{index} {notice:?}");
            next.identity = next.identity.then_text(&text);
            next.bytes += 2 * text.len();
            next.notices.push((index, notice));
        }
        Arc::new(next)
    }

    /// Names the prompt that this makes of a history.
    pub fn prompt_key(&self, history: Key) -> Key {
        history.then(self.identity.digest())
    }

    pub fn announce(&self, messages: &mut [Message]) {
        for (index, notice) in &self.notices {
            if let Some(message) = messages.get_mut(*index) {
                message.notices.push(notice.clone());
            }
        }
    }

    /// Undoes [`announce`](Self::announce).
    pub fn withdraw(&self, messages: &mut [Message]) {
        for (index, _) in &self.notices {
            if let Some(message) = messages.get_mut(*index) {
                message.notices.pop();
            }
        }
    }
}
