//! Brings a prefix into the local pool from those who hold it.
//!
//! Lanes, a few for each holder, each take the earliest blocks that their holder can give, one
//! round at a time. So a fast holder gives more than a slow one, and what one fails to give stays
//! open to the others. Blocks land in their slots, and are published once their checksums pass.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Peers, claims::Claim};
use crate::{
    BlockKey, Pinned,
    transfer::{Cancel, Client, Loaded, ROUND_BYTES, Sink, client::side_by_side, round_length},
};

/// One bit each in [`Block::Missing`].
const MAX_HOLDERS: usize = u8::BITS as usize;

/// A peer that is believed to hold the start of a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The address of the peer's transfer port.
    pub address: String,
    /// It is asked for none but this many leading keys.
    pub blocks: usize,
}

/// What a fetch brought.
#[derive(Clone, Debug)]
pub struct Fetched {
    /// The leading run of the keys that is now in local DRAM, from wherever it came.
    pub blocks: Vec<Pinned>,
    /// The blocks that this call itself took from peers.
    pub moved_blocks: usize,
    /// The time spent on peers.
    pub elapsed: Duration,
}

enum Block {
    Here(Pinned),
    /// The block has not arrived. The bits name the holders that may still have it.
    Missing(u8),
}

struct Fetch<'a> {
    peers: &'a Peers,
    keys: &'a [BlockKey],
    block_bytes: usize,
    round_blocks: usize,
    progress: Mutex<Progress>,
}

struct Progress {
    blocks: Vec<Block>,
    moved_blocks: usize,
}

impl Progress {
    /// The missing blocks and their holders, up to the first that nobody has: past that, no block
    /// is of any use.
    fn open(&self) -> impl Iterator<Item = (usize, u8)> {
        let missing = self.blocks.iter().enumerate().filter_map(|(index, block)| match block {
            Block::Here(_) => None,
            Block::Missing(holders) => Some((index, *holders)),
        });
        missing.take_while(|(_, holders)| *holders != 0)
    }

    fn rule_out(&mut self, ruled_out: u8, indices: impl IntoIterator<Item = usize>) {
        for index in indices {
            if let Block::Missing(holders) = &mut self.blocks[index] {
                *holders &= !ruled_out;
            }
        }
    }
}

impl Peers {
    /// Pins the longest run of `keys` that the local pool and the first eight `holders` have
    /// between them. The blocks must be of the pool's own block size.
    ///
    /// It cannot fail, only stop short: at a block that nobody gives intact, when the pool has no
    /// more room, or when it is cancelled.
    pub fn fetch(&self, keys: &[BlockKey], holders: &[Holder], cancel: &Cancel) -> Fetched {
        match self.0.pool.block_bytes() {
            Some(block_bytes) => self.fetch_sized(keys, block_bytes, holders, cancel),
            None => self.fetch_sized(keys, 0, &[], cancel),
        }
    }

    /// As [`fetch`](Self::fetch), for blocks of an outside engine, which have `block_bytes` each.
    pub fn fetch_sized(
        &self,
        keys: &[BlockKey],
        block_bytes: usize,
        holders: &[Holder],
        cancel: &Cancel,
    ) -> Fetched {
        let (pool, holders) = (&self.0.pool, &holders[..holders.len().min(MAX_HOLDERS)]);
        let held_by = |index: usize| {
            let having = holders.iter().enumerate().filter(|(_, holder)| index < holder.blocks);
            having.map(|(number, _)| 1 << number).sum()
        };
        let local = pool.get(&keys.iter().map(BlockKey::id).collect::<Vec<_>>());
        let block = |(index, local): (_, Option<_>)| {
            local.map_or_else(|| Block::Missing(held_by(index)), Block::Here)
        };
        let blocks = local.into_iter().enumerate().map(block).collect();
        let fetch = Fetch {
            peers: self,
            keys,
            block_bytes,
            round_blocks: round_length(std::iter::repeat(block_bytes), ROUND_BYTES),
            progress: Mutex::new(Progress { blocks, moved_blocks: 0 }),
        };
        let started = Instant::now();
        fetch.run(holders, cancel);

        let Progress { blocks, moved_blocks } = fetch.progress.into_inner();
        let here = |block| if let Block::Here(pinned) = block { Some(pinned) } else { None };
        Fetched {
            blocks: blocks.into_iter().map_while(here).collect(),
            moved_blocks,
            elapsed: started.elapsed(),
        }
    }
}

