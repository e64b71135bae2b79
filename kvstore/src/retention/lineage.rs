//! Finds the earlier turn that a new turn continues.
//!
//! The earlier turn then counts as having returned, which is what the model learns from, and the
//! new turn supersedes it.

use super::{
    Followed, Retention, Slot, Turn, TurnId, Worth,
    class::{Class, Phase},
    history::History,
    marks::{LOOSE_BLOCKS, Placed},
    model::Stage,
};
use crate::BlockId;

/// A prompt that has less than this share of an earlier one is not its next turn.
const LEAST_SHARE: usize = 4;

/// What a prompt has from earlier turns.
#[derive(Default)]
struct Descent {
    /// Leading blocks.
    known_blocks: usize,
    /// The turn that it continues.
    previous: Option<Slot>,
}

impl Retention {
    /// Starts to follow a turn, in the slot of the oldest if all are taken. `None` if it has no
    /// blocks, or is running already.
    pub fn begin(&mut self, id: TurnId, chain: &[BlockId], turn: Turn) -> Option<Slot> {
        let end = *chain.last().filter(|_| !self.running.contains_key(&id))?;
        let Descent { known_blocks, previous } = self.descent(chain, &turn);
        let (mut history, mut shared_blocks) = (History::default(), known_blocks);
        if let Some(previous) = previous {
            let before = &self.turns[previous.index()];
            history = before.class.history;
            history.turns = history.turns.saturating_add(1);
            if let Phase::Waiting(stop) = before.class.phase {
                history.add_gap(stop, (self.now - before.since).as_secs_f32());
            }
            let is_whole = known_blocks + LOOSE_BLOCKS >= before.class.blocks;
            if is_whole {
                shared_blocks = before.shared_blocks.min(known_blocks);
            }
            self.supersede(previous, if is_whole { Phase::Continued } else { Phase::Abandoned });
        }

        let (slot, blocks) = (Slot::of(self.begun), chain.len());
        let new_blocks = blocks - known_blocks;
        let followed = Followed {
            id,
            number: self.begun,
            class: Class {
                phase: Phase::Running,
                turn,
                history,
                blocks,
                new_blocks,
                run_seconds: 0.0,
            },
            since: self.now,
            stage: Stage::default(),
            worth: Worth(0),
            end,
            shared_blocks,
            marks: Placed::default(),
        };
        self.replace(slot, followed);
        let placed = &mut self.turns[slot.index()].marks;
        if (1..blocks).contains(&shared_blocks) {
            self.marks.place_fork(slot, &chain[shared_blocks - 1], placed);
        }
        self.marks.place(slot, chain, shared_blocks.min(blocks - 1), placed);
        self.running.insert(id, slot);
        self.begun += 1;
        self.value(slot);
        Some(slot)
    }

    /// Notes a turn that has arrived at another worker, unless that one shares this pool.
    pub fn begin_elsewhere(&mut self, id: TurnId, chain: &[BlockId], turn: Turn) {
        if self.running.contains_key(&id) {
            return;
        }
        if let Some(previous) = self.descent(chain, &turn).previous.filter(|&at| self.is_live(at)) {
            self.supersede(previous, Phase::Moved);
        }
    }

    fn descent(&self, chain: &[BlockId], turn: &Turn) -> Descent {
        let Some((mark, known_blocks)) = self.marks.deepest(chain) else {
            return Descent::default();
        };
        let before = &self.turns[mark.slot.index()].class;
        let continues = before.turn.session == turn.session
            && (turn.session.is_some()
                || !mark.is_fork && LEAST_SHARE * known_blocks >= before.blocks);
        Descent { known_blocks, previous: continues.then_some(mark.slot) }
    }

    fn supersede(&mut self, slot: Slot, phase: Phase) {
        self.learn(slot, self.now, true);
        self.enter(slot, phase);
    }

    fn replace(&mut self, slot: Slot, turn: Followed) {
        let Some(place) = self.turns.get_mut(slot.index()) else { return self.turns.push(turn) };
        let oldest = std::mem::replace(place, turn);
        self.marks.remove(slot, &oldest.marks);
        self.timers.remove(&(oldest.stage_ends(), slot));
        if self.running.get(&oldest.id) == Some(&slot) {
            self.running.remove(&oldest.id);
        }
    }
}
