//! How busy one worker is: its last report, plus what was sent to it and is not in that report.
//!
//! A placement counts from the moment it is made until the worker names its attempt, or until it
//! is overdue. So a burst is spread although no report falls inside it, and nothing counts twice.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use hearth_proto::v1;

use crate::rates::{Rates, duration_or_zero};

/// A worker reports each job that it accepts, so one that it has not named by now never arrived.
const REPORT_DUE: Duration = Duration::from_secs(2);
/// The bound on unreported placements, which is what a worker's own queue holds.
const MOST_UNREPORTED: usize = 1024;
/// Far beyond any worker, and far from overflow.
const MOST_TOKENS: u64 = 1 << 48;

/// Names one job, on every worker that has a part in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt(u64);

impl Attempt {
    pub fn new(id: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Work that is accepted and not finished.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub prefills: u64,
    pub decodes: u64,
    pub backlog_seconds: f64,
    pub decode_context_tokens: u64,
    pub committed_tokens: u64,
}

impl Work {
    pub fn requests(&self) -> u64 {
        self.prefills + self.decodes
    }

    fn add(&mut self, other: &Self) {
        self.prefills += other.prefills;
        self.decodes += other.decodes;
        self.backlog_seconds += other.backlog_seconds;
        self.decode_context_tokens += other.decode_context_tokens;
        self.committed_tokens += other.committed_tokens;
    }

    fn subtract(&mut self, part: &Self) {
        self.prefills -= part.prefills;
        self.decodes -= part.decodes;
        self.backlog_seconds -= part.backlog_seconds;
        self.decode_context_tokens -= part.decode_context_tokens;
        self.committed_tokens -= part.committed_tokens;
        // Rounding must not leave a backlog that no prompt accounts for.
        if self.prefills == 0 {
            self.backlog_seconds = 0.0;
        }
    }
}

/// One report of a worker.
#[derive(Clone, Debug, Default)]
pub struct Load {
    work: Work,
    capacity_tokens: u64,
    pool_fill: f32,
    rates: Rates,
    accepted: Vec<Attempt>,
}

impl From<v1::WorkerLoad> for Load {
    fn from(load: v1::WorkerLoad) -> Self {
        Self {
            work: Work {
                prefills: load.prefills.into(),
                decodes: load.decodes.into(),
                backlog_seconds: duration_or_zero(load.backlog_seconds),
                decode_context_tokens: load.decode_context_tokens.min(MOST_TOKENS),
                committed_tokens: load.committed_tokens.min(MOST_TOKENS),
            },
            capacity_tokens: load.capacity_tokens,
            pool_fill: load.pool_fill,
            rates: Rates::reported(load.rates.unwrap_or_default(), load.chunk_tokens),
            accepted: load.accepted_attempts.iter().map(|id| Attempt::new(id)).collect(),
        }
    }
}

struct Unreported {
    attempt: Attempt,
    work: Work,
    placed: Instant,
}

/// All that placement remembers of one worker.
#[derive(Default)]
pub struct LoadEstimate {
    reported: Work,
    /// Oldest first.
    unreported: VecDeque<Unreported>,
    unreported_sum: Work,
    pub(crate) rates: Rates,
    /// Zero until it is reported.
    pub(crate) capacity_tokens: u64,
    /// Of its largest tier, from 0 to 1.
    pub(crate) pool_fill: f32,
    /// The number of the last placement that gave it work.
    pub(crate) last_chosen: Option<u64>,
    /// The number of the last placement that named it as a holder.
    pub(crate) last_named: Option<u64>,
}

impl LoadEstimate {
    pub(crate) fn report(&mut self, load: Load) {
        (self.reported, self.rates) = (load.work, load.rates);
        (self.capacity_tokens, self.pool_fill) = (load.capacity_tokens, load.pool_fill);
        for attempt in load.accepted {
            if let Some(index) = self.unreported.iter().position(|sent| sent.attempt == attempt) {
                self.forget(index);
            }
        }
    }

    pub(crate) fn place(&mut self, attempt: Attempt, work: Work, now: Instant) {
        if self.unreported.len() == MOST_UNREPORTED {
            self.forget(0);
        }
        self.unreported_sum.add(&work);
        self.unreported.push_back(Unreported { attempt, work, placed: now });
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        while self.unreported.front().is_some_and(|sent| now >= sent.placed + REPORT_DUE) {
            self.forget(0);
        }
    }

    pub(crate) fn work(&self) -> Work {
        let mut work = self.reported;
        work.add(&self.unreported_sum);
        work
    }

    fn forget(&mut self, index: usize) {
        if let Some(sent) = self.unreported.remove(index) {
            self.unreported_sum.subtract(&sent.work);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placement_counts_until_the_worker_names_it_or_it_is_overdue() {
        let report = |decodes, accepted: &[&str]| {
            let accepted_attempts = accepted.iter().map(|&id| id.into()).collect();
            Load::from(v1::WorkerLoad { decodes, accepted_attempts, ..Default::default() })
        };
        let (mut estimate, now) = (LoadEstimate::default(), Instant::now());
        for id in ["a", "b"] {
            estimate.place(Attempt::new(id), Work { decodes: 1, ..Work::default() }, now);
        }
        estimate.report(report(5, &["of another scheduler"]));
        assert_eq!(estimate.work().decodes, 7);
        estimate.report(report(6, &["b"]));
        assert_eq!(estimate.work().decodes, 7);
        estimate.expire(now + REPORT_DUE);
        assert_eq!(estimate.work().decodes, 6);
    }
}
