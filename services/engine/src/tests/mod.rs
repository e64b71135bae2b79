//! Tests of the whole engine, on tiny checkpoints with seeded random weights.

mod checkpoints;
mod edits;
mod invariance;
mod loading;
mod oracle;
mod queueing;
mod requests;
mod serving;
mod sim;
mod tiers;

use hearth_kvstore::{BLOCK_TOKENS, Pool, PoolConfig, Token, Writing};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{Model, batch::Span};

fn random_tokens(count: usize, seed: u64) -> Vec<Token> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(0..checkpoints::VOCABULARY as Token)).collect()
}

fn dram_pool(model: &Model, blocks: usize) -> Pool {
    let block_bytes = model.block_bytes();
    let dram_bytes = (blocks * block_bytes.next_multiple_of(4096)) as u64;
    Pool::open(PoolConfig::new(block_bytes, dram_bytes)).unwrap()
}

/// A sequence that is fed to a model by hand.
struct Fed {
    tokens: Vec<Token>,
    computed: usize,
    chain: hearth_kvstore::Chain,
    sealed: Vec<hearth_kvstore::Pinned>,
    open: Vec<Writing>,
}

impl Fed {
    fn new(model: &Model, tokens: &[Token]) -> Self {
        let chain = hearth_kvstore::Chain::new(model.key_root(), serving::scope("fed"));
        Self { tokens: tokens.to_vec(), computed: 0, chain, sealed: Vec::new(), open: Vec::new() }
    }

    /// Runs one step over `count` more tokens of each sequence, and returns each one's logits.
    fn step(model: &Model, pool: &Pool, mut batch: Vec<(&mut Self, usize)>) -> Vec<Vec<f32>> {
        let mut spans = Vec::new();
        for (fed, count) in &mut batch {
            while (fed.sealed.len() + fed.open.len()) * BLOCK_TOKENS < fed.computed + *count {
                let mut block = pool.allocate().unwrap();
                block.fill(0);
                fed.open.push(block);
            }
            let tokens = &fed.tokens[fed.computed..][..*count];
            spans.push(Span {
                tokens,
                start: fed.computed,
                sealed: &fed.sealed,
                open: &mut fed.open,
                addresses: Vec::new(),
                wants_logits: true,
            });
        }
        let logits = model.forward(&mut spans, <[f32]>::to_vec).unwrap();
        for (fed, count) in batch {
            fed.computed += count;
            while (fed.sealed.len() + 1) * BLOCK_TOKENS <= fed.computed {
                let key =
                    fed.chain.key(&fed.tokens[fed.sealed.len() * BLOCK_TOKENS..][..BLOCK_TOKENS]);
                fed.chain.advance(&key);
                fed.sealed.push(fed.open.remove(0).publish(key));
            }
        }
        logits.chunks(model.vocabulary()).map(<[f32]>::to_vec).collect()
    }
}

/// The logits after `tokens`, computed alone and in one step.
fn logits_after(model: &Model, tokens: &[Token]) -> Vec<f32> {
    let pool = dram_pool(model, tokens.len() / BLOCK_TOKENS + 8);
    Fed::step(model, &pool, vec![(&mut Fed::new(model, tokens), tokens.len())]).remove(0)
}
