//! Where the blocks of running sequences live: the tier that the engine computes in.

mod dram;
mod hbm;

use hearth_kvstore::{BlockId, BlockKey, Chain, Pool, PoolFull, Tier, Token, hbm::Hbm};

use crate::batch::Span;

/// One block of a cached prefix. Only the last one matches in part.
pub struct Found<Block> {
    pub block: Block,
    /// How many of its leading tokens match.
    pub tokens: usize,
    /// The tier that held the block before the lookup.
    pub tier: Tier,
}

/// A tier that kernels can read and write in place.
pub trait Store: Clone + Send + Sync + 'static {
    /// A block that is being written.
    type Open: Send;
    /// A published block, pinned.
    type Sealed: Send + Sync + 'static;

    const TIER: Tier;

    /// The pool that the tier belongs to, and what is on top of it.
    fn tiers(&self) -> (&Pool, Option<&Hbm>);

    fn capacity(&self) -> usize;

    /// The blocks that no guard holds.
    fn available(&self) -> usize;

    /// Whether its device has failed for good. Asking may take a call of the device.
    fn is_lost(&self) -> bool {
        false
    }

    /// `count` blocks to write in, or none. The first is a copy of `source` if there is one.
    fn open(
        &self,
        count: usize,
        source: Option<&Self::Sealed>,
    ) -> Result<Vec<Self::Open>, PoolFull>;

    fn seal(block: Self::Open, key: BlockKey) -> Self::Sealed;

    fn id(block: &Self::Sealed) -> BlockId;

    /// Tells the tiers below that a sequence has used these blocks.
    fn note_use(_blocks: &[Self::Sealed]) {}

    /// The leading run of `ids` that is in this tier. It never waits.
    fn pin_leading(&self, ids: &[BlockId]) -> Vec<Self::Sealed>;

    /// The longest prefix of `tokens` that is in this tier. It never waits.
    fn find(&self, chain: &Chain, tokens: &[Token]) -> Vec<Found<Self::Sealed>>;

    /// The slowest tier that [`load`](Self::load) would read now.
    fn slowest_tier(&self, chain: &Chain, tokens: &[Token]) -> Tier;

    /// The longest prefix of `tokens` on any tier. It waits while blocks are brought up.
    fn load(&self, chain: &Chain, tokens: &[Token]) -> Vec<Found<Self::Sealed>>;

    /// Shows the blocks of its context to a span's kernels.
    fn lend<'a>(sealed: &'a [Self::Sealed], open: &'a mut [Self::Open], span: &mut Span<'a>);
}
