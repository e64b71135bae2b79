//! A stretch of KV pages, seen as the right-hand side of each of attention's two products.

use hearth_kvstore::BLOCK_TOKENS;

use super::softmax::STRETCH_BLOCKS;
use crate::cpu::{
    kv_layout::Page,
    pairs::{LINE_PAIRS, Pair},
    tile::Columns,
};

pub type Pages<'a> = [Page<'a>; STRETCH_BLOCKS];

/// The columns are tokens, and the depth is the head's width.
#[derive(Clone, Copy)]
pub struct Keys<'a>(pub &'a Pages<'a>);

impl Columns for Keys<'_> {
    #[inline(always)]
    fn pitch(self) -> usize {
        BLOCK_TOKENS
    }

    #[inline(always)]
    fn at(&self, line: usize, token: usize) -> &[Pair] {
        let keys = self.0[token / BLOCK_TOKENS].keys;
        &keys[line * LINE_PAIRS * BLOCK_TOKENS + token % BLOCK_TOKENS..]
    }
}

/// The columns are dimensions, and each block is one line of the depth.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub pages: &'a Pages<'a>,
    pub width: usize,
}

const _: () = assert!(BLOCK_TOKENS == 2 * LINE_PAIRS);

impl Columns for Values<'_> {
    #[inline(always)]
    fn pitch(self) -> usize {
        self.width
    }

    #[inline(always)]
    fn at(&self, line: usize, dimension: usize) -> &[Pair] {
        &self.pages[line].values[dimension..]
    }
}
