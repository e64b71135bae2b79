//! The queue before the batch: a sequence leaves it once the pool has room for all its tokens.
//!
//! While the head waits for room, nothing in the queue holds a block. So running sequences can
//! always finish, and then the head fits.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use hearth_kvstore::Pool;

use crate::sequence::Sequence;

/// The most sequences that run at once.
pub const MOST_RUNNING: usize = 256;
/// The most new requests that wait. Ones that have begun are never turned away.
const MOST_WAITING: usize = 1024;
/// Each sequence is admitted with this much to spare, for the block that it copies its tail from.
pub const SPARE_BLOCKS: usize = 1;

#[derive(Default)]
pub struct Admission {
    /// Handed over or preempted. Their readers are in mid-reply, so they go first.
    resuming: VecDeque<Sequence>,
    new: VecDeque<Sequence>,
    /// The sum of all reservations. Each holds a reference, so those count the running sequences.
    reserved_blocks: Arc<AtomicUsize>,
}

/// Room that an admitted sequence will need and has not allocated yet.
pub struct Reservation {
    blocks: usize,
    total: Arc<AtomicUsize>,
}

impl Admission {
    pub fn is_empty(&self) -> bool {
        self.resuming.is_empty() && self.new.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.resuming.len() + self.new.len() >= MOST_WAITING
    }

    pub fn push_new(&mut self, sequence: Sequence) {
        self.new.push_back(sequence);
    }

    pub fn push_resuming(&mut self, sequence: Sequence) {
        self.resuming.push_back(sequence);
    }

    /// Returns the head of the queue, with its room reserved, if it fits now.
    pub fn admit(&mut self, pool: &Pool) -> Option<Sequence> {
        self.resuming.retain(|sequence| !sequence.is_abandoned());
        self.new.retain(|sequence| !sequence.is_abandoned());
        if Arc::strong_count(&self.reserved_blocks) > MOST_RUNNING {
            return None;
        }
        let queue = if self.resuming.is_empty() { &mut self.new } else { &mut self.resuming };
        let head = queue.front()?;
        // Pinning what is resident first keeps a prefix that others share from being counted twice.
        let resident = head.look_up(|chain, tokens| pool.lookup_resident(chain, tokens)).blocks;
        let blocks = head.blocks_lacking() - resident.len();
        if pool.available_blocks()
            < self.reserved_blocks.load(Ordering::Relaxed) + blocks + SPARE_BLOCKS
        {
            self.resuming.iter_mut().for_each(|sequence| sequence.leased.clear());
            return None;
        }
        let mut sequence = queue.pop_front()?;
        sequence.leased.extend(resident.into_iter().map(|hit| hit.block));
        self.reserved_blocks.fetch_add(blocks, Ordering::Relaxed);
        sequence.reservation =
            Some(Reservation { blocks, total: Arc::clone(&self.reserved_blocks) });
        Some(sequence)
    }
}

impl Reservation {
    pub fn lower_to(&mut self, blocks: usize) {
        let freed = self.blocks.saturating_sub(blocks);
        self.blocks -= freed;
        self.total.fetch_sub(freed, Ordering::Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.lower_to(0);
    }
}
