//! The blocks of a tier in memory: a [`Tree`] that also has their keys, lists them by their tokens
//! and reports what comes and goes.
//!
//! Whether a block is redundant depends only on the sibling after it, so an insert or a removal
//! changes that for at most one other block.

mod accounts;
mod departures;
mod order;
mod table;
mod tree;

use std::{
    collections::BTreeSet,
    ops::{
        Bound::{Excluded, Unbounded},
        Range,
    },
};

pub(crate) use accounts::Footprint;
pub(crate) use order::{Position, Rank, Standing};
pub(crate) use tree::Tree;

use crate::{BlockEvent, BlockId, BlockKey, Departure, Tier, journal::Journal, slab::Handle};

pub(crate) struct Entry<V> {
    pub key: BlockKey,
    pub value: V,
}

pub(crate) struct Catalog<V> {
    tier: Tier,
    tree: Tree<Entry<V>>,
    /// The keys that have tokens.
    listing: BTreeSet<BlockKey>,
    pub journal: Journal,
}

impl<V: Footprint> Footprint for Entry<V> {
    fn bytes(&self) -> u64 {
        self.value.bytes()
    }
}

impl<V: Footprint> Catalog<V> {
    pub fn new(tier: Tier) -> Self {
        Self { tier, tree: Tree::new(), listing: BTreeSet::new(), journal: Journal::default() }
    }

    pub fn tree(&self) -> &Tree<Entry<V>> {
        &self.tree
    }

    pub fn tree_mut(&mut self) -> &mut Tree<Entry<V>> {
        &mut self.tree
    }

    pub fn get(&self, id: &BlockId) -> Option<&Entry<V>> {
        self.tree.get(id)
    }

    pub fn value_mut(&mut self, id: &BlockId) -> Option<&mut V> {
        self.tree.find(id).map(|handle| &mut self.tree.value_mut(handle).value)
    }

    pub fn contains(&self, id: &BlockId) -> bool {
        self.get(id).is_some()
    }

    /// Adds a block that is not here yet, as just used.
    pub fn insert(&mut self, key: BlockKey, value: V, standing: Standing) -> Handle {
        let entry = Entry { key: key.clone(), value };
        let handle = self.tree.insert(key.id(), key.parent(), key.owner(), entry, standing);
        self.journal.push(BlockEvent { id: key.id(), tier: self.tier, removed: false });
        if key.has_tokens() {
            self.tree.set_covered(handle, self.has_longer(&key));
            self.listing.insert(key.clone());
            self.review_sibling_before(&key);
        }
        handle
    }

    pub fn remove(&mut self, id: &BlockId, why: Departure) -> Option<Entry<V>> {
        let entry = self.tree.remove(self.tree.find(id)?, Some(why));
        self.journal.push(BlockEvent { id: *id, tier: self.tier, removed: true });
        if entry.key.has_tokens() {
            self.listing.remove(&entry.key);
            self.review_sibling_before(&entry.key);
        }
        Some(entry)
    }

    pub fn set_standing(&mut self, id: &BlockId, standing: Standing) {
        if let Some(handle) = self.tree.find(id) {
            self.tree.set_standing(handle, standing);
        }
    }

    /// Counts a block as just used.
    pub fn touch(&mut self, id: &BlockId) {
        if let Some(handle) = self.tree.find(id) {
            self.tree.touch(handle);
        }
    }

    /// Counts a block as never used.
    pub fn chill(&mut self, id: &BlockId) {
        if let Some(handle) = self.tree.find(id) {
            self.tree.date(handle, 0);
        }
    }

    /// The block that shares the most leading tokens with `probe`, and how many.
    pub fn closest(&self, probe: &BlockKey) -> Option<(&BlockKey, usize)> {
        let neighbours = self.before(probe).into_iter().chain(self.listing.range(probe..).next());
        let matches = neighbours.map(|key| (key, key.shared_tokens(probe)));
        matches.filter(|(_, tokens)| *tokens > 0).max_by_key(|(_, tokens)| *tokens)
    }

    /// Whether a longer sibling here covers `key`.
    pub fn has_longer(&self, key: &BlockKey) -> bool {
        let after = || self.listing.range((Excluded(key), Unbounded)).next();
        key.has_tokens() && !key.is_whole() && after().is_some_and(|after| after.covers(key))
    }

    /// The events that would fill an empty tier with a slice of [`Tree::places`].
    pub fn snapshot(&self, places: Range<usize>) -> impl Iterator<Item = BlockEvent> {
        self.tree.scan(places).map(|(id, _)| BlockEvent { id, tier: self.tier, removed: false })
    }

    fn before(&self, key: &BlockKey) -> Option<&BlockKey> {
        self.listing.range(..key).next_back()
    }

    fn review_sibling_before(&mut self, key: &BlockKey) {
        if let Some(sibling) = self.before(key).filter(|sibling| key.covers(sibling))
            && let Some(handle) = self.tree.find(&sibling.id())
        {
            self.tree.set_covered(handle, self.has_longer(sibling));
        }
    }
}
