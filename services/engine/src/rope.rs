//! Rotary position embeddings, with the scalings that Llama and Qwen checkpoints use.
//!
//! Angles are rounded to `f32` as transformers rounds them, since models were trained that way.

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

/// How a model stretches its rotations over a longer window. The names are `config.json`'s.
#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
pub enum Scaling {
    /// Dynamic scaling starts only past `max_position_embeddings`, where the window ends.
    #[serde(alias = "dynamic")]
    Default,
    Linear {
        factor: f32,
    },
    Llama3 {
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_max_position_embeddings: f32,
    },
    Yarn {
        factor: f32,
        original_max_position_embeddings: f32,
        attention_factor: Option<f32>,
        mscale: Option<f32>,
        mscale_all_dim: Option<f32>,
        beta_fast: Option<f32>,
        beta_slow: Option<f32>,
        truncate: Option<bool>,
    },
}

/// A model's rotation speeds.
pub struct Rope {
    /// In radians a token, for each pair of dimensions.
    pub frequencies: Vec<f32>,
    pub amplitude: f32,
}

/// The cosines and sines of each row of a batch. Every layer uses the same ones.
pub struct Rotations {
    pub cosines: Vec<f32>,
    pub sines: Vec<f32>,
}

impl Rope {
    pub fn new(theta: f32, head_size: usize, scaling: &Scaling) -> Self {
        let size = head_size as f32;
        let plain = (0..head_size / 2).map(|index| theta.powf(2.0 * index as f32 / size).recip());
        // Slows a frequency by `factor`, to the degree `slowed`.
        let blend = |frequency: f32, factor: f32, slowed: f32| {
            let slowed = slowed.clamp(0.0, 1.0);
            frequency / factor * slowed + frequency * (1.0 - slowed)
        };
        let mut amplitude = 1.0;
        let frequencies = match *scaling {
            Scaling::Default => plain.collect(),
            Scaling::Linear { factor } => plain.map(|frequency| frequency / factor).collect(),
            Scaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: window,
            } => {
                let slowed = |frequency: f32| (high - window * frequency / TAU) / (high - low);
                plain.map(|frequency| blend(frequency, factor, slowed(frequency))).collect()
            }
            Scaling::Yarn {
                factor,
                original_max_position_embeddings: window,
                attention_factor,
                mscale,
                mscale_all_dim,
                beta_fast,
                beta_slow,
                truncate,
            } => {
                let gain = |weight: f32| 0.1 * weight * factor.max(1.0).ln() + 1.0;
                let ratio =
                    mscale.zip(mscale_all_dim).map(|(above, below)| gain(above) / gain(below));
                amplitude = attention_factor.or(ratio).unwrap_or(gain(1.0));

                let index_of =
                    |turns: f32| size * (window / (turns * TAU)).ln() / (2.0 * theta.ln());
                let mut low = index_of(beta_fast.unwrap_or(32.0)).max(0.0);
                let mut high = index_of(beta_slow.unwrap_or(1.0)).min(size - 1.0);
                if truncate.unwrap_or(true) {
                    low = low.floor();
                    high = high.ceil();
                }
                let slowed = |index: usize| (index as f32 - low) / (high - low).max(0.001);
                plain
                    .enumerate()
                    .map(|(index, frequency)| blend(frequency, factor, slowed(index)))
                    .collect()
            }
        };
        Self { frequencies, amplitude }
    }

    pub fn at(&self, positions: impl Iterator<Item = usize>) -> Rotations {
        let (sines, cosines) = positions
            .flat_map(|position| {
                self.frequencies.iter().map(move |frequency| position as f32 * frequency)
            })
            .map(|angle| (self.amplitude * angle.sin(), self.amplitude * angle.cos()))
            .unzip();
        Rotations { cosines, sines }
    }

    /// One row, which turns a key that has its position already to one `distance` earlier.
    pub fn back_by(&self, distance: isize) -> Rotations {
        let angles = self.frequencies.iter().map(|&speed| -(distance as f64) * f64::from(speed));
        let (sines, cosines) = angles.map(|angle| (angle.sin() as f32, angle.cos() as f32)).unzip();
        Rotations { cosines, sines }
    }
}

impl Rotations {
    /// Rotates one head of a row. Dimension `d` turns together with `d + size / 2`.
    #[inline(always)]
    pub fn rotate(&self, row: usize, head: &mut [f32]) {
        let half = head.len() / 2;
        let (first, second) = head.split_at_mut(half);
        let angles = self.cosines[row * half..].iter().zip(&self.sines[row * half..]);
        for ((x, y), (cosine, sine)) in first.iter_mut().zip(second).zip(angles) {
            (*x, *y) = (*x * cosine - *y * sine, *y * cosine + *x * sine);
        }
    }
}
