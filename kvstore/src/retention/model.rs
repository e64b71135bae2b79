//! Learns how often turns of each class return at each age, and what it is worth to wait for one.
//!
//! The rate of return is the class's prior times one factor for each of its features. A factor is
//! the returns seen, over those that the rest of the product expected: a proportional hazards model,
//! fitted online. Turns count for as long as they stay away, so slow ones are not overlooked.

use std::{f32::consts::SQRT_2, ops::Range, time::Duration};

use super::class::{Class, FEATURES, LEVELS};

/// The first is two seconds long and each ends √2 times later than the one before: four days in all.
const STAGES: usize = 36;
/// How far ahead to look for the best time to give up: to 64 times the present age.
const STAGES_AHEAD: usize = 12;
/// How many stages on either side share in what one stage sees.
const NEIGHBOURS: usize = 4;
/// Past this many returns a tally is halved, so that it follows traffic that changes.
const MEMORY: f32 = 2000.0;

/// A range of ages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stage(usize);

impl Stage {
    pub fn at(age: Duration) -> Self {
        (0..STAGES).map(Self).find(|stage| age < stage.end()).unwrap_or(Self(STAGES - 1))
    }

    pub fn next(self) -> Option<Self> {
        (self.0 + 1 < STAGES).then_some(Self(self.0 + 1))
    }

    pub fn end(self) -> Duration {
        Duration::from_secs_f32(self.seconds().end)
    }

    fn seconds(self) -> Range<f32> {
        let end = (2 << (self.0 / 2)) as f32 * if self.0 % 2 == 1 { SQRT_2 } else { 1.0 };
        (if self.0 == 0 { 0.0 } else { end / SQRT_2 })..end
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    seen: f32,
    expected: f32,
}

pub(super) struct Model {
    /// The evidence so far, indexed by feature, level and stage.
    tallies: Vec<[[Tally; STAGES]; LEVELS]>,
}

impl Model {
    pub fn new() -> Self {
        Self { tallies: vec![[[Tally::default(); STAGES]; LEVELS]; FEATURES] }
    }

    /// Notes that a turn was away in `stage` until `age`, and whether it then returned.
    pub fn learn(&mut self, class: &Class, stage: Stage, age: Duration, returned: bool) {
        let Range { start, end } = stage.seconds();
        let share = ((age.as_secs_f32() - start) / (end - start)).clamp(0.0, 1.0);
        let expected = share * class.prior()(start, end) * self.product(class.features(), stage);
        for (feature, level) in class.features() {
            let expected = expected / self.factor(feature, level, stage);
            // The first two features have the most data, and so can afford the finest detail.
            let fading: f32 = if feature < 2 { 0.25 } else { 0.5 };
            let near = stage.0.saturating_sub(NEIGHBOURS)..(stage.0 + NEIGHBOURS + 1).min(STAGES);
            for other in near {
                let weight = fading.powi(other.abs_diff(stage.0) as i32);
                let tally = &mut self.tallies[feature][level][other];
                tally.seen += if returned { weight } else { 0.0 };
                tally.expected += weight * expected;
                if tally.seen.max(tally.expected) > MEMORY {
                    *tally = Tally { seen: tally.seen / 2.0, expected: tally.expected / 2.0 };
                }
            }
        }
    }

    /// Expected returns for each second held, if the turn is given up at the best moment.
    pub fn worth(&self, class: &Class, stage: Stage) -> f32 {
        let (features, prior) = (class.features(), class.prior());
        // An announced return may lie any distance ahead.
        let ahead = if class.turn.expected_gap.is_some() { STAGES } else { STAGES_AHEAD };
        let (mut still_away, mut seconds_held, mut best) = (1.0_f64, 0.0, 0.0_f64);
        for stage in (stage.0..STAGES).take(ahead).map(Stage) {
            let Range { start, end } = stage.seconds();
            let rate = f64::from(prior(start, end) * self.product(features.clone(), stage));
            let returning = still_away * -(-rate).exp_m1();
            seconds_held += returning / rate * f64::from(end - start);
            still_away -= returning;
            best = best.max((1.0 - still_away) / seconds_held);
        }
        best as f32
    }

    fn product(&self, features: impl Iterator<Item = (usize, usize)>, stage: Stage) -> f32 {
        let factors = features.map(|(feature, level)| self.factor(feature, level, stage));
        factors.product::<f32>().clamp(1e-6, 1e6)
    }

    /// It stays near 1 until there is more evidence than `doubt` returns.
    fn factor(&self, feature: usize, level: usize, stage: Stage) -> f32 {
        let doubt = if feature == 0 { 2.0 } else { 8.0 };
        let tally = self.tallies[feature][level][stage.0];
        (tally.seen + doubt) / (tally.expected + doubt)
    }
}
