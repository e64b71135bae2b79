//! Follows turns through their lives, and says what each one's blocks are worth: the returns to be
//! expected for each second that they are held.
//!
//! ```text
//! begin ──▶ running ──end──▶ waiting ──next turn──▶ continued | abandoned | moved
//!                               └──────close──────▶ closed
//! ```
//!
//! It is a synchronous machine that takes the time as an argument, and knows nothing of what a tier
//! holds. A turn is valued again only when its phase changes or its age has grown by √2.

mod adoption;
mod class;
mod hint;
mod history;
mod lineage;
mod marks;
mod model;
#[cfg(test)]
mod tests;
mod traffic;

use std::{collections::BTreeSet, num::NonZeroU16, time::Duration};

use class::{Class, Phase};
use hashbrown::HashMap;
pub use hint::{Eviction, Hint, Prospect, SessionId, Stop, Turn, TurnId, Waiting};
use marks::{Marks, Placed};
use model::{Model, Stage};
use traffic::Traffic;

use crate::BlockId;

/// The latest turns that are followed. The blocks of older ones are ranked by their last use.
const MOST_TURNS: usize = 32_768;
/// A turn is due if it is worth a return in this many seconds, or in as many as it has waited.
const DUE_SECONDS: f32 = 60.0;

/// Names a turn until [`MOST_TURNS`] more have begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(NonZeroU16);

impl Slot {
    fn of(number: u64) -> Self {
        Self(NonZeroU16::MIN.saturating_add((number % MOST_TURNS as u64) as u16))
    }

    pub fn index(self) -> usize {
        usize::from(self.0.get()) - 1
    }
}

/// Orders turns by expected returns a second, and equal ones by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Worth(pub u64);

impl Worth {
    fn new(returns_per_second: f32, number: u64) -> Self {
        // The bits of floats that are not negative sort as the floats do.
        Self(u64::from(returns_per_second.to_bits()) << 32 | u64::from(number as u32))
    }

    fn returns_per_second(self) -> f32 {
        f32::from_bits((self.0 >> 32) as u32)
    }
}

struct Followed {
    id: TurnId,
    number: u64,
    class: Class,
    /// When its phase began.
    since: Duration,
    stage: Stage,
    worth: Worth,
    end: BlockId,
    /// Leading blocks that it has in common with another branch.
    shared_blocks: usize,
    marks: Placed,
}

impl Followed {
    fn stage_ends(&self) -> Duration {
        self.since.saturating_add(self.stage.end())
    }
}

pub(crate) struct Retention {
    turns: Vec<Followed>,
    begun: u64,
    running: HashMap<TurnId, Slot>,
    marks: Marks,
    model: Model,
    /// When each turn's stage ends.
    timers: BTreeSet<(Duration, Slot)>,
    now: Duration,
    traffic: Traffic,
    /// The turns whose worth has changed. The owner drains it after each call.
    pub revalued: Vec<Slot>,
}

impl Retention {
    pub fn new() -> Self {
        Self {
            turns: Vec::new(),
            begun: 0,
            running: HashMap::new(),
            marks: Marks::default(),
            model: Model::new(),
            timers: BTreeSet::new(),
            now: Duration::ZERO,
            traffic: Traffic::default(),
            revalued: Vec::new(),
        }
    }

    /// Returns how much time has passed. It never runs backward.
    pub fn advance(&mut self, now: Duration) -> Duration {
        let elapsed = now.saturating_sub(self.now);
        self.now += elapsed;
        while let Some(&(due, slot)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            self.learn(slot, due, false);
            let turn = &mut self.turns[slot.index()];
            let Some(stage) = turn.stage.next() else { continue };
            turn.stage = stage;
            self.value(slot);
            let turn = &self.turns[slot.index()];
            if matches!(turn.class.phase, Phase::Waiting(_)) {
                self.traffic.add_worth(turn.worth.returns_per_second(), due - turn.since);
            }
        }
        elapsed
    }

    /// `None` for a turn that is not running.
    pub fn end(&mut self, id: TurnId, chain: &[BlockId], stop: Stop) -> Option<Slot> {
        let slot = self.running.remove(&id)?;
        let turn = &mut self.turns[slot.index()];
        if let Some(&end) = chain.last().filter(|&&end| end != turn.end) {
            turn.end = end;
            let prompt_blocks = turn.class.blocks.min(chain.len() - 1);
            self.marks.place(slot, chain, prompt_blocks, &mut turn.marks);
        }
        if turn.class.phase == Phase::Running {
            let seconds = (self.now - turn.since).as_secs_f32();
            turn.class.run_seconds = seconds;
            turn.class.history.run_seconds.add(seconds);
            self.traffic.add_end(stop, seconds);
            self.enter(slot, Phase::Waiting(stop));
        }
        Some(slot)
    }

    /// It looks at every turn.
    pub fn close(&mut self, session: SessionId) {
        let turns = self.turns.iter().filter(|turn| turn.class.turn.session == Some(session));
        let slots: Vec<_> = turns.map(|turn| Slot::of(turn.number)).collect();
        slots.into_iter().for_each(|slot| self.enter(slot, Phase::Closed));
    }

    pub fn worth(&self, slot: Slot) -> Worth {
        self.turns[slot.index()].worth
    }

    /// Whether the turn is the latest of a session that is open.
    pub fn is_live(&self, slot: Slot) -> bool {
        self.turns[slot.index()].class.phase.is_live()
    }

    /// The age at which a usual turn is worth as much. It ranks turns among blocks of which only the
    /// last use is known.
    pub fn equivalent_seconds(&self, worth: Worth) -> f32 {
        self.traffic.equivalent_seconds(worth.returns_per_second())
    }

    /// The turn whose chain ends with this block.
    pub fn ending_with(&self, id: &BlockId) -> Option<Slot> {
        let slot = self.marks.get(id)?.slot;
        (self.turns[slot.index()].end == *id).then_some(slot)
    }

    /// The last block and the worth of each turn that is expected back soon.
    pub fn due(&self) -> impl Iterator<Item = (&BlockId, Worth)> {
        let is_due = |turn: &&Followed| {
            let seconds = DUE_SECONDS.max((self.now - turn.since).as_secs_f32());
            matches!(turn.class.phase, Phase::Waiting(_))
                && turn.worth.returns_per_second() * seconds >= 1.0
        };
        self.turns.iter().filter(is_due).map(|turn| (&turn.end, turn.worth))
    }

    fn enter(&mut self, slot: Slot, phase: Phase) {
        let turn = &mut self.turns[slot.index()];
        self.timers.remove(&(turn.stage_ends(), slot));
        turn.class.phase = phase;
        turn.since = self.now;
        turn.stage = Stage::default();
        self.value(slot);
    }

    fn learn(&mut self, slot: Slot, at: Duration, returned: bool) {
        let Followed { class, since, stage, .. } = &self.turns[slot.index()];
        if !matches!(class.phase, Phase::Running | Phase::Closed) {
            self.model.learn(class, *stage, at - *since, returned);
        }
    }

    fn value(&mut self, slot: Slot) {
        let turn = &self.turns[slot.index()];
        let returns_per_second = match turn.class.phase {
            Phase::Closed => 0.0,
            Phase::Running => {
                let age = self.now - turn.since;
                self.traffic.worth_while_running(&self.model, &turn.class, turn.stage, age)
            }
            _ => self.model.worth(&turn.class, turn.stage),
        };
        if turn.class.phase != Phase::Closed {
            self.timers.insert((turn.stage_ends(), slot));
        }
        self.turns[slot.index()].worth = Worth::new(returns_per_second, turn.number);
        self.revalued.push(slot);
    }
}
