//! Causal attention, read straight from pool blocks: how a batch's work is shared out.
//!
//! Prefill and decode are the same code, and differ only in the number of rows. However the work
//! is divided, each query takes in its stretches one by one and in order.

mod heads;
mod operands;
mod softmax;
mod task;
mod totals;

use std::cmp::Reverse;

pub use self::heads::Heads;
use self::{
    task::Task,
    totals::{Record, Totals},
};
use super::{
    crew,
    simd::Simd,
    threads::{self, SharedOutput},
};
use crate::batch::{Queries, Span};

/// Enough rows to repay fetching a stretch. Tasks are halved if that leaves too few to share.
const TASK_ROWS: usize = 96;
/// With fewer tasks than this for each thread, tasks are split along their context.
const TASKS_PER_THREAD: usize = 2;

/// Writes one row of attended heads for each of `queries`.
pub fn attend<S: Simd>(
    simd: S,
    heads: Heads,
    spans: &[Span],
    queries: Queries,
    attended: &mut [f32],
) {
    let fewest_tasks = TASKS_PER_THREAD * crew::size();
    let rows = attended.len() / heads.layout.head_size;
    let task_rows = if rows >= fewest_tasks * TASK_ROWS { TASK_ROWS } else { TASK_ROWS / 2 };
    let tasks = tasks(heads, spans, queries, task_rows);
    let output = SharedOutput::new(attended);
    if tasks.len() < fewest_tasks && crew::size() > 1 {
        return attend_in_parts(simd, &tasks, &output);
    }
    threads::for_each(tasks.iter(), |task| {
        simd.enter(
            #[inline(always)]
            || {
                let mut totals = Totals::new(simd, task);
                task.walk(simd, 0..task.stretches(), &mut totals);
                totals.write(simd, &output);
            },
        );
    });
}

/// Gives each thread a part of each task's context, then sums the parts.
fn attend_in_parts<S: Simd>(simd: S, tasks: &[Task], output: &SharedOutput) {
    let parts = crew::size();
    let mut records: Vec<_> = (0..tasks.len() * parts).map(|_| Record::new()).collect();
    threads::for_each(records.iter_mut().enumerate(), |(index, record)| {
        let (task, part) = (&tasks[index / parts], index % parts);
        let bound = |part: usize| task.stretches() * part / parts;
        simd.enter(
            #[inline(always)]
            || task.walk(simd, bound(part)..bound(part + 1), record),
        );
    });
    threads::for_each(tasks.iter().zip(records.chunks(parts)), |(task, records)| {
        simd.enter(
            #[inline(always)]
            || {
                let mut totals = Totals::new(simd, task);
                for record in records {
                    record.replay(simd, &mut totals);
                }
                totals.write(simd, output);
            },
        );
    });
}

/// Tasks that cover each query and head once.
fn tasks<'a>(
    heads: Heads<'a>,
    spans: &'a [Span],
    queries: Queries,
    task_rows: usize,
) -> Vec<Task<'a>> {
    let task_tokens = (task_rows / heads.layout.group()).max(1);
    let mut tasks = Vec::new();
    let (mut span_row, mut output_row) = (0, 0);
    for span in spans {
        let offsets = queries.within(span);
        for first in offsets.clone().step_by(task_tokens) {
            let count = task_tokens.min(offsets.end - first);
            tasks.extend((0..heads.layout.kv_heads).map(|kv_head| Task {
                heads,
                span,
                kv_head,
                positions: span.start + first..span.start + first + count,
                input_row: span_row + first,
                output_row,
            }));
            output_row += count;
        }
        span_row += span.tokens.len();
    }
    // One head at a time stays in cache, and small tasks last let the threads finish together.
    tasks.sort_by_key(|task| (task.kv_head, Reverse(task.positions.len() * task.positions.end)));
    tasks
}
