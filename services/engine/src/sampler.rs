//! Choosing the next token from logits.
//!
//! The draw is a hash of the seed and the position. So the sampler has no state to lose, and a
//! reply continues the same on any worker.

use hearth_kvstore::Token;

use crate::cpu::odds::{Candidate, Odds, rank, reaching};

/// How tokens are chosen. Temperature applies first, then top-k, then top-p.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 1 keeps every token.
    pub top_p: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    /// Fixes every draw.
    pub seed: u64,
    /// If set, tokens come with their log-probability and this many alternatives.
    pub top_logprobs: Option<usize>,
}

/// A chosen token.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    /// Its id.
    pub token: Token,
    /// Under the model's own distribution, if asked for.
    pub logprob: Option<f32>,
    /// The likeliest tokens and their log-probabilities, best first.
    pub top: Vec<(Token, f32)>,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self =
        Self { temperature: 0.0, top_p: 1.0, top_k: 0, seed: 0, top_logprobs: None };

    /// Chooses the token at `position`.
    pub fn pick(&self, logits: &[f32], position: usize) -> Token {
        let peak = peak_of(logits);
        let best = || first_at(logits, peak);
        if self.temperature > 0.0 {
            self.draw(logits, peak, position).unwrap_or_else(best)
        } else {
            best()
        }
    }

    /// Adds the log-probabilities that were asked for to a chosen token.
    pub fn score(&self, logits: &[f32], token: Token) -> Sampled {
        let Some(alternatives) = self.top_logprobs else {
            return Sampled { token, logprob: None, top: Vec::new() };
        };
        let peak = peak_of(logits);
        let odds = Odds::new(logits, peak, 1.0);
        let log_total = odds.total().ln() as f32;
        let logprob = |token: Token| logits[token as usize] - peak - log_total;
        let mut top = odds.likeliest(alternatives);
        top.iter_mut().for_each(|(token, score)| *score = logprob(*token));
        rank(&mut top, alternatives);
        Sampled { token, logprob: Some(logprob(token)), top }
    }

    fn draw(&self, logits: &[f32], peak: f32, position: usize) -> Option<Token> {
        let mut odds = Odds::new(logits, peak, self.temperature);
        let (mut shares, top_p) = (uniform(self.seed, position), f64::from(self.top_p));
        if (1..logits.len()).contains(&self.top_k) {
            let mut kept = odds.likeliest(self.top_k);
            rank(&mut kept, self.top_k);
            kept.truncate(index_reaching(&kept, top_p * total(&kept))? + 1);
            return Some(kept[index_reaching(&kept, shares.next()? * total(&kept))?].0);
        }
        // Top-p needs no sorting. A token is out if the likelier ones have that much together, and
        // the next draw is then among those, which halves them on average.
        let enough = top_p * odds.total();
        loop {
            let token = odds.reaching(shares.next()? * odds.total())?;
            if top_p >= 1.0 {
                return Some(token);
            }
            odds.keep_likelier_than(token);
            if odds.total() < enough.max(f64::MIN_POSITIVE) {
                return Some(token);
            }
        }
    }
}

