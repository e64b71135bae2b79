//! The fleet as it looks to one prompt.
//!
//! While snapshots arrive, a worker that has not sent its own is credited with what the typical
//! known worker of its model holds. Otherwise every prompt with a common start would go to the
//! first worker heard from, and a scheduler that knows a little would do worse than a cold one.

use hearth_kvstore::KeyRoot;
use parking_lot::MutexGuard;

use super::{Worker, roster::Roster};
use crate::index::{Held, Matches};

/// The workers, locked, and what each holds of one prompt.
pub struct View<'a> {
    roster: MutexGuard<'a, Roster>,
    matches: &'a Matches,
    /// For each model that has a rebuilding worker.
    typical: Vec<(Option<KeyRoot>, Held)>,
}

impl<'a> View<'a> {
    pub(super) fn new(roster: MutexGuard<'a, Roster>, matches: &'a Matches) -> Self {
        let mut typical = Vec::new();
        if roster.any_rebuilding {
            let guessed =
                roster.workers.iter().filter(|worker| worker.rebuilding() && computes(worker));
            for model in guessed.map(model) {
                if !typical.iter().any(|(known, _)| *known == model) {
                    typical.push((model, median(&roster.workers, model, matches)));
                }
            }
        }
        Self { roster, matches, typical }
    }

    /// Sorted by address.
    pub fn workers(&self) -> &[Worker] {
        &self.roster.workers
    }

    /// The workers, so that work can be counted against them.
    pub(crate) fn workers_mut(&mut self) -> &mut [Worker] {
        &mut self.roster.workers
    }

    /// Nothing if the worker is unreachable, and a guess while it is rebuilding.
    #[inline]
    pub fn held(&self, worker: &Worker) -> Held {
        match worker.indexed {
            _ if worker.unreachable => Held::default(),
            Some(pool) => self.matches.held_by(pool),
            None => self.guess(worker).unwrap_or_default(),
        }
    }

    fn guess(&self, worker: &Worker) -> Option<Held> {
        let (_, held) = self.typical.iter().find(|(known, _)| *known == model(worker))?;
        computes(worker).then_some(*held)
    }
}

fn computes(worker: &Worker) -> bool {
    worker.member.role.prefills() || worker.member.role.decodes()
}

fn model(worker: &Worker) -> Option<KeyRoot> {
    worker.member.model.as_ref().map(|model| model.key_root)
}

/// The lower one, so that of two known workers neither's own sessions count as common.
fn median(workers: &[Worker], of_model: Option<KeyRoot>, matches: &Matches) -> Held {
    let known = workers
        .iter()
        .filter(|worker| !worker.unreachable && computes(worker) && model(worker) == of_model);
    let mut held: Vec<_> =
        known.filter_map(|worker| Some(matches.held_by(worker.indexed?))).collect();
    let Some(last) = held.len().checked_sub(1) else { return Held::default() };
    *held.select_nth_unstable_by_key(last / 2, |held| held.blocks).1
}
