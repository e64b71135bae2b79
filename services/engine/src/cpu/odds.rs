//! A row of logits as weights, with a sum for each stretch of tokens.
//!
//! One vectorised pass makes both. A draw, or a search for the likeliest tokens, then skips whole
//! stretches, so nothing else looks at every token.

use std::f32::consts::LOG2_E;

use hearth_kvstore::Token;

use super::{
    InstructionSet,
    math::exp2,
    simd::{Simd, with_simd},
};

/// A multiple of every instruction set's lanes.
const STRETCH: usize = 64;
/// The least weights at which the likeliest tokens are looked for, in turn.
const FLOORS: [f32; 8] = [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 1e-10, 0.0];

/// A token and its weight.
pub type Candidate = (Token, f32);

/// Weights in proportion to the probabilities. The best token weighs 1.
pub struct Odds {
    weights: Vec<f32>,
    sums: Vec<f32>,
}

impl Odds {
    /// `peak` is the highest of `logits`.
    pub fn new(logits: &[f32], peak: f32, temperature: f32) -> Self {
        with_simd!(InstructionSet::best(), |simd| simd.enter(
            #[inline(always)]
            || Self::weigh(simd, logits, peak, LOG2_E / temperature)
        ))
    }

    #[inline(always)]
    fn weigh<S: Simd>(simd: S, logits: &[f32], peak: f32, scale: f32) -> Self {
        let (whole, rest) = logits.as_chunks::<STRETCH>();
        let mut last = [f32::NEG_INFINITY; STRETCH];
        last[..rest.len()].copy_from_slice(rest);
        let mut weights = Vec::with_capacity(logits.len() + STRETCH);
        let mut sums = Vec::with_capacity(whole.len() + 1);
        for logits in whole.iter().chain([&last]) {
            let (mut stretch, mut sum) = ([0.0_f32; STRETCH], simd.splat(0.0));
            for lane in (0..STRETCH).step_by(S::LANES) {
                let below = simd.sub(simd.load(&logits[lane..]), simd.splat(peak));
                let weight = exp2(simd, simd.mul(below, simd.splat(scale)));
                simd.store(&mut stretch[lane..], weight);
                sum = simd.add(sum, weight);
            }
            weights.extend_from_slice(&stretch);
            sums.push(simd.sum_of_lanes(sum));
        }
        weights.truncate(logits.len());
        Self { weights, sums }
    }

    pub fn total(&self) -> f64 {
        self.sums.iter().copied().map(f64::from).sum()
    }

    /// The token, in the order of their ids, with which the running weight reaches `target`.
    pub fn reaching(&self, target: f64) -> Option<Token> {
        let (stretch, left) = reaching(self.sums.iter().copied(), target)?;
        let weights = self.weights.chunks(STRETCH).nth(stretch)?;
        let (index, _) = reaching(weights.iter().copied(), left)?;
        Some((stretch * STRETCH + index) as Token)
    }

    /// Takes all weight from the tokens that [`rank`] would not put before `token`.
    pub fn keep_likelier_than(&mut self, token: Token) {
        let least = self.weights[token as usize];
        let stretches = self.weights.chunks_mut(STRETCH).zip(&mut self.sums);
        for (first, (weights, sum)) in (0..).step_by(STRETCH).zip(stretches) {
            if *sum < least {
                // Nothing looks into a stretch whose sum is 0.
                *sum = 0.0;
                continue;
            }
            for (other, weight) in (first..).zip(weights.iter_mut()) {
                let stays = (*weight > least) | ((*weight == least) & (other < token));
                *weight = if stays { *weight } else { 0.0 };
            }
            // Short sums do not wait for each other.
            *sum = weights.chunks(8).map(|few| few.iter().sum::<f32>()).sum();
        }
    }

    /// At least `count` tokens that outweigh all others, in the order of their ids, or else all.
    pub fn likeliest(&self, count: usize) -> Vec<Candidate> {
        let mut found = Vec::new();
        for floor in FLOORS {
            found.clear();
            let stretches = self.weights.chunks(STRETCH).zip(&self.sums).enumerate();
            for (stretch, (weights, _)) in stretches.filter(|(_, (_, sum))| **sum >= floor) {
                let candidates = ((stretch * STRETCH) as Token..).zip(weights.iter().copied());
                found.extend(candidates.filter(|&(_, weight)| weight >= floor));
            }
            if found.len() >= count {
                break;
            }
        }
        found
    }
}

/// The index of the weight with which the running sum reaches `target`, or else of the last, and
/// how far into that weight the target lies. A weight of 0 is never chosen.
pub fn reaching(weights: impl Iterator<Item = f32>, mut target: f64) -> Option<(usize, f64)> {
    let mut reached = None;
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        reached = Some((index, target));
        target -= f64::from(weight);
        if target <= 0.0 {
            break;
        }
    }
    reached
}

/// Keeps the `count` highest, best first. Of equals, the lower id goes first.
pub fn rank(candidates: &mut Vec<Candidate>, count: usize) {
    let order = |a: &Candidate, b: &Candidate| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, order);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(order);
}
