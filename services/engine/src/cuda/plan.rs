//! Everything that the kernels must know of a batch, laid out for one upload.
//!
//! A span's queries are cut into tasks of one tile each. If those are too few to fill the card,
//! the long ones are split along their context too.

use std::cmp::Reverse;

use bytemuck::Pod;
use candle_core::{Result, bail};
use hearth_kvstore::BLOCK_TOKENS;

use super::jobs::{Row, Split, Task, TensorCores, Tile, WHOLE};
use crate::{
    batch::{Queries, Span},
    checkpoint::Config,
};

/// A shorter part would cost more to merge than it saves.
const SHORTEST_PART_KEYS: usize = 128;

/// What a step's work is cut up for.
#[derive(Clone, Copy)]
pub struct Target {
    pub cores: TensorCores,
    pub multiprocessors: usize,
}

/// An array in a plan's bytes.
#[derive(Clone, Copy)]
pub struct Array {
    pub offset: usize,
    pub length: usize,
}

/// The attention work for one tile.
#[derive(Clone, Copy)]
pub struct Attention {
    pub tile: Tile,
    pub tasks: Array,
    pub splits: Array,
    /// The most tokens in one of `splits`.
    pub split_tokens: usize,
}

pub struct Plan {
    pub bytes: Vec<u8>,
    pub tokens: Array,
    pub rows: Array,
    pub blocks: Array,
    pub sampled_rows: Array,
    pub for_all: [Attention; 2],
    pub for_sampled: [Attention; 2],
}

impl Target {
    /// A bound on the rows that parts leave for one merge.
    pub fn partial_rows(self) -> usize {
        let rows = self.cores.tiles().map(|tile| self.blocks_wanted(tile) * tile.rows);
        rows[0].max(rows[1])
    }

    fn blocks_wanted(self, tile: Tile) -> usize {
        self.multiprocessors * tile.blocks_wanted
    }
}

impl Plan {
    /// Refuses a batch that would send a kernel outside its tables.
    pub fn new(spans: &[Span], config: &Config, target: Target) -> Result<Self> {
        let (mut tokens, mut rows, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        for span in spans {
            rows.extend(rows_of(span)?);
            if span.tokens.iter().any(|&token| token as usize >= config.vocabulary) {
                bail!("a token is outside the vocabulary")
            }
            tokens.extend_from_slice(span.tokens);
            blocks.extend_from_slice(&span.addresses);
        }

        let mut bytes = Vec::new();
        let [for_all, for_sampled] = [Queries::All, Queries::Sampled].map(|queries| {
            let tiles = target.cores.tiles();
            let tasks = tasks(spans, queries, config.query_heads / config.kv_heads, tiles);
            [0, 1].map(|index| {
                let tile = tiles[index];
                let wanted = target.blocks_wanted(tile) / config.kv_heads;
                let (tasks, splits) = split(&tasks[index], tile, wanted);
                let split_tokens = splits.iter().map(|split| split.tokens as usize).max();
                Attention {
                    tile,
                    tasks: append(&mut bytes, &tasks),
                    splits: append(&mut bytes, &splits),
                    split_tokens: split_tokens.unwrap_or(0),
                }
            })
        });
        Ok(Self {
            tokens: append(&mut bytes, &tokens),
            rows: append(&mut bytes, &rows),
            blocks: append(&mut bytes, &blocks),
            sampled_rows: append(&mut bytes, &Queries::Sampled.rows(spans)),
            for_all,
            for_sampled,
            bytes,
        })
    }
}

/// Where each of a span's tokens is stored.
pub fn rows_of(span: &Span) -> Result<impl Iterator<Item = Row>> {
    let end = span.positions().end;
    if span.tokens.is_empty() || span.addresses.len() < end.div_ceil(BLOCK_TOKENS) {
        bail!("a span is empty, or its blocks are not on the GPU")
    }
    Ok(span.positions().map(move |position| {
        let block_start = position - position % BLOCK_TOKENS;
        let ends_in_new_block = position + 1 == end && block_start >= span.start;
        let blanks = if ends_in_new_block { block_start + BLOCK_TOKENS - end } else { 0 };
        let block = span.addresses[position / BLOCK_TOKENS];
        Row { block, position: position as u32, blanks: blanks as u32 }
    }))
}

pub fn append(bytes: &mut Vec<u8>, items: &[impl Pod]) -> Array {
    bytes.resize(bytes.len().next_multiple_of(16), 0);
    let offset = bytes.len();
    bytes.extend_from_slice(bytemuck::cast_slice(items));
    Array { offset, length: items.len() }
}

/// Tasks that cover each query once, for the narrow tile and for the wide one.
fn tasks(spans: &[Span], queries: Queries, group: usize, tiles: [Tile; 2]) -> [Vec<Task>; 2] {
    let mut tasks = [Vec::new(), Vec::new()];
    let (mut span_row, mut output_row, mut first_block) = (0, 0, 0);
    for span in spans {
        let offsets = queries.within(span);
        let index = usize::from(offsets.len() * group > tiles[0].rows);
        let task_tokens = tiles[index].rows / group;
        for first in offsets.clone().step_by(task_tokens) {
            let tokens = task_tokens.min(offsets.end - first);
            tasks[index].push(Task {
                query_row: (span_row + first) as u32,
                output_row: output_row as u32,
                tokens: tokens as u32,
                position: (span.start + first) as u32,
                first_block: first_block as u32,
                first_key: 0,
                end_key: (span.start + first + tokens) as u32,
                part: WHOLE,
            });
            output_row += tokens;
        }
        span_row += span.tokens.len();
        first_block += span.addresses.len();
    }
    tasks
}

/// Splits the tasks that hold twice an even share of the keys or more, into at most `wanted` parts
/// in all. The longest work comes first, so that the multiprocessors finish together.
fn split(whole: &[Task], tile: Tile, wanted: usize) -> (Vec<Task>, Vec<Split>) {
    let keys: usize = whole.iter().map(|task| task.end_key as usize).sum();
    let share = keys.div_ceil(wanted.max(1)).max(SHORTEST_PART_KEYS);
    let (mut tasks, mut splits, mut first_part) = (Vec::new(), Vec::new(), 0);
    for &task in whole {
        let end = task.end_key as usize;
        let parts = end / share;
        if parts < 2 {
            tasks.push(task);
            continue;
        }
        let bound = |part: usize| (end.div_ceil(tile.keys) * part / parts * tile.keys).min(end);
        tasks.extend((0..parts).map(|part| Task {
            first_key: bound(part) as u32,
            end_key: bound(part + 1) as u32,
            part: first_part + part as u32,
            ..task
        }));
        let Task { output_row, tokens, .. } = task;
        splits.push(Split { output_row, tokens, first_part, parts: parts as u32 });
        first_part += parts as u32;
    }
    tasks.sort_by_key(|task| Reverse(task.end_key - task.first_key));
    (tasks, splits)
}
