//! Sorts turns by what predicts their return, and says what to expect of them before anything has
//! been learned.

use super::{Stop, Turn, history::History};

/// The number of features that [`Class::features`] can give.
pub(super) const FEATURES: usize = 10;
/// Each feature's value is below this.
pub(super) const LEVELS: usize = 16;

/// Where a turn is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    Waiting(Stop),
    /// The next turn took all its blocks, but for one or two at the end.
    Continued,
    /// The next turn left more behind, as when a history is rewritten.
    Abandoned,
    /// The next turn went to another node.
    Moved,
    Closed,
}

impl Phase {
    /// Whether this is its session's latest turn.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Waiting(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Class {
    pub phase: Phase,
    pub turn: Turn,
    pub history: History,
    /// The length of the turn's prompt.
    pub blocks: usize,
    /// How many of the prompt's blocks no earlier turn is known to have had.
    pub new_blocks: usize,
    /// How long it ran.
    pub run_seconds: f32,
}

impl Class {
    /// Pairs of a feature and its level. The first is the same for all turns that wait, and so
    /// learns the traffic as a whole.
    pub fn features(&self) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let stop = if let Phase::Waiting(stop) = self.phase { stop } else { Stop::Unknown };
        let gaps = self.history.gaps(stop);
        let gap = |doublings: Option<f32>, steps: f32| {
            doublings.map_or(0, |doublings| 1 + (steps * (doublings - 1.0)) as usize)
        };
        let levels: [usize; FEATURES] = [
            0,
            self.kind(),
            usize::from(self.turn.subagent),
            usize::from(self.turn.follows_tool),
            bit_length(self.history.turns as usize).min(7),
            gap(gaps.last, 1.0),
            gap(gaps.usual.get(), 2.0),
            bit_length(self.new_blocks),
            bit_length(self.blocks),
            bit_length(self.run_seconds as usize),
        ];
        // What holds for sessions in general does not hold for leftovers, or against a client's word.
        let is_ordinary = self.phase.is_live() && self.turn.expected_gap.is_none();
        let used = if is_ordinary { 0..FEATURES } else { 1..2 };
        used.map(move |feature| (feature, levels[feature].min(LEVELS - 1)))
    }

    /// Expected returns between two ages, for a turn that has not returned by the first. It falls
    /// as 1/age, which is LRU, except that tools are expected back sooner than people.
    pub fn prior(&self) -> impl Fn(f32, f32) -> f32 + use<> {
        let (weight, patience_seconds) = match self.phase {
            Phase::Waiting(Stop::ToolUse) => (0.3, 5.0),
            Phase::Waiting(Stop::EndTurn) => (0.3, 60.0),
            Phase::Running | Phase::Waiting(Stop::Unknown) if self.turn.follows_tool => (0.3, 5.0),
            Phase::Running | Phase::Waiting(Stop::Unknown) => (0.3, 20.0),
            Phase::Moved => (0.1, 60.0),
            Phase::Continued | Phase::Abandoned | Phase::Closed => (0.01, 60.0),
        };
        let due = self.turn.expected_gap.filter(|_| self.phase.is_live());
        let due = due.map(|gap| gap.as_secs_f32());
        move |from, to| {
            let usual = weight * 2.0 * (to - from) / (from + to + 2.0 * patience_seconds);
            match due {
                Some(due) if to <= due => usual / 10.0,
                Some(due) if from <= due => 1.5,
                _ => usual,
            }
        }
    }

    fn kind(&self) -> usize {
        match self.phase {
            Phase::Continued | Phase::Closed => 0,
            Phase::Abandoned => 1,
            Phase::Moved => 2,
            _ if self.turn.expected_gap.is_some() => 3,
            Phase::Running => 4,
            Phase::Waiting(stop) => 4 + stop as usize,
        }
    }
}

fn bit_length(number: usize) -> usize {
    (usize::BITS - number.leading_zeros()) as usize
}
