//! A tree's eviction order, which is merged from two heaps.
//!
//! One heap orders blocks by their last use. The other orders the claimed ends of chains by their
//! worth. To compare the two, a worth is converted to the last use of an unclaimed block that would
//! be worth as much. So nothing has to move in either heap as time passes.

use std::{cmp::Reverse, collections::BinaryHeap, iter};

use super::Tree;
use crate::{
    BlockId,
    catalog::{Footprint, Position, Rank, Standing},
    retention::Worth,
    slab::Handle,
};

impl<V: Footprint> Tree<V> {
    /// The blocks that are not held, in the order in which to evict them.
    pub fn victims(&self) -> impl Iterator<Item = Rank> {
        let mut used = self.order.ascending().peekable();
        let mut claimed = self.claimed.ascending().map(|rank| self.dated(rank)).peekable();
        iter::from_fn(move || match (used.peek(), claimed.peek()) {
            (Some(first), Some(second)) if second < first => claimed.next(),
            _ => used.next().or_else(|| claimed.next()),
        })
    }

    /// The first of the [`victims`](Self::victims).
    pub fn first_victim(&self) -> Option<Handle> {
        let firsts = self.order.first().into_iter();
        Some(firsts.chain(self.claimed.first().map(|rank| self.dated(rank))).min()?.handle)
    }

    /// A block's place among the [`victims`](Self::victims). `None` if it is held.
    pub fn victim(&self, handle: Handle) -> Option<Rank> {
        self.order.get(handle).or_else(|| Some(self.dated(self.claimed.get(handle)?)))
    }

    /// The `count` ends of chains that would be evicted first, in that order.
    pub fn coldest(&self, count: usize) -> Vec<BlockId> {
        let spare = self.victims().take_while(|rank| rank.position != Position::Inner);
        let leaves = spare.filter(|rank| rank.position == Position::Leaf);
        leaves.take(count).map(|rank| self.id(rank.handle)).collect()
    }

    /// The `count` ends of chains that would be evicted last, the very last first. It reads every rank.
    pub fn warmest(&self, count: usize) -> Vec<BlockId> {
        let mut best = BinaryHeap::new();
        let ranks =
            self.order.unsorted().chain(self.claimed.unsorted().map(|rank| self.dated(rank)));
        for rank in ranks.filter(|rank| rank.position == Position::Leaf) {
            best.push(Reverse(rank));
            if best.len() > count {
                best.pop();
            }
        }
        best.into_sorted_vec().iter().map(|Reverse(rank)| self.id(rank.handle)).collect()
    }

    /// The one place where the order changes.
    pub(super) fn rerank(&mut self, handle: Handle) {
        let rank = self.rank(handle);
        let leaf = rank.filter(|rank| rank.position == Position::Leaf);
        // The end of a lease is a date that is later than any use.
        let leased = leaf
            .and_then(|rank| Some(Rank { worth: self.leases.end_of(&self.id(handle))?, ..rank }));
        let claimed = leaf.filter(|_| leased.is_none());
        let claimed =
            claimed.and_then(|rank| Some(Rank { worth: self.claim_on(handle)?.0, ..rank }));
        let used = leased.or(rank).filter(|_| claimed.is_none());
        for (order, rank) in [(&mut self.order, used), (&mut self.claimed, claimed)] {
            match rank {
                Some(rank) => order.set(rank),
                None => order.remove(handle),
            }
        }
    }

    fn dated(&self, claimed: Rank) -> Rank {
        Rank { worth: self.date_of(Worth(claimed.worth)), ..claimed }
    }

    fn rank(&self, handle: Handle) -> Option<Rank> {
        let node = &self.nodes[handle];
        let (standing, position) = if node.value.is_none() || node.standing == Standing::Held {
            return None;
        } else if node.children > 0 {
            (node.standing, Position::Inner)
        } else if node.covered {
            (Standing::Spare, Position::Redundant)
        } else {
            (node.standing, Position::Leaf)
        };
        Some(Rank { standing, position, worth: node.used_at, handle })
    }
}
