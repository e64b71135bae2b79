//! Carries what is known about a turn along with its chain, when that is given to another pool.

use super::{Prospect, Retention, Slot, TurnId, Waiting, class::Phase, model::Stage};
use crate::BlockId;

impl Retention {
    pub fn prospect(&self, slot: Slot) -> Prospect {
        let turn = &self.turns[slot.index()];
        match turn.class.phase {
            Phase::Waiting(stop) => Prospect::Waiting(Waiting {
                turn: turn.class.turn,
                stop,
                age: self.now - turn.since,
            }),
            Phase::Closed => Prospect::Released,
            _ => Prospect::Unknown,
        }
    }

    /// Follows a turn that ended elsewhere, unless its chain is followed already. It cannot be older
    /// than this pool.
    pub fn adopt(&mut self, id: TurnId, chain: &[BlockId], waiting: Waiting) -> Option<Slot> {
        if self.ending_with(chain.last()?).is_some() {
            return None;
        }
        let slot = self.begin(id, chain, waiting.turn)?;
        self.running.remove(&id);
        let turn = &mut self.turns[slot.index()];
        self.timers.remove(&(turn.stage_ends(), slot));
        turn.class.phase = Phase::Waiting(waiting.stop);
        turn.since = self.now.saturating_sub(waiting.age);
        turn.stage = Stage::at(self.now - turn.since);
        self.value(slot);
        Some(slot)
    }
}
