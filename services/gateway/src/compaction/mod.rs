//! Runs the stages of `hearth_context::compaction`, with what only a server has: a model that can be
//! forked on its cached prefix, a pool that can be asked, and the time between turns.
//!
//! `rules` says which stages a tenant gets. A `forker` makes the gateway's own requests, `ahead`
//! prepares the next view with them at idle priority, and `turn` puts it all on a turn's path.

mod ahead;
mod forker;
mod rules;
mod turn;

use hearth_context::compaction::{Decision, Entry, PartAt};
use hearth_proto::v1;

pub use self::{
    ahead::Ahead,
    forker::{Forker, Spent},
    rules::{Policies, Rules},
    turn::Past,
};

/// What clients and operators are told of a decision. It holds none of the session's text.
pub fn report(entry: &Entry) -> v1::Compaction {
    let count = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
    v1::Compaction {
        stage: entry.stage.name().to_owned(),
        tokens_before: count(entry.tokens_before),
        tokens_after: count(entry.tokens_after),
        breaks_prefix: entry.breaks_prefix,
        result_count: count(changed_parts(entry).len()),
        failure: match &entry.decision {
            Decision::Failure(failure) => failure.to_string(),
            _ => String::new(),
        },
        failures_in_a_row: entry.failures,
        ..v1::Compaction::default()
    }
}

pub fn changed_parts(entry: &Entry) -> Vec<PartAt> {
    match &entry.decision {
        Decision::Replace(replacements) => {
            replacements.iter().map(|replacement| replacement.part).collect()
        }
        Decision::Clear(parts) => parts.clone(),
        _ => Vec::new(),
    }
}

/// Whether what an [`Ahead`] holds is used up, or of no more use, once `entry` is logged.
pub fn ends_preparation(entry: &Entry) -> bool {
    entry.breaks_prefix || matches!(entry.decision, Decision::Failure(_))
}