impl Fetch<'_> {
    fn run(&self, holders: &[Holder], cancel: &Cancel) {
        while !cancel.is_cancelled() {
            let open: Vec<_> = self.progress.lock().open().collect();
            let Some(&(first, holders_of_first)) = open.first() else { return };
            // Another fetch may be bringing it, and many behind it.
            if !self.peers.0.claims.wait_for(&self.keys[first].id()) {
                continue;
            }
            // Every holder gets a lane before any gets a second, and there is a round for each.
            let rounds = open.len().div_ceil(self.round_blocks);
            let useful = holders.iter().enumerate();
            let useful = useful.filter(|(number, _)| holders_of_first & (1 << number) != 0);
            let lanes = std::iter::repeat_n(useful, self.peers.0.options.lanes.get()).flatten();
            side_by_side(lanes.take(rounds), |(number, holder)| {
                let client = self.peers.client(&holder.address, cancel);
                while self.round(&client, 1 << number) {}
            });
        }
    }

    /// Returns false if the holder has nothing to give just now.
    fn round(&self, client: &Client, holder: u8) -> bool {
        let (indices, claim) = {
            let progress = self.progress.lock();
            let held = progress.open().filter(|(_, holders)| holders & holder != 0);
            let held = held.map(|(index, _)| (index, self.keys[index].id()));
            self.peers.0.claims.claim(held, self.round_blocks)
        };
        if indices.is_empty() {
            return false;
        }
        let indices = self.still_missing(indices, &claim);
        let pool = &self.peers.0.pool;
        let mut slots = pool.allocate_many(&vec![self.block_bytes; indices.len()]);
        let (indices, without_room) = indices.split_at(slots.len());
        self.progress.lock().rule_out(u8::MAX, without_room.iter().copied());
        if slots.is_empty() {
            return true;
        }

        let ids = indices.iter().map(|&index| self.keys[index].id());
        let sinks = slots.iter_mut().map(|slot| Sink::whole(&mut **slot));
        let Ok(loaded) = client.get_round(&mut ids.zip(sinks).collect::<Vec<_>>()) else {
            self.progress.lock().rule_out(holder, 0..self.keys.len());
            return false;
        };
        let (mut arrived, mut intact) = (Vec::new(), Vec::new());
        for ((&index, slot), loaded) in indices.iter().zip(slots).zip(loaded) {
            if let Loaded::Hit { bytes, checksum } = loaded
                && bytes == self.block_bytes
            {
                arrived.push(index);
                intact.push((slot, self.keys[index].clone(), Some(checksum)));
            }
        }
        let published = pool.publish_many(intact);
        let mut progress = self.progress.lock();
        progress.moved_blocks += arrived.len();
        for (index, block) in arrived.into_iter().zip(published) {
            progress.blocks[index] = Block::Here(block);
        }
        progress.rule_out(holder, indices.iter().copied());
        true
    }

    /// Takes those that another fetch has brought since this one began.
    fn still_missing(&self, indices: Vec<usize>, claim: &Claim<'_>) -> Vec<usize> {
        let local = self.peers.0.pool.pin_many(claim.ids());
        let (mut progress, mut missing) = (self.progress.lock(), Vec::new());
        for (index, local) in indices.into_iter().zip(local) {
            match local {
                Some(block) => progress.blocks[index] = Block::Here(block),
                None => missing.push(index),
            }
        }
        missing
    }
}
