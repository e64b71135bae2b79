//! `hearth bench sampling`: what choosing one token costs on one core, with no model.
//!
//! The logits follow a power law in a scattered order. With the steep one the likeliest token has
//! 61% of the probability, and with the flat one the likeliest thousand have about three quarters.

use std::{hint::black_box, time::Instant};

use hearth_engine::Sampling;

use super::stopwatch::median;

const REPEATS: usize = 101;
/// SmolLM2's, Qwen's, and ten times the first.
const VOCABULARIES: [usize; 3] = [49_152, 151_936, 491_520];
/// A prime, so its multiples visit every token.
const STRIDE: usize = 7919;
const LAWS: [(&str, f32); 2] = [("steep", 2.0), ("flat", 1.1)];

pub fn run() -> anyhow::Result<()> {
    let drawn = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    let settings = [
        ("greedy", Sampling::GREEDY),
        ("temperature 1", drawn),
        ("top-k 40", Sampling { top_k: 40, ..drawn }),
        ("top-p 0.9", Sampling { top_p: 0.9, ..drawn }),
        ("20 log-probabilities", Sampling { top_logprobs: Some(20), ..Sampling::GREEDY }),
    ];
    for (name, sampling) in settings {
        for (law, exponent) in LAWS {
            let mut line = format!("{name:<22} {law:<6}");
            for vocabulary in VOCABULARIES {
                let seconds = time(&sampling, &logits(vocabulary, exponent))?;
                line += &format!(" {:>7.1} µs of {vocabulary}", seconds * 1e6);
            }
            println!("{line}");
        }
    }
    Ok(())
}

fn logits(vocabulary: usize, exponent: f32) -> Vec<f32> {
    let ranks = (0..vocabulary).map(|token| 1 + (token + 1) * STRIDE % vocabulary);
    ranks.map(|rank| -exponent * (rank as f32).ln()).collect()
}

fn time(sampling: &Sampling, logits: &[f32]) -> anyhow::Result<f64> {
    let mut position = 0;
    median(REPEATS, || {
        position += 1;
        let started = Instant::now();
        black_box(sampling.score(logits, sampling.pick(black_box(logits), position)));
        Ok(started.elapsed())
    })
}
