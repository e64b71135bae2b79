//! The queue before the batch: a sequence leaves it once the store has room for all its tokens.
//!
//! While the head waits for room, nothing in the queue holds a block. So running sequences can
//! always finish, and then the head fits.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use hearth_kvstore::BLOCK_TOKENS;

use crate::{
    lease::Lease,
    load::Census,
    sequence::{Active, Sequence},
    store::Store,
};

/// The most sequences that run at once.
pub const MOST_RUNNING: usize = 256;
/// The most new requests that wait. Ones that have begun are never turned away.
const MOST_WAITING: usize = 1024;
/// The most idle requests, and how many of them run at once: few, so that their steps are short.
pub const MOST_IDLE: usize = 256;
const MOST_RUNNING_IDLE: usize = 8;
/// Each sequence is admitted with this much to spare, for the block that it copies its tail from.
pub const SPARE_BLOCKS: usize = 1;
/// A running session's turn overtakes the new sessions that arrived up to this long before it. Its
/// prefix is still cached, and they would evict it; yet none of them waits for ever.
pub const HEAD_START: Duration = Duration::from_secs(10);

/// Why a sequence waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Handed over or preempted. Its reader is in mid-reply, so it goes first.
    Resuming,
    /// A later turn of a running session.
    Continuing,
    New,
    /// Nobody waits for it. It is admitted only while the engine has no other kind.
    Idle,
}

#[derive(Default)]
pub struct Admission {
    /// A queue for each [`Lane`], in order of arrival.
    lanes: [VecDeque<(Instant, Sequence)>; 4],
}

impl Admission {
    pub fn is_empty(&self) -> bool {
        self.lanes.iter().all(VecDeque::is_empty)
    }

    pub fn is_full(&self) -> bool {
        self.lanes[..Lane::Idle as usize].iter().map(VecDeque::len).sum::<usize>() >= MOST_WAITING
    }

    pub fn push(&mut self, sequence: Sequence, lane: Lane, now: Instant) {
        self.lanes[lane as usize].push_back((now, sequence));
    }

    /// Returns the head of the queue, if it fits beside what the admitted have yet to take.
    pub fn admit<S: Store>(&mut self, store: &S, census: &Census) -> Option<Active<S>> {
        for lane in &mut self.lanes {
            lane.retain(|(_, sequence)| !sequence.is_abandoned());
        }
        let (running, reserved) = census.admitted();
        let lane = self.next_lane();
        let must_yield = lane == Lane::Idle && (running >= MOST_RUNNING_IDLE || census.has_live());
        if running >= MOST_RUNNING || must_yield {
            return None;
        }
        let lane = &mut self.lanes[lane as usize];
        let (_, head) = lane.front()?;
        // Pinning what is resident first keeps a prefix that others share from being counted twice.
        let resident = head.find(store);
        let whole = resident.iter().filter(|found| found.tokens == BLOCK_TOKENS).count();
        let spare = SPARE_BLOCKS - (resident.len() - whole);
        if store.available() < reserved + head.blocks() - whole + spare {
            for (_, sequence) in &mut self.lanes[Lane::Resuming as usize] {
                sequence.lease = Lease::default();
            }
            return None;
        }
        Some(Active::new(lane.pop_front()?.1, resident))
    }

    fn next_lane(&self) -> Lane {
        let arrival = |lane: Lane| self.lanes[lane as usize].front().map(|(arrival, _)| *arrival);
        match [Lane::Resuming, Lane::Continuing, Lane::New].map(arrival) {
            [Some(_), ..] => Lane::Resuming,
            [_, Some(turn), Some(new)] if new + HEAD_START <= turn => Lane::New,
            [_, Some(_), _] => Lane::Continuing,
            [_, _, Some(_)] => Lane::New,
            _ => Lane::Idle,
        }
    }
}
