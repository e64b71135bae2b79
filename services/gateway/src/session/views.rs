//! What the model sees of each session, read from the store and kept for as long as there is room.
//!
//! A view is only ever made by replaying stored turns and decisions, so it is the same after a restart
//! and on any gateway. One that is kept reads just the turns that it lacks, and one that is not reads
//! from the last cut: never more than a window's worth.

use std::{collections::VecDeque, sync::Arc};

use hearth_context::{
    Renderer,
    compaction::{Decision, Entry, PartAt, View},
};
use hearth_proto::v1;

use super::history;
use crate::{
    cache::{Key, Shelf},
    compaction::{self, Ahead},
    error::Error,
    store::{Decided, Store, Stored, TurnIndex, ViewMark},
};

const VIEWS_BYTES: usize = 128 << 20;
/// For a token's text and its id, and for a message's own parts.
const BYTES_PER_TOKEN: usize = 8;
const BYTES_PER_MESSAGE: usize = 512;

pub struct Views(Shelf<Kept>);

#[derive(Clone)]
pub struct Kept {
    pub tracked: Tracked,
    pub ahead: Option<Arc<Ahead>>,
}

/// A view, and where it stands in the store.
#[derive(Clone)]
pub struct Tracked {
    pub view: View,
    decision_count: u32,
    first_turn: u32,
    /// The number of each turn's first message, from `first_turn` to the turn that comes next.
    turn_starts: VecDeque<usize>,
}

impl Views {
    pub fn new() -> Self {
        Self(Shelf::new(VIEWS_BYTES))
    }

    /// The view as `session` has it. It blocks.
    pub fn current(
        &self,
        store: &Store,
        renderer: &Renderer,
        session: &Stored,
    ) -> Result<Kept, Error> {
        let mut kept = match self.0.get(key(session)).filter(|kept| kept.tracked.leads_to(session))
        {
            Some(kept) => kept,
            None => Kept { tracked: Tracked::at_last_cut(store, session)?, ahead: None },
        };
        kept.tracked.catch_up(store, renderer, session)?;
        Ok(kept)
    }

    pub fn keep(&self, session: &Stored, kept: Kept) {
        let view = &kept.tracked.view;
        let bytes = BYTES_PER_TOKEN * session.head.view.used_tokens.unwrap_or(0) as usize
            + BYTES_PER_MESSAGE * (view.len() - view.start());
        self.0.put(key(session), kept, bytes);
    }

    /// A new fork has its parent's turns and decisions, and so need not read and count them again.
    pub fn share(&self, parent: &Stored, fork: &Stored) {
        let tracked = self.0.read(key(parent), |kept| kept.tracked.clone());
        // It has no copy of the decisions from before its view.
        let can_catch_up = |it: &Tracked| it.decision_count >= fork.head.view.inherited_from;
        if let Some(tracked) = tracked.filter(can_catch_up) {
            self.keep(fork, Kept { tracked, ahead: None });
        }
    }

    /// It also ends the work on the session's next view.
    pub fn forget(&self, session: &Stored) {
        self.0.remove(key(session));
    }
}

/// Names what is kept of a session in memory. One that takes its id later has another.
pub fn key(session: &Stored) -> Key {
    Key::root(&session.key.tenant).then_text(&session.head.log.name)
}

impl Tracked {
    fn at_last_cut(store: &Store, session: &Stored) -> Result<Self, Error> {
        let ViewMark { start, first_turn, first_message, .. } = session.head.view;
        tracing::debug!(turns = session.turn_count - first_turn, "read a session's history");
        Ok(Self {
            view: View::starting_at(history::opening(store, session)?, start as usize),
            decision_count: 0,
            first_turn,
            turn_starts: [first_message as usize].into(),
        })
    }

    fn turn_count(&self) -> u32 {
        self.first_turn + self.turn_starts.len() as u32 - 1
    }

    fn leads_to(&self, session: &Stored) -> bool {
        let mark = &session.head.view;
        (mark.first_turn..=session.turn_count).contains(&self.turn_count())
            && self.decision_count <= mark.decision_count
    }

    fn catch_up(
        &mut self,
        store: &Store,
        renderer: &Renderer,
        session: &Stored,
    ) -> Result<(), Error> {
        let numbers = self.decision_count..session.head.view.decision_count;
        let log = entries(&store.decisions(session, numbers, self.view.start() as u64)?)?;
        let mut log = log.as_slice();
        self.view.replay([], &mut log);
        for index in self.turn_count()..session.turn_count {
            let first = self.turn_starts.back().copied().unwrap_or_default();
            let messages = history::messages(renderer, store.turn(session, TurnIndex(index))?)?;
            self.turn_starts.push_back(first + messages.len());
            // A cut may fall inside a turn.
            let unseen = messages.into_iter().skip(self.view.len() - first);
            self.view.replay(unseen, &mut log);
        }
        self.decision_count = session.head.view.decision_count;
        let passed_turns = self.position(self.view.start());
        self.turn_starts.drain(..passed_turns);
        self.first_turn += passed_turns as u32;
        Ok(())
    }

    /// The index in `turn_starts` of the turn that has `message`.
    fn position(&self, message: usize) -> usize {
        self.turn_starts.partition_point(|&start| start <= message).saturating_sub(1)
    }

    /// The records of `entries`, which follow this view's. `mark` is moved past them.
    pub fn log(&self, entries: &[Entry], mark: &mut ViewMark) -> Vec<Decided> {
        let record = |(number, entry): (u32, &Entry)| Decided {
            number,
            at: entry.at as u64,
            entry: entry.to_json(),
        };
        let records = (mark.decision_count..).zip(entries).map(record).collect();
        mark.decision_count += entries.len() as u32;
        (mark.pending_count, mark.pending_digest) = (0, 0);
        if let Some(start) = entries.iter().filter_map(Entry::start).max() {
            let position = self.position(start);
            mark.start = start as u64;
            mark.first_turn = self.first_turn + position as u32;
            mark.first_message = self.turn_starts[position] as u64;
        }
        records
    }

    /// All that the session's own client is told of `entry`. `shown` is the view before it.
    pub fn report(&self, entry: &Entry, shown: &View) -> v1::Compaction {
        let results = shown.results();
        let locate = |part: PartAt| {
            let position = self.position(part.message);
            let result = results.binary_search_by_key(&part, |shown| shown.part).ok()?;
            Some(v1::PartRef {
                turn_index: self.first_turn + position as u32,
                message_index: (part.message - self.turn_starts[position]) as u32,
                part_index: part.part as u32,
                call_id: results[result].result.call_id.clone(),
                attachment_index: None,
            })
        };
        v1::Compaction {
            results: compaction::changed_parts(entry).into_iter().filter_map(locate).collect(),
            summary: match &entry.decision {
                Decision::Cut { recap, .. } => recap.clone(),
                _ => String::new(),
            },
            wanted_files: entry.files(),
            ..compaction::report(entry)
        }
    }
}

pub fn entries(records: &[Decided]) -> Result<Vec<Entry>, Error> {
    // The parser's own message may quote a summary.
    let read = |record: &Decided| {
        let unreadable = format!("decision {} of the session is damaged, or newer", record.number);
        Entry::from_json(&record.entry).map_err(|_| Error::Damaged(unreadable))
    };
    records.iter().map(read).collect()
}
