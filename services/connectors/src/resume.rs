//! Where a sequence can resume. Each layer group and shard is a chain of blocks, and each chain must
//! have every block that the next token attends to.

/// What the pool has of one chain.
pub struct Holding {
    block_tokens: usize,
    /// How far back a token looks. `None` for all the way.
    window_tokens: Option<usize>,
    /// For each number of leading blocks, how many in a row at their end are there.
    runs: Vec<usize>,
}

impl Holding {
    pub fn new(found: &[bool], block_tokens: usize, window_tokens: Option<usize>) -> Self {
        let mut runs = vec![0];
        for (before, found) in found.iter().enumerate() {
            runs.push(if *found { runs[before] + 1 } else { 0 });
        }
        Self { block_tokens, window_tokens, runs }
    }

    fn reaches(&self, end: usize, held_tokens: usize) -> bool {
        let unseen = self.window_tokens.map_or(0, |window| end.saturating_sub(window));
        let (first, blocks) =
            (unseen.max(held_tokens) / self.block_tokens, end / self.block_tokens);
        end.is_multiple_of(self.block_tokens)
            && self.runs.get(blocks).is_some_and(|run| *run >= blocks - first)
    }
}

/// The token counts past `held_tokens`, which the caller has itself, that every chain reaches.
pub fn ends(chains: &[Holding], held_tokens: usize) -> Vec<usize> {
    let Some(first) = chains.first() else { return Vec::new() };
    let ends = (1..first.runs.len()).map_while(|blocks| blocks.checked_mul(first.block_tokens));
    let beyond = ends.filter(|end| *end > held_tokens);
    beyond.filter(|end| chains.iter().all(|chain| chain.reaches(*end, held_tokens))).collect()
}
