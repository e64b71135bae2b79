//! The sequences that a simulated worker has accepted and not admitted.
//!
//! An overloaded worker has very many, so nothing here goes through them all.

use std::collections::{BTreeMap, HashMap};

use hearth_scheduler::Rates;

use super::worker::{Sequence, Stage};

/// A running session's turn overtakes the new sessions that arrived up to this long before it.
const HEAD_START_SECONDS: f64 = 10.0;

/// What some sequences ask of their worker.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub prefills: u64,
    pub decodes: u64,
    pub pending_tokens: u64,
    pub committed_tokens: u64,
    pub decode_context_tokens: u64,
    pub backlog_seconds: f64,
}

impl Demand {
    pub fn add(&mut self, sequence: &Sequence, rates: &Rates) {
        self.count(sequence, rates, 1);
    }

    fn count(&mut self, sequence: &Sequence, rates: &Rates, sign: i64) {
        let count = |sum: &mut u64, part: u64| *sum = sum.saturating_add_signed(sign * part as i64);
        let (tokens, pending) = (sequence.computed.max(sequence.prompt.tokens), sequence.pending());
        count(&mut self.committed_tokens, tokens);
        if pending > 0 {
            count(&mut self.prefills, 1);
            count(&mut self.pending_tokens, pending);
            self.backlog_seconds += sign as f64 * rates.prefill(sequence.computed, pending);
        } else if sequence.stage != Stage::Prefill {
            count(&mut self.decodes, 1);
            count(&mut self.decode_context_tokens, tokens);
        }
        // Rounding must not leave a backlog that no prompt accounts for.
        if self.prefills == 0 {
            self.backlog_seconds = 0.0;
        }
    }
}

#[derive(Default)]
pub struct Queue {
    /// The sequences whose blocks are on their way here, by turn.
    fetching: HashMap<usize, Sequence>,
    /// By a time, whose bits sort as it does, and then in the order of joining.
    ready: BTreeMap<(u64, u64), Sequence>,
    joined: u64,
    demand: Demand,
}

impl Queue {
    pub fn demand(&self) -> Demand {
        self.demand
    }

    pub fn accept(&mut self, sequence: Sequence, rates: &Rates) {
        self.demand.add(&sequence, rates);
        self.fetching.insert(sequence.turn, sequence);
    }

    /// Gives an accepted turn its place.
    pub fn join(&mut self, turn: usize, now: f64) {
        let Some(sequence) = self.fetching.remove(&turn) else { return };
        let time = match sequence.stage {
            Stage::Decode => 0.0,
            _ if sequence.prompt.continuing => now,
            _ => now + HEAD_START_SECONDS,
        };
        self.joined += 1;
        self.ready.insert((time.to_bits(), self.joined), sequence);
    }

    pub fn head(&self) -> Option<&Sequence> {
        self.ready.values().next()
    }

    pub fn take_head(&mut self, rates: &Rates) -> Option<Sequence> {
        let (_, sequence) = self.ready.pop_first()?;
        self.demand.count(&sequence, rates, -1);
        Some(sequence)
    }
}
