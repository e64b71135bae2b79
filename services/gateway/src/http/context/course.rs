//! A *course* is the compacted view of an HTTP client's history, as this gateway last left it.
//!
//! It is only a cache, found by tenant and content. Without it the history is replayed through the
//! stages that need no model and no clock, so every replica clears at the same turns.

use std::{sync::Arc, time::Instant};

use hearth_context::{
    Conversation, Digest, Message, Role,
    compaction::{Compactor, Edit, Entry, Situation, View},
};
use parking_lot::Mutex;

use super::report::Totals;
use crate::{
    auth::TenantName,
    cache::{Key, Shelf},
    compaction::{Ahead, Spent},
    turn::ResponseId,
};

const CAPACITY_BYTES: usize = 256 << 20;
/// A view's memory for each token, with the arguments and the bookkeeping of its messages.
const BYTES_PER_TOKEN: usize = 8;
/// A replay takes between once and twice this many turns one by one, and all before them as one. So
/// its cost follows the history's length, and its start moves only this often.
const REPLAYED_TURNS: usize = 256;

pub struct Courses(Shelf<Course>);

#[derive(Clone)]
pub struct Course {
    pub view: View,
    /// Where the view started before the gateway cut anything.
    pub echoed_start: usize,
    pub totals: Totals,
    pub last_turn: Instant,
    /// That turn's id, and its session in case the turn is not remembered.
    pub last_names: Option<(ResponseId, Arc<str>)>,
    pub spent: Spent,
    pub kept_as: Option<Key>,
    /// The work for the turn after the reply that has this digest. Whoever goes on first takes it.
    pub ahead: Arc<Mutex<Option<(Digest, Ahead)>>>,
}

impl Default for Courses {
    fn default() -> Self {
        Self(Shelf::new(CAPACITY_BYTES))
    }
}

impl Courses {
    /// The course of the longest known start of `conversation`, and the key of the whole.
    pub fn find(&self, root: Key, conversation: &Conversation) -> (Option<Course>, Key) {
        let system =
            conversation.system.iter().fold(root, |key, section| key.then(section.digest().0));
        let keys = conversation.messages.iter().scan(system, |key, message| {
            *key = key.then(message.digest().0).then_text(&format!("{:?}", message.notices));
            Some(*key)
        });
        let keys: Vec<_> = keys.collect();
        let known = keys.iter().rev().find_map(|&key| self.0.get(key));
        (known, keys.last().copied().unwrap_or(system))
    }

    /// Remembers `course`. The course that it grew from becomes the next to be forgotten.
    pub fn keep(&self, key: Key, mut course: Course, tokens: usize) {
        if let Some(before) = course.kept_as.replace(key) {
            self.0.demote(before);
        }
        self.0.put(key, course, BYTES_PER_TOKEN * tokens);
    }

    /// A view is found by its content and has no one session, so any purge takes all the tenant's.
    pub fn forget(&self, tenant: &TenantName) {
        self.0.retain(Key::root(tenant), |_, _| false);
    }
}

impl Course {
    /// Brings what is `known` up to the end of `conversation`. The last turn gets its edits, which
    /// are returned, and none of the policy's stages.
    pub fn advance(
        known: Option<Self>,
        mut conversation: Conversation,
        compactor: Compactor,
        edits: &[Edit],
    ) -> (Self, Vec<Entry>) {
        let messages = std::mem::take(&mut conversation.messages);
        let mut course = known.unwrap_or_else(|| Self::new(View::new(conversation.clone())));
        course.view.reopen(conversation);

        let known_count = course.view.len();
        let is_reply = |message: &Message| message.role == Role::Assistant;
        let turns = messages.iter().filter(|message| is_reply(message)).count();
        let first_turn = (turns / REPLAYED_TURNS).saturating_sub(1) * REPLAYED_TURNS;
        let mut turn = 0;
        for (index, message) in messages.into_iter().enumerate() {
            turn += usize::from(is_reply(&message));
            if index > known_count && turn > first_turn && is_reply(&message) {
                course.edit(compactor, edits);
                let trimmed = compactor.trim(&mut course.view, &Situation::default());
                trimmed.iter().flatten().for_each(|entry| course.totals.add(entry));
            }
            if index >= known_count {
                course.view.push_echoed(message);
            }
            if index == 0 && known_count == 0 {
                course.echoed_start = course.view.start();
            }
        }
        let entries = course.edit(compactor, edits);
        (course, entries)
    }

    fn new(view: View) -> Self {
        Self {
            view,
            echoed_start: 0,
            totals: Totals::default(),
            last_turn: Instant::now(),
            last_names: None,
            spent: Spent::default(),
            kept_as: None,
            ahead: Arc::default(),
        }
    }

    fn edit(&mut self, compactor: Compactor, edits: &[Edit]) -> Vec<Entry> {
        let step = |edit| {
            let (entry, count) = compactor.edit(&mut self.view, edit)?;
            self.totals.add_edit(&entry, count);
            Some(entry)
        };
        edits.iter().filter_map(step).collect()
    }
}
