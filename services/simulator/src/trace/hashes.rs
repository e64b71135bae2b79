//! A prompt's block hashes. They are mostly consecutive, so they are held as runs, from the moment
//! that they are parsed.

use std::fmt;

use hearth_kvstore::BlockId;
use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor},
};
use serde_json::Number;

const MAX_PROMPT_BLOCKS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    first: u64,
    last: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Hashes {
    runs: Vec<Run>,
    len: u64,
}

impl Hashes {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn block_ids(&self, scope: u64, group: usize) -> Vec<BlockId> {
        let group = group.max(1);
        let mut ids = Vec::with_capacity(self.len as usize / group);
        let mut prefix = mix(scope);
        let mut missing = group;
        for run in &self.runs {
            for hash in run.first..=run.last {
                prefix = mix(prefix ^ hash);
                missing -= 1;
                if missing == 0 {
                    let mut bytes = [0; 32];
                    bytes.as_chunks_mut().0.fill(prefix.to_le_bytes());
                    ids.push(BlockId::from_bytes(bytes));
                    missing = group;
                }
            }
        }
        ids
    }

    fn push(&mut self, first: u64, count: u64) -> Result<(), String> {
        self.len = self.len.saturating_add(count);
        if self.len > MAX_PROMPT_BLOCKS {
            return Err(format!("a prompt has more than {MAX_PROMPT_BLOCKS} blocks"));
        }
        let Some(others) = count.checked_sub(1) else { return Ok(()) };
        let last = first.checked_add(others).ok_or("a run of hashes passes 64 bits")?;
        match self.runs.last_mut() {
            Some(run) if run.last.checked_add(1) == Some(first) => run.last = last,
            _ => self.runs.push(Run { first, last }),
        }
        Ok(())
    }
}

/// The number of different pairs of scope and hash.
pub(super) fn count_distinct<'a>(prompts: impl Iterator<Item = (u64, &'a Hashes)>) -> u64 {
    let mut runs: Vec<(u64, Run)> = prompts
        .flat_map(|(scope, hashes)| hashes.runs.iter().map(move |&run| (scope, run)))
        .collect();
    runs.sort_unstable();
    runs.dedup_by(|(scope, run), (earlier_scope, earlier)| {
        let overlaps = scope == earlier_scope && run.first <= earlier.last;
        if overlaps {
            earlier.last = earlier.last.max(run.last);
        }
        overlaps
    });
    runs.iter().map(|(_, run)| run.last - run.first + 1).sum()
}

/// A bijection that spreads every bit of its input: one step of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

/// Parses `[hash, ...]`.
pub(super) fn from_ids<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Hashes>, D::Error> {
    input.deserialize_seq(List(|Whole(hash)| (hash, 1))).map(Some)
}

/// Parses `[[first, count], ...]`.
pub(super) fn from_runs<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Hashes>, D::Error> {
    input.deserialize_seq(List(|(Whole(first), Whole(count))| (first, count))).map(Some)
}

/// Data frames write whole numbers as `64.0`. From 2^53 on, those have lost digits.
#[derive(Deserialize)]
#[serde(try_from = "Number")]
struct Whole(u64);

impl TryFrom<Number> for Whole {
    type Error = String;

    fn try_from(number: Number) -> Result<Self, String> {
        let is_exact = |float: &f64| float.fract() == 0.0 && (0.0..2_f64.powi(53)).contains(float);
        let whole = number.as_u64().or_else(|| Some(number.as_f64().filter(is_exact)? as u64));
        whole.map(Self).ok_or_else(|| format!("{number} is not an exact whole number from 0 up"))
    }
}

/// Reads a list, given how each item makes a first hash and a count.
struct List<Item>(fn(Item) -> (u64, u64));

impl<'de, Item: Deserialize<'de>> Visitor<'de> for List<Item> {
    type Value = Hashes;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of block hashes")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Hashes, A::Error> {
        let mut hashes = Hashes::default();
        while let Some(item) = items.next_element()? {
            let (first, count) = self.0(item);
            hashes.push(first, count).map_err(A::Error::custom)?;
        }
        Ok(hashes)
    }
}
