//! The blocks of one tier: by id, by their tokens, and in eviction order.
//!
//! Every operation is O(log n). A block's rank depends only on itself, on whether it has children
//! and on the sibling after it, so an insert or a removal re-ranks at most two other blocks.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    ops::Bound::{Excluded, Unbounded},
};

use crate::{BlockEvent, BlockId, BlockKey, Tier, journal::Journal};

/// What evicting a block would cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// Nothing is waiting for it.
    Spare,
    /// It would be lost before write-behind reached it.
    Unsaved,
    /// It cannot be evicted.
    Held,
}

/// Where a block is in the tree of prefixes. A block is useless without its ancestors, so they
/// go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Position {
    /// A partial block that a longer sibling covers.
    Redundant,
    Leaf {
        used_at: u64,
    },
    Inner {
        depth: Reverse<u64>,
    },
}

/// A block's place in the eviction order. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub standing: Standing,
    pub position: Position,
    pub id: BlockId,
}

pub(crate) struct Entry<V> {
    pub key: BlockKey,
    pub value: V,
    standing: Standing,
    used_at: u64,
    rank: Option<Rank>,
}

pub(crate) struct Catalog<V> {
    tier: Tier,
    entries: HashMap<BlockId, Entry<V>>,
    listing: BTreeSet<BlockKey>,
    /// By parent, which need not be here itself.
    child_counts: HashMap<BlockId, usize>,
    order: BTreeSet<Rank>,
    clock: u64,
    journal: Journal,
}

impl<V> Catalog<V> {
    pub fn new(tier: Tier) -> Self {
        Self {
            tier,
            entries: HashMap::new(),
            listing: BTreeSet::new(),
            child_counts: HashMap::new(),
            order: BTreeSet::new(),
            clock: 0,
            journal: Journal::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, id: &BlockId) -> Option<&Entry<V>> {
        self.entries.get(id)
    }

    pub fn value_mut(&mut self, id: &BlockId) -> Option<&mut V> {
        self.entries.get_mut(id).map(|entry| &mut entry.value)
    }

    pub fn contains(&self, id: &BlockId) -> bool {
        self.entries.contains_key(id)
    }

    /// Adds a block that is not here yet, as just used.
    pub fn insert(&mut self, key: BlockKey, value: V, standing: Standing) {
        self.clock += 1;
        let entry = Entry { key: key.clone(), value, standing, used_at: self.clock, rank: None };
        let replaced = self.entries.insert(key.id(), entry);
        debug_assert!(replaced.is_none());
        self.listing.insert(key.clone());
        if let Some(parent) = key.parent() {
            *self.child_counts.entry(parent).or_default() += 1;
        }
        self.rerank(&key.id());
        self.announce(&key, false);
    }

    pub fn remove(&mut self, id: &BlockId) -> Option<Entry<V>> {
        let entry = self.entries.remove(id)?;
        self.listing.remove(&entry.key);
        if let Some(rank) = &entry.rank {
            self.order.remove(rank);
        }
        if let Some(parent) = entry.key.parent() {
            match self.child_counts.get_mut(&parent) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.child_counts.remove(&parent)),
            }
        }
        self.announce(&entry.key, true);
        Some(entry)
    }

    pub fn set_standing(&mut self, id: &BlockId, standing: Standing) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.standing = standing;
            self.rerank(id);
        }
    }

    /// Counts a block as just used.
    pub fn touch(&mut self, id: &BlockId) {
        if let Some(entry) = self.entries.get_mut(id) {
            self.clock += 1;
            entry.used_at = self.clock;
            self.rerank(id);
        }
    }

    /// The blocks that are not held, in the order in which to evict them.
    pub fn victims(&self) -> impl Iterator<Item = Rank> {
        self.order.iter().copied()
    }

    /// The block that shares the most leading tokens with `probe`, and how many.
    pub fn closest(&self, probe: &BlockKey) -> Option<(&BlockKey, usize)> {
        let neighbours = self.before(probe).into_iter().chain(self.listing.range(probe..).next());
        let matches = neighbours.map(|key| (key, key.shared_tokens(probe)));
        matches.filter(|(_, tokens)| *tokens > 0).max_by_key(|(_, tokens)| *tokens)
    }

    /// Whether a longer sibling here covers `key`.
    pub fn has_longer(&self, key: &BlockKey) -> bool {
        let after = self.listing.range((Excluded(key), Unbounded)).next();
        after.is_some_and(|after| after.covers(key))
    }

    /// The block that sorts just before `key`: the only one that `key` can make redundant.
    pub fn before(&self, key: &BlockKey) -> Option<&BlockKey> {
        self.listing.range(..key).next_back()
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// The events that would fill an empty tier with these blocks.
    pub fn snapshot(&self) -> impl Iterator<Item = BlockEvent> {
        self.entries.keys().map(|&id| BlockEvent { id, tier: self.tier, removed: false })
    }

    /// Tells watchers, and the blocks whose rank depends on it, that `key` came or went.
    fn announce(&mut self, key: &BlockKey, removed: bool) {
        self.journal.push(BlockEvent { id: key.id(), tier: self.tier, removed });
        for relative in [key.parent(), self.before(key).map(BlockKey::id)].iter().flatten() {
            self.rerank(relative);
        }
    }

    fn rerank(&mut self, id: &BlockId) {
        let rank = self.entries.get(id).and_then(|entry| self.rank(entry));
        let Some(entry) = self.entries.get_mut(id) else { return };
        if let Some(old) = std::mem::replace(&mut entry.rank, rank) {
            self.order.remove(&old);
        }
        self.order.extend(rank);
    }

    fn rank(&self, entry: &Entry<V>) -> Option<Rank> {
        let id = entry.key.id();
        let (standing, position) = if entry.standing == Standing::Held {
            return None;
        } else if self.child_counts.contains_key(&id) {
            (entry.standing, Position::Inner { depth: Reverse(entry.key.link().depth) })
        } else if self.has_longer(&entry.key) {
            (Standing::Spare, Position::Redundant)
        } else {
            (entry.standing, Position::Leaf { used_at: entry.used_at })
        };
        Some(Rank { standing, position, id })
    }
}
