//! The ids of a prompt's whole blocks, kept so that the next turn hashes only its new ones.

use std::sync::Arc;

use hearth_kvstore::{BLOCK_TOKENS, BlockId, Chain, KeyRoot, Scope, Token};

#[derive(Clone, Debug)]
pub struct BlockIds {
    pub root: KeyRoot,
    pub scope: Scope,
    pub ids: Vec<BlockId>,
}

impl BlockIds {
    pub fn new(root: KeyRoot, scope: Scope) -> Self {
        Self { root, scope, ids: Vec::new() }
    }

    /// Adds the whole blocks of `tokens`, which follow the last block.
    pub fn extend(&mut self, tokens: &[Token]) {
        self.ids.extend(self.end().block_ids(tokens));
    }

    /// Copies the ids of the blocks within the first `tokens`, with capacity for those of
    /// `room_tokens`.
    pub fn within(&self, tokens: usize, room_tokens: usize) -> Self {
        let kept = &self.ids[..self.ids.len().min(tokens / BLOCK_TOKENS)];
        let mut ids = Vec::with_capacity(kept.len().max(room_tokens / BLOCK_TOKENS));
        ids.extend_from_slice(kept);
        Self { root: self.root, scope: self.scope.clone(), ids }
    }

    /// As [`within`](Self::within), but with no copy if that is all of them.
    pub fn shared_within(self: &Arc<Self>, tokens: usize) -> Arc<Self> {
        if self.tokens() <= tokens { Arc::clone(self) } else { Arc::new(self.within(tokens, 0)) }
    }

    /// How many tokens the blocks hold.
    pub fn tokens(&self) -> usize {
        self.ids.len() * BLOCK_TOKENS
    }

    /// The position after the last block.
    pub fn end(&self) -> Chain {
        Chain::after(self.root, self.scope.clone(), &self.ids)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ids_that_build_on_known_ones_are_those_that_a_worker_derives(
            length in 0..200_u32, kept in 0..200_usize, global_blocks in 0..4_usize,
        ) {
            let tokens: Vec<Token> = (0..length).collect();
            let scope = Scope { global_blocks, ..Scope::new("red") };
            let root = KeyRoot::from_bytes([0; 32]);
            let mut known = BlockIds::new(root, scope.clone());
            known.extend(&tokens);
            let mut blocks = known.within(kept, 0);
            blocks.extend(&tokens[blocks.tokens()..]);
            prop_assert_eq!(blocks.ids, Chain::new(root, scope).block_ids(&tokens));
        }
    }
}
