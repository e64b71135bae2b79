//! Averages over all turns. They stand in for whatever is not known about a single turn.

use std::time::Duration;

use super::{
    Stop,
    class::{Class, Phase},
    history::Average,
    model::{Model, Stage},
};

/// A turn that runs this many times as long as expected has probably lost its end.
const OVERDUE: f32 = 10.0;
/// Worth × age, as the priors have it.
const FIRST_YIELD: f32 = 0.3;

#[derive(Default)]
pub(super) struct Traffic {
    run_seconds: Average<256>,
    stop_shares: [Average<256>; Stop::ALL.len()],
    log_yield: Average<1024>,
}

impl Traffic {
    pub fn add_end(&mut self, stop: Stop, run_seconds: f32) {
        self.run_seconds.add(run_seconds);
        for (share, other) in self.stop_shares.iter_mut().zip(Stop::ALL) {
            share.add(f32::from(stop == other));
        }
    }

    /// Notes what a waiting turn is worth at some age.
    pub(crate) fn add_worth(&mut self, returns_per_second: f32, age: Duration) {
        self.log_yield.add((returns_per_second * age.as_secs_f32()).max(1e-9).ln());
    }

    /// The age at which a usual turn is worth as much.
    pub(crate) fn equivalent_seconds(&self, returns_per_second: f32) -> f32 {
        self.log_yield.get().map_or(FIRST_YIELD, f32::exp) / returns_per_second
    }

    /// Its worth after each way that it may stop, spread also over the time until it does.
    pub(crate) fn worth_while_running(
        &self,
        model: &Model,
        class: &Class,
        stage: Stage,
        age: Duration,
    ) -> f32 {
        let usual = self.run_seconds.get().unwrap_or(0.0);
        let run_seconds = class.history.run_seconds.get().map_or(usual, |own| own.midpoint(usual));
        let is_overdue = age.as_secs_f32() > OVERDUE * run_seconds;
        let stage = if is_overdue { stage } else { Stage::default() };
        let outcomes = Stop::ALL.into_iter().zip(self.stop_shares).map(|(stop, share)| {
            let class = Class { phase: Phase::Waiting(stop), run_seconds, ..*class };
            share.get().unwrap_or(1.0 / Stop::ALL.len() as f32) * model.worth(&class, stage)
        });
        // Run times have a long tail: the longer one has run, the longer it has to go.
        1.0 / (1.0 / outcomes.sum::<f32>() + run_seconds + age.as_secs_f32() / 2.0)
    }
}
