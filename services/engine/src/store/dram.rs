//! The store of a CPU engine, which computes directly on the pool's blocks in DRAM.

use hearth_kvstore::{
    BlockId, BlockKey, Chain, Pinned, Pool, PoolFull, Prefix, Tier, Token, Writing, hbm::Hbm,
};

use super::{Found, Store};
use crate::batch::Span;

impl Store for Pool {
    type Open = Writing;
    type Sealed = Pinned;

    const TIER: Tier = Tier::Dram;

    fn tiers(&self) -> (&Pool, Option<&Hbm>) {
        (self, None)
    }

    fn capacity(&self) -> usize {
        self.capacity_blocks()
    }

    fn available(&self) -> usize {
        self.available_blocks()
    }

    fn open(&self, count: usize, mut source: Option<&Pinned>) -> Result<Vec<Writing>, PoolFull> {
        let mut blocks = (0..count).map(|_| self.allocate()).collect::<Result<Vec<_>, _>>()?;
        for block in &mut blocks {
            match source.take() {
                Some(source) => block.copy_from_slice(source),
                // Attention reads whole blocks, and a partial one is published with its unused part.
                None => block.fill(0),
            }
        }
        Ok(blocks)
    }

    fn seal(block: Writing, key: BlockKey) -> Pinned {
        block.publish(key)
    }

    fn id(block: &Pinned) -> BlockId {
        block.id()
    }

    fn pin_leading(&self, ids: &[BlockId]) -> Vec<Pinned> {
        self.pin_leading(ids)
    }

    fn find(&self, chain: &Chain, tokens: &[Token]) -> Vec<Found<Pinned>> {
        found(self.lookup_resident(chain, tokens))
    }

    fn slowest_tier(&self, chain: &Chain, tokens: &[Token]) -> Tier {
        if self.would_read(chain, tokens) { Tier::Nvme } else { Tier::Dram }
    }

    fn load(&self, chain: &Chain, tokens: &[Token]) -> Vec<Found<Pinned>> {
        found(self.lookup(chain, tokens))
    }

    fn lend<'a>(sealed: &'a [Pinned], open: &'a mut [Writing], span: &mut Span<'a>) {
        span.sealed = sealed;
        span.open = open;
    }
}

fn found(prefix: Prefix) -> Vec<Found<Pinned>> {
    let hits = prefix.blocks.into_iter().chain(prefix.tail);
    hits.map(|hit| Found { block: hit.block, tokens: hit.tokens, tier: hit.tier }).collect()
}
