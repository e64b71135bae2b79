//! The store of a GPU engine, which computes on slots of the HBM tier. Kernels reach them by their
//! addresses.

use hearth_kvstore::{
    BlockId, BlockKey, Chain, Pool, PoolFull, Tier, Token,
    hbm::{Hbm, Hit, Pinned, Writing},
};

use super::{Found, Store};
use crate::batch::Span;

impl Store for Hbm {
    type Open = Writing;
    type Sealed = Pinned;

    const TIER: Tier = Tier::Hbm;

    fn tiers(&self) -> (&Pool, Option<&Hbm>) {
        (self.pool(), Some(self))
    }

    fn capacity(&self) -> usize {
        self.capacity_blocks()
    }

    fn available(&self) -> usize {
        self.available_blocks()
    }

    fn is_lost(&self) -> bool {
        self.check().is_err()
    }

    /// The kernels blank the unused part of a block that they begin.
    fn open(&self, count: usize, source: Option<&Pinned>) -> Result<Vec<Writing>, PoolFull> {
        let mut blocks = Vec::from_iter(source.map(|source| self.duplicate(source)).transpose()?);
        blocks.extend(self.allocate(count - blocks.len())?);
        Ok(blocks)
    }

    fn seal(block: Writing, key: BlockKey) -> Pinned {
        block.publish(key)
    }

    fn id(block: &Pinned) -> BlockId {
        block.id()
    }

    fn note_use(blocks: &[Pinned]) {
        blocks.iter().for_each(Pinned::write_through);
    }

    fn pin_leading(&self, ids: &[BlockId]) -> Vec<Pinned> {
        self.pin_leading(ids)
    }

    fn find(&self, chain: &Chain, tokens: &[Token]) -> Vec<Found<Pinned>> {
        found(self.lookup_resident(chain, tokens))
    }

    fn slowest_tier(&self, chain: &Chain, tokens: &[Token]) -> Tier {
        self.would_read(chain, tokens)
    }

    fn load(&self, chain: &Chain, tokens: &[Token]) -> Vec<Found<Pinned>> {
        found(self.lookup(chain, tokens))
    }

    fn lend<'a>(sealed: &'a [Pinned], open: &'a mut [Writing], span: &mut Span<'a>) {
        let open = open.iter().map(Writing::address);
        span.addresses = sealed.iter().map(Pinned::address).chain(open).collect();
    }
}

fn found(hits: Vec<Hit>) -> Vec<Found<Pinned>> {
    hits.into_iter().map(|Hit { block, tokens, tier }| Found { block, tokens, tier }).collect()
}
