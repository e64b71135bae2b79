//! One member of the fleet, and how far its stream has come.

use std::time::{Duration, Instant};

use hearth_cluster::Member;
use hearth_proto::v1::WatchBlocksResponse;

use super::{Incarnation, StreamError};
use crate::{index::PoolNumber, load::LoadEstimate};

/// A member, with what the scheduler has learnt of it.
pub struct Worker {
    /// The worker as it registered.
    pub member: Member,
    /// Starts afresh when the worker restarts.
    pub load: LoadEstimate,
    pub(super) joined: Instant,
    pub(super) unreachable: bool,
    pub(super) pool: Option<Incarnation>,
    /// Where the index has its pool's latest complete snapshot, and the changes since.
    pub(super) indexed: Option<PoolNumber>,
    /// The serial of the only stream that is listened to.
    pub(super) stream: Option<u64>,
    pub(super) next_sequence: u64,
}

impl Worker {
    pub(super) fn new(member: Member, now: Instant) -> Self {
        Self {
            member,
            load: LoadEstimate::default(),
            joined: now,
            unreachable: false,
            pool: None,
            indexed: None,
            stream: None,
            next_sequence: 0,
        }
    }

    /// When it started, by its own account, so that every replica agrees. Until it has spoken,
    /// when it was first listed.
    pub(crate) fn joined(&self) -> Instant {
        self.joined
    }

    /// Whether its last stream failed or fell silent. One that has not spoken yet is reachable.
    pub fn unreachable(&self) -> bool {
        self.unreachable
    }

    /// Identifies its pool, which workers may share. `None` until the worker has reported.
    pub fn pool(&self) -> Option<Incarnation> {
        self.pool
    }

    /// Whether its first snapshot is still awaited, so that what it holds is a guess.
    pub fn rebuilding(&self) -> bool {
        self.indexed.is_none() && !self.unreachable
    }

    /// Takes all of a message but its blocks. Returns `false` for one that it has had before.
    pub(super) fn hear(
        &mut self,
        message: WatchBlocksResponse,
        now: Instant,
    ) -> Result<bool, StreamError> {
        let pool = Some(Incarnation(message.incarnation));
        let first = self.next_sequence == 0;
        let belongs = if first { message.reset } else { pool == self.pool };
        if !belongs || message.sequence > self.next_sequence {
            return Err(StreamError::Gap);
        } else if message.sequence < self.next_sequence {
            return Ok(false);
        }
        if pool != self.pool {
            if self.pool.is_some() {
                self.load = LoadEstimate::default();
            }
            self.joined = now.checked_sub(Duration::from_millis(message.uptime_ms)).unwrap_or(now);
            self.pool = pool;
        }
        self.next_sequence += 1;
        self.unreachable = false;
        self.load.report(message.load.unwrap_or_default().into());
        Ok(true)
    }
}
