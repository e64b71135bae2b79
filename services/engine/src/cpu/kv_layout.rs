//! What the bytes of a KV block mean to the CPU kernels. Every instruction set shares it.
//!
//! A block is one page for each layer and KV head, layers outermost. A page holds its 32 tokens as
//! 16-bit integers under a scale for each token, already arranged as the right-hand side of the
//! two attention products, so that attention reads pool blocks where they lie:
//!
//! | Part | Shape | Content |
//! |---|---|---|
//! | keys | `[width / 2][token]` | dimensions `d` and `d + width / 2`, paired |
//! | factors | `[3][token]`, `f32` | the key's scale; log2 of the value's scale; its reciprocal |
//! | values | `[token / 2][width]` | tokens `t` and `t + 16`, paired |

use bytemuck::{Pod, Zeroable};
use hearth_kvstore::BLOCK_TOKENS;

use super::{
    pairs::{LINE_PAIRS, Line, Pair},
    tile::MOST_COLUMNS,
};
use crate::checkpoint::Config;

/// Part of every block key. Change it with the meaning of any byte.
pub const LAYOUT_NAME: &str = "cpu-pages-2";
pub const DTYPE_NAME: &str = "i16-scaled";

/// The bound on a stored value's integers.
pub const VALUE_LIMIT: f32 = 4095.0;

/// The shape of a model's blocks.
#[derive(Clone, Copy)]
pub struct KvLayout {
    pub layers: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The head size, padded with zeros to whole tiles.
    pub width: usize,
}

/// One head of one layer in one block.
#[derive(Clone, Copy)]
pub struct Page<'a> {
    pub keys: &'a [Pair],
    pub factors: &'a Factors,
    pub values: &'a [Pair],
}

/// A [`Page`] that is being written.
pub struct PageMut<'a> {
    pub keys: &'a mut [Pair],
    pub factors: &'a mut Factors,
    pub values: &'a mut [Pair],
}

/// The scales of a page's tokens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Factors {
    pub key_scales: [f32; BLOCK_TOKENS],
    pub value_exponents: [f32; BLOCK_TOKENS],
    pub value_reciprocals: [f32; BLOCK_TOKENS],
}

impl PageMut<'_> {
    #[inline(always)]
    pub fn write_key(&mut self, slot: usize, scale: f32, key: &[Line]) {
        self.factors.key_scales[slot] = scale;
        for (step, &pair) in self.keys.chunks_exact_mut(BLOCK_TOKENS).zip(key.as_flattened()) {
            step[slot] = pair;
        }
    }
}

impl KvLayout {
    pub fn new(config: &Config) -> Self {
        Self {
            layers: config.layers,
            query_heads: config.query_heads,
            kv_heads: config.kv_heads,
            head_size: config.head_size,
            width: config.head_size.next_multiple_of(MOST_COLUMNS),
        }
    }

    pub fn block_bytes(self) -> usize {
        self.layers * self.kv_heads * self.page_pairs() * size_of::<Pair>()
    }

    /// The length of a row of queries, keys and values, in that order.
    pub fn qkv_width(self) -> usize {
        (self.query_heads + 2 * self.kv_heads) * self.head_size
    }

    /// The query heads that share a KV head.
    pub fn group(self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// The depth of an encoded query or key.
    pub fn head_lines(self) -> usize {
        self.width / 2 / LINE_PAIRS
    }

    fn page_pairs(self) -> usize {
        (self.width + 3) * BLOCK_TOKENS
    }

    #[inline(always)]
    pub fn page(self, block: &[u8], layer: usize, head: usize) -> Page<'_> {
        let page =
            &bytemuck::cast_slice(block)[self.page_start(layer, head)..][..self.page_pairs()];
        let (keys, rest) = page.split_at(self.width / 2 * BLOCK_TOKENS);
        let (factors, values) = rest.split_at(3 * BLOCK_TOKENS);
        Page { keys, factors: &bytemuck::cast_slice(factors)[0], values }
    }

    #[inline(always)]
    pub fn page_mut(self, block: &mut [u8], layer: usize, head: usize) -> PageMut<'_> {
        let page = &mut bytemuck::cast_slice_mut(block)[self.page_start(layer, head)..]
            [..self.page_pairs()];
        let (keys, rest) = page.split_at_mut(self.width / 2 * BLOCK_TOKENS);
        let (factors, values) = rest.split_at_mut(3 * BLOCK_TOKENS);
        PageMut { keys, factors: &mut bytemuck::cast_slice_mut(factors)[0], values }
    }

    fn page_start(self, layer: usize, head: usize) -> usize {
        (layer * self.kv_heads + head) * self.page_pairs()
    }
}
