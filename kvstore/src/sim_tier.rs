//! A tier with no bytes, for simulators: the production tree and eviction policy, in virtual time.

use std::time::Duration;

use crate::{
    BlockEvent, BlockId, Eviction, Hint, Owner, Stop, Tier, Turn, TurnId,
    catalog::{Footprint, Standing, Tree},
    slab::Handle,
};

/// Holds chains of block ids, each of which must name its whole prefix.
pub struct SimTier {
    /// The values count pins.
    tree: Tree<u32>,
    tier: Tier,
    capacity_blocks: usize,
    eviction: Eviction,
}

/// The simulators count blocks.
impl Footprint for u32 {
    fn bytes(&self) -> u64 {
        1
    }
}

impl SimTier {
    /// An empty tier. It takes memory only as it fills.
    pub fn new(tier: Tier, capacity_blocks: usize, eviction: Eviction) -> Self {
        Self { tree: Tree::new(), tier, capacity_blocks, eviction }
    }

    /// Whether a block is here. It counts as no use.
    pub fn contains(&self, id: &BlockId) -> bool {
        self.tree.find(id).is_some()
    }

    /// How many leading blocks are here. It counts as no use.
    pub fn matched(&self, chain: &[BlockId]) -> usize {
        chain.partition_point(|id| self.contains(id))
    }

    /// Uses the leading blocks that are here, and adds as many of the rest as can be made room for.
    /// Reports what comes and goes to `events`, and returns how many leading blocks are here now.
    pub fn store(
        &mut self,
        chain: &[BlockId],
        now: Duration,
        events: &mut impl Extend<BlockEvent>,
    ) -> usize {
        self.tree.advance(now);
        let matched = self.matched(chain);
        let mut end = chain[..matched].last().and_then(|id| self.tree.find(id));
        end.into_iter().for_each(|end| self.tree.touch_chain(end));
        let deepest = &chain[matched.saturating_sub(1)..matched];
        self.pin(deepest);
        let room = self.make_room(chain.len() - matched, events);
        for &id in &chain[matched..matched + room] {
            let parent = end.map(|end| self.tree.id(end));
            end = Some(self.tree.insert(id, parent, Owner::default(), 0, Standing::Held));
            events.extend([BlockEvent { id, tier: self.tier, removed: false }]);
        }
        end.into_iter().for_each(|end| self.settle(end));
        self.unpin(deepest);
        matched + room
    }

    /// Keeps the leading blocks that are here from eviction, and returns how many they are.
    pub fn pin(&mut self, chain: &[BlockId]) -> usize {
        self.change_pins(chain, 1)
    }

    /// Reverses [`pin`](Self::pin), for the blocks that it pinned.
    pub fn unpin(&mut self, chain: &[BlockId]) {
        self.change_pins(chain, -1);
    }

    /// Gives the tier a [`Hint::Begin`].
    pub fn begin_turn(&mut self, id: TurnId, chain: &[BlockId], turn: Turn, now: Duration) {
        self.hint(Hint::Begin(id, chain, turn), now);
    }

    /// Gives the tier a [`Hint::End`].
    pub fn end_turn(&mut self, id: TurnId, chain: &[BlockId], stop: Stop, now: Duration) {
        self.hint(Hint::End(id, chain, stop), now);
    }

    /// Takes a hint, as [`Pool::hint`](crate::Pool::hint) does.
    pub(crate) fn hint(&mut self, hint: Hint, now: Duration) {
        if self.eviction != Eviction::Lru {
            self.tree.hint(hint, now);
        }
    }

    /// Evicts ends of chains until `blocks` more fit, and returns how many do.
    fn make_room(&mut self, blocks: usize, events: &mut impl Extend<BlockEvent>) -> usize {
        while self.capacity_blocks - self.tree.len() < blocks
            && let Some(leaf) = self.tree.first_victim()
        {
            events.extend([BlockEvent { id: self.tree.id(leaf), tier: self.tier, removed: true }]);
            let parent = self.tree.parent_handle(leaf);
            self.tree.remove(leaf, None);
            parent.into_iter().for_each(|parent| self.settle(parent));
        }
        blocks.min(self.capacity_blocks - self.tree.len())
    }

    fn change_pins(&mut self, chain: &[BlockId], change: i32) -> usize {
        for (position, id) in chain.iter().enumerate() {
            let Some(handle) = self.tree.find(id) else { return position };
            let pins = self.tree.value_mut(handle);
            *pins = pins.saturating_add_signed(change);
            self.settle(handle);
        }
        chain.len()
    }

    /// Only ends of chains are evicted here, so the other blocks are spared a place in the order.
    fn settle(&mut self, handle: Handle) {
        let stays = *self.tree.value(handle) > 0 || self.tree.has_children(handle);
        self.tree.set_standing(handle, if stays { Standing::Held } else { Standing::Spare });
    }
}
