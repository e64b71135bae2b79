//! Chooses chains to bring into a tier ahead of their turns, never at the cost of better ones.

use std::{cmp::Reverse, iter};

use super::{Tree, claims::GRACE};
use crate::{
    BlockId,
    catalog::{Footprint, Position, Rank, Standing},
    retention::Worth,
    slab::Handle,
};

/// A prefetched chain is worth this many times what it displaces, so that they do not trade places.
const PREFETCH_MARGIN: f32 = 2.0;
const MOST_DUE: usize = 8;

impl<V: Footprint> Tree<V> {
    /// The ends of a few chains that are expected back soon and are not all here, the best first.
    pub fn due(&self) -> Vec<(BlockId, Worth)> {
        let lacking = self.retention.due().filter(|(end, _)| self.find(end).is_none());
        let mut due: Vec<_> = lacking.map(|(end, worth)| (*end, worth)).collect();
        due.sort_unstable_by_key(|&(_, worth)| Reverse(worth));
        due.truncate(MOST_DUE);
        due
    }

    /// Whether a [`due`](Self::due) chain may displace `blocks` others. If so, bringing it here in the
    /// next few seconds counts as its turn's own use.
    pub fn approve_prefetch(&mut self, end: &BlockId, blocks: usize, worth: Worth) -> bool {
        let slot = self.retention.ending_with(end).filter(|_| self.can_spare(blocks, worth));
        slot.inspect(|slot| self.claims[slot.index()].hinted_at = self.clock).is_some()
    }

    /// Whether the next `blocks` to be evicted are all spare, and worth much less than `worth`.
    fn can_spare(&self, blocks: usize, worth: Worth) -> bool {
        let limit = self.date_before(PREFETCH_MARGIN * self.retention.equivalent_seconds(worth));
        let is_cheap = |rank: &Rank| match rank.position {
            Position::Redundant => true,
            Position::Leaf => rank.standing == Standing::Spare && rank.worth < limit,
            Position::Inner => false,
        };
        // An ancestor follows its only child out, unless it has a better claim or a later use.
        let follows = |child: Handle, parent: Handle| {
            let node = &self.nodes[parent];
            let is_old = match self.claim_on(parent) {
                Some(worth) => self.date_of(worth) < limit,
                None => node.used_at < limit.max(self.nodes[child].used_at + GRACE),
            };
            node.children == 1 && node.standing == Standing::Spare && is_old
        };
        let chains = self.victims().take_while(is_cheap).flat_map(|leaf| {
            iter::successors(Some(leaf.handle), move |&child| {
                self.nodes[child].parent.filter(|&parent| follows(child, parent))
            })
        });
        chains.take(blocks).count() == blocks
    }
}
