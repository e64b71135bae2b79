//! The settings of the simulated engine, as they are written on a command line.

use std::{ops::RangeInclusive, str::FromStr};

use super::manner::Manner;
use crate::load::StepCost;

/// What the simulated engine pretends to be.
///
/// It parses from any of `step=0.006,token=2.5e-5,pair=1e-9,context=5e-8,token-bytes=128,
/// chunk=2048,window=131072,reply=20,calls=2,tool=NAME,hang=100`. `cost=0` sets the first four at once.
#[derive(Clone, Debug, PartialEq)]
pub struct SimConfig {
    pub(super) cost: StepCost,
    /// The size of one token's KV.
    pub(super) token_bytes: usize,
    pub(super) chunk_tokens: usize,
    /// A window to use in place of the model's own.
    pub(super) window_tokens: Option<usize>,
    /// The number of the step that never ends.
    pub(super) hanging_step: Option<usize>,
    pub(super) manner: Manner,
}

/// The costs are of the order of an 8B model's on a large GPU. They are not measurements.
impl Default for SimConfig {
    fn default() -> Self {
        Self {
            cost: StepCost { step: 6e-3, token: 2.5e-5, pair: 1e-9, context: 5e-8 },
            token_bytes: 128,
            chunk_tokens: 2048,
            window_tokens: None,
            hanging_step: None,
            manner: Manner::default(),
        }
    }
}

impl FromStr for SimConfig {
    type Err = String;

    fn from_str(settings: &str) -> Result<Self, String> {
        let mut config = Self::default();
        for setting in settings.split(',').filter(|setting| !setting.trim().is_empty()) {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            config.set(name.trim(), value.trim())?;
        }
        Ok(config)
    }
}

impl SimConfig {
    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let seconds = || {
            let seconds = value.parse().ok().filter(|seconds| (0.0..=1.0).contains(seconds));
            seconds.ok_or_else(|| format!("{name} takes 0 to 1 seconds, not {value:?}"))
        };
        let count = |range: RangeInclusive<usize>| {
            let count = value.parse().ok().filter(|count| range.contains(count));
            count.ok_or_else(|| {
                format!("{name} takes {} to {}, not {value:?}", range.start(), range.end())
            })
        };
        match name {
            "step" => self.cost.step = seconds()?,
            "token" => self.cost.token = seconds()?,
            "pair" => self.cost.pair = seconds()?,
            "context" => self.cost.context = seconds()?,
            "cost" => {
                let all = seconds()?;
                self.cost = StepCost { step: all, token: all, pair: all, context: all };
            }
            "token-bytes" => self.token_bytes = count(size_of::<u64>()..=512 << 10)?,
            "chunk" => self.chunk_tokens = count(1..=1 << 20)?,
            "window" => self.window_tokens = Some(count(2..=1 << 24)?),
            "hang" => self.hanging_step = Some(count(1..=1 << 24)?),
            "reply" => self.manner.reply_tokens = Some(count(0..=1 << 24)?),
            "calls" => self.manner.calling_turns = count(0..=1 << 24)?,
            "tool" => self.manner.tool = Some(value.to_owned()),
            _ => {
                return Err(format!(
                    "{name:?} is none of step, token, pair, context, cost, token-bytes, chunk, \
                     window, hang, reply, calls, tool"
                ));
            }
        }
        Ok(())
    }
}
