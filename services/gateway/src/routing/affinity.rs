//! Rendezvous hashing: a member that joins or leaves moves only the conversations that rank it first.

use std::sync::atomic::{AtomicU64, Ordering};

use hearth_context::Digest;
use hearth_kvstore::BlockId;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Names a conversation by what all of its turns begin with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Affinity(u64);

impl Affinity {
    /// `opening` is all that comes before the first reply.
    pub fn new(tenant: &str, opening: impl IntoIterator<Item = Digest>) -> Self {
        let chain = |seed, part: Digest| xxh3_64_with_seed(&part.0.to_le_bytes(), seed);
        Self(opening.into_iter().fold(xxh3_64_with_seed(tenant.as_bytes(), 0), chain))
    }

    /// An affinity that all prompts with a block in common share.
    pub fn of_first_block(id: &BlockId) -> Self {
        Self(u64::from_le_bytes(id.as_bytes().as_chunks().0[0]))
    }

    /// The conversation prefers the member with the highest.
    pub fn rank(self, address: &str) -> u64 {
        xxh3_64_with_seed(address.as_bytes(), self.0)
    }
}

/// The worker that each recent conversation last went to, in a table of fixed size.
///
/// A slot holds that worker's rank, which no other conversation shares. So one that has lost its
/// slot to another matches no worker, and is only forgotten.
pub struct LastWorkers(Box<[AtomicU64]>);

impl LastWorkers {
    const SLOTS: usize = 1 << 18;

    pub fn new() -> Self {
        Self((0..Self::SLOTS).map(|_| AtomicU64::default()).collect())
    }

    pub fn set(&self, affinity: Affinity, address: &str) {
        self.slot(affinity).store(affinity.rank(address), Ordering::Relaxed);
    }

    /// Orders workers: the conversation's last one is the highest, and then come the others by rank.
    pub fn preference(&self, affinity: Affinity, address: &str) -> (bool, u64) {
        let rank = affinity.rank(address);
        (rank == self.slot(affinity).load(Ordering::Relaxed), rank)
    }

    fn slot(&self, affinity: Affinity) -> &AtomicU64 {
        &self.0[affinity.0 as usize % Self::SLOTS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversations_spread_evenly() {
        let addresses = ["10.0.0.1:7000", "10.0.0.2:7000", "10.0.0.3:7000", "10.0.0.3:7001"];
        let mut counts = [0; 4];
        for task in 0..4000 {
            let affinity = Affinity::new("red", [Digest(task)]);
            counts[(0..4).max_by_key(|&index| affinity.rank(addresses[index])).unwrap()] += 1;
        }
        assert!(counts.iter().all(|count| (880..1120).contains(count)), "{counts:?}");
    }
}
