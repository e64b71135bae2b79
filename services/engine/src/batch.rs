//! The input of one forward pass.

use std::ops::Range;

use hearth_kvstore::{Pinned, Token, Writing};

/// The tokens that one sequence contributes to a step, and the blocks of its context.
#[derive(Default)]
pub struct Span<'a> {
    pub tokens: &'a [Token],
    /// The position of the first of `tokens`. Everything before it is in the blocks already.
    pub start: usize,
    /// The whole blocks before `start`.
    pub sealed: &'a [Pinned],
    /// The blocks that `tokens` fall in.
    pub open: &'a mut [Writing],
    /// For blocks in HBM, the device address of each, through the last of `tokens`. `sealed` and
    /// `open` are then empty.
    pub addresses: Vec<u64>,
    /// Whether the token after the last one is to be sampled.
    pub wants_logits: bool,
}

/// KV that a sequence takes from another chain, in place of computing it.
pub struct Carry<'a> {
    /// Whole blocks, and no tokens.
    pub source: Span<'a>,
    /// Where in those blocks the first token is.
    pub from: usize,
    /// How many positions earlier the tokens land.
    pub distance: isize,
    pub target: Span<'a>,
}

impl Span<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }

    #[inline]
    pub fn block(&self, index: usize) -> &[u8] {
        match self.sealed.get(index) {
            Some(block) => block,
            None => &self.open[index - self.sealed.len()],
        }
    }
}

/// The rows whose output a layer must produce.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queries {
    All,
    /// Nothing reads the last layer's other rows: they need only their keys and values.
    Sampled,
}

impl Queries {
    /// The indices of these rows in the whole batch.
    pub fn rows(self, spans: &[Span]) -> Vec<u32> {
        let mut rows = Vec::new();
        let mut first = 0;
        for span in spans {
            rows.extend(self.within(span).map(|offset| (first + offset) as u32));
            first += span.tokens.len();
        }
        rows
    }

    /// The offsets of these rows in `span.tokens`.
    pub fn within(self, span: &Span) -> Range<usize> {
        let count = span.tokens.len();
        match self {
            Self::All => 0..count,
            Self::Sampled => count - usize::from(span.wants_logits)..count,
        }
    }
}
