//! A hash table from a block's id to its handle. It costs five to eleven bytes a block, because the
//! id itself stays in the block's node.

use hashbrown::HashTable;

use crate::{BlockId, slab::Handle};

/// Each grows by itself, so that growing moves a few thousand of a million handles.
const SHARDS: usize = 256;

pub(super) struct Table {
    shards: Box<[HashTable<Handle>; SHARDS]>,
    hasher: Hasher,
}

/// Multiply-shift over the whole id, with secret factors. It is strongly universal, so a client
/// that picks its ids cannot make them collide, and it costs four multiplications.
struct Hasher {
    factors: [u128; 4],
    offset: u128,
}

impl Hasher {
    fn hash(&self, id: &BlockId) -> u64 {
        let words = id.as_bytes().as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let products =
            words.zip(self.factors).map(|(word, factor)| factor.wrapping_mul(word.into()));
        (products.fold(self.offset, u128::wrapping_add) >> 64) as u64
    }
}

impl Table {
    pub fn new() -> Self {
        Self {
            shards: Box::new([const { HashTable::new() }; SHARDS]),
            hasher: Hasher { factors: rand::random(), offset: rand::random() },
        }
    }

    pub fn find<'a>(&self, id: &BlockId, id_of: impl Fn(Handle) -> &'a BlockId) -> Option<Handle> {
        let hash = self.hasher.hash(id);
        self.shards[shard(hash)].find(hash, |&handle| id_of(handle) == id).copied()
    }

    /// Most likely the handle of `id`, if it is here. It reads no node.
    pub fn guess(&self, id: &BlockId) -> Option<Handle> {
        let hash = self.hasher.hash(id);
        self.shards[shard(hash)].find(hash, |_| true).copied()
    }

    /// Adds a handle whose id is not here yet.
    pub fn insert<'a>(&mut self, handle: Handle, id_of: impl Fn(Handle) -> &'a BlockId) {
        let hash_of = |handle: &Handle| self.hasher.hash(id_of(*handle));
        let hash = hash_of(&handle);
        self.shards[shard(hash)].insert_unique(hash, handle, hash_of);
    }

    pub fn remove(&mut self, id: &BlockId, handle: Handle) {
        let hash = self.hasher.hash(id);
        if let Ok(entry) = self.shards[shard(hash)].find_entry(hash, |&other| other == handle) {
            entry.remove();
        }
    }
}

/// From the middle bits: a table uses the lowest and the highest.
fn shard(hash: u64) -> usize {
    (hash >> 32) as usize % SHARDS
}