/// The highest logit. Lanes of running maxima let the compiler vectorise the search.
fn peak_of(logits: &[f32]) -> f32 {
    let (chunks, rest) = logits.as_chunks::<32>();
    let mut peaks = [f32::NEG_INFINITY; 32];
    for chunk in chunks {
        for (peak, &logit) in peaks.iter_mut().zip(chunk) {
            *peak = if logit > *peak { logit } else { *peak };
        }
    }
    peaks.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The first token whose logit is `peak`. A test of a whole chunk has no branch, so it vectorises.
fn first_at(logits: &[f32], peak: f32) -> Token {
    let (chunks, _) = logits.as_chunks::<32>();
    let lacks_it =
        |chunk: &&[f32; 32]| chunk.iter().fold(true, |all, &logit| all & (logit != peak));
    let skipped = 32 * chunks.iter().take_while(lacks_it).count();
    let index = logits[skipped..].iter().position(|&logit| logit == peak);
    index.map_or(0, |index| (skipped + index) as Token)
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

fn index_reaching(candidates: &[Candidate], target: f64) -> Option<usize> {
    reaching(candidates.iter().map(|&(_, weight)| weight), target).map(|(index, _)| index)
}

/// Independent numbers from 0 to 1.
fn uniform(seed: u64, position: usize) -> impl Iterator<Item = f64> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&seed.to_le_bytes()).update(&(position as u64).to_le_bytes());
    let mut output = hasher.finalize_xof();
    std::iter::repeat_with(move || {
        let mut bytes = [0; 8];
        output.fill(&mut bytes);
        u64::from_le_bytes(bytes) as f64 / u64::MAX as f64
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.5, 0.05, 0.2, 0.15];

    fn assert_shares(sampling: Sampling, expected: [f32; 5]) {
        const DRAWS: usize = 20_000;
        let mut shares = [0.0; 5];
        for position in 0..DRAWS {
            shares[sampling.pick(&PROBABILITIES.map(f32::ln), position) as usize] +=
                1.0 / DRAWS as f32;
        }
        let sum: f32 = expected.iter().sum();
        for (share, weight) in shares.iter().zip(expected) {
            let close = (share - weight / sum).abs() < 0.015 && (*share == 0.0) == (weight == 0.0);
            assert!(close, "{sampling:?} drew {shares:?}");
        }
    }

    #[test]
    fn draws_follow_temperature_then_top_k_then_top_p() {
        let plain = Sampling { temperature: 1.0, ..Sampling::GREEDY };
        assert_shares(Sampling::GREEDY, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_shares(plain, PROBABILITIES);
        assert_shares(
            Sampling { temperature: 0.5, ..plain },
            PROBABILITIES.map(|share| share * share),
        );
        assert_shares(Sampling { top_k: 2, ..plain }, [0.0, 0.5, 0.0, 0.2, 0.0]);
        assert_shares(Sampling { top_p: 0.8, ..plain }, [0.0, 0.5, 0.0, 0.2, 0.15]);
        assert_shares(Sampling { top_p: 0.8, top_k: 3, ..plain }, [0.0, 0.5, 0.0, 0.2, 0.0]);
        assert_shares(Sampling { top_p: 0.0, ..plain }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    }

    /// The tokens that the rules keep, found by sorting them all.
    fn kept(sampling: &Sampling, logits: &[f32]) -> Vec<Token> {
        let peak = peak_of(logits);
        let weigh = |logit: &f32| ((logit - peak) / sampling.temperature).exp();
        let mut kept: Vec<Candidate> = (0..).zip(logits.iter().map(weigh)).collect();
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));
        kept.truncate(if sampling.top_k > 0 { sampling.top_k } else { usize::MAX });
        let mass = f64::from(sampling.top_p) * total(&kept);
        kept.truncate(index_reaching(&kept, mass).unwrap() + 1);
        kept.into_iter().map(|(token, _)| token).collect()
    }

    #[test]
    fn over_many_stretches_exactly_the_kept_tokens_are_drawn() {
        // Few heights, so that ties straddle every cut.
        let logit =
            |share: f64| if share < 0.3 { f32::NEG_INFINITY } else { (4.0 * share).floor() as f32 };
        for row in [0, 2, 5] {
            let logits: Vec<f32> =
                uniform(row, 0).map(logit).take(100 + 39 * row as usize).collect();
            for (top_k, top_p) in [(0, 1.0), (0, 0.83), (0, 0.07), (40, 1.0), (90, 0.51)] {
                let sampling = Sampling { temperature: 2.0, top_k, top_p, ..Sampling::GREEDY };
                let drawn: BTreeSet<_> = (0..8000).map(|at| sampling.pick(&logits, at)).collect();
                let kept = BTreeSet::from_iter(kept(&sampling, &logits));
                assert_eq!(drawn, kept, "row {row}, {sampling:?}");
            }
        }
    }

    #[test]
    fn the_best_tokens_are_found_however_steep_the_logits() {
        for (row, spread) in (0..24).zip([1.0, 10.0, 3000.0].into_iter().cycle()) {
            let logits = uniform(row, 0).map(|share| spread * share as f32);
            let logits: Vec<f32> = logits.take(100 + 19 * row as usize).collect();
            let mut best: Vec<Token> = (0..logits.len() as Token).collect();
            best.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
            assert_eq!(Sampling::GREEDY.pick(&logits, 0), best[0]);
            let top = Sampling { top_logprobs: Some(20), ..Sampling::GREEDY }.score(&logits, 0).top;
            assert!(top.iter().map(|(token, _)| token).eq(&best[..20]), "row {row}");
        }
    }

    #[test]
    fn log_probabilities_ignore_temperature() {
        let sampling = Sampling { temperature: 3.0, top_logprobs: Some(3), ..Sampling::GREEDY };
        let sampled = sampling.score(&PROBABILITIES.map(|share| share.ln() + 7.0), 2);
        assert_eq!(sampled.top.iter().map(|&(token, _)| token).collect::<Vec<_>>(), [1, 3, 4]);
        for (token, logprob) in
            sampled.top.into_iter().chain([(sampled.token, sampled.logprob.unwrap())])
        {
            assert!((logprob.exp() - PROBABILITIES[token as usize]).abs() < 1e-5);
        }
    }
}
