//! Cache edits: KV that is taken from another chain, where its tokens stood elsewhere.
//!
//! Such KV has seen tokens that its new prompt lacks. So the block of the first carried token is
//! keyed through the [`Edit`], and with it all that follow, and no exact chain has their ids.

use std::sync::Arc;

use super::{BLOCK_TOKENS, BlockId, Digest};

/// Tokens that two chains have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    /// Where they start in the source.
    pub from: usize,
    /// Where they start in the new chain.
    pub to: usize,
    /// How many they are.
    pub tokens: usize,
}

/// What a new chain takes from an old one. Its other tokens are computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Splice {
    source: Arc<[BlockId]>,
    /// There is at least one. They lie in `source`, are in the new chain's order, and do not
    /// overlap there.
    stretches: Vec<Stretch>,
}

/// The record of a [`Splice`] in a [`Scope`](super::Scope).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edit {
    /// How many leading blocks it leaves alone.
    pub depth: u64,
    /// A digest of the source chain and of the stretches that are kept.
    pub digest: [u8; 32],
}

impl Stretch {
    /// Where they end in the new chain.
    pub fn end(&self) -> usize {
        self.to.saturating_add(self.tokens)
    }
}

impl Splice {
    /// Keeps what lies in the whole blocks of `source`. `None` if that is nothing, or out of order.
    pub fn new(source: Arc<[BlockId]>, mut stretches: Vec<Stretch>) -> Option<Self> {
        let source_tokens = source.len() * BLOCK_TOKENS;
        stretches.retain_mut(|stretch| {
            stretch.tokens = stretch.tokens.min(source_tokens.saturating_sub(stretch.from));
            stretch.tokens > 0
        });
        let is_ordered = stretches.is_sorted_by(|one, next| one.end() <= next.to);
        (is_ordered && !stretches.is_empty()).then_some(Self { source, stretches })
    }

    /// The old chain's whole blocks, root first.
    pub fn source(&self) -> &[BlockId] {
        &self.source
    }

    /// The stretches that are kept, in the new chain's order.
    pub fn stretches(&self) -> &[Stretch] {
        &self.stretches
    }

    /// What is left of the first stretch that ends after `position` of the new chain.
    pub fn next_from(&self, position: usize) -> Option<Stretch> {
        let passed = self.stretches.partition_point(|stretch| stretch.end() <= position);
        let &Stretch { from, to, tokens } = self.stretches.get(passed)?;
        let done = position.saturating_sub(to);
        Some(Stretch { from: from + done, to: to + done, tokens: tokens - done })
    }

    /// The last id of a chain stands for all of it.
    pub fn edit(&self) -> Edit {
        let mut digest = Digest::new("hearth.edit");
        digest.bytes(self.source[self.source.len() - 1].as_bytes());
        for &Stretch { from, to, tokens } in &self.stretches {
            digest.number(from as u64).number(to as u64).number(tokens as u64);
        }
        Edit { depth: (self.stretches[0].to / BLOCK_TOKENS) as u64, digest: digest.finish() }
    }
}
