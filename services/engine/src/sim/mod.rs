//! A simulated model, for load and fault tests. It needs no weights, and sleeps through each step.
//!
//! A token's KV is a hash of the token and of the KV before it, so it stands for the whole prefix.
//! The next token is a hash of every byte of the context's KV, so any wrong block changes the reply.

mod config;
mod manner;
mod words;

use std::{
    collections::HashMap,
    fs,
    hint::black_box,
    ops::Range,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use hearth_kvstore::{BLOCK_TOKENS, KeyRoot, ModelIdentity, Token};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed as hash};

pub use self::config::SimConfig;
use self::manner::Manner;
use crate::{
    batch::{Carry, Span},
    checkpoint::{Config, LoadError},
    load::{StepCost, Work},
    runner::{Draw, Runner, Spec, StepError},
    sampler::Sampled,
};

/// Part of every block key. Change it with the meaning of any byte.
const LAYOUT_NAME: &str = "sim-1";
/// Roughly what a step takes that does not sleep.
const OWN_COST: StepCost = StepCost { step: 1e-5, token: 1e-7, pair: 1e-15, context: 1e-12 };
/// How many blocks are asked of memory at once.
const READ_AHEAD: usize = 32;

pub struct Sim {
    spec: Spec,
    cost: StepCost,
    token_bytes: usize,
    words: Vec<Token>,
    manner: Manner,
    steps: usize,
    hanging_step: Option<usize>,
    /// For each sequence that drew in the last step. With it a long context is read once, and not
    /// for every token.
    read: HashMap<u64, Read>,
}

/// The digest of a context's leading whole blocks.
#[derive(Clone, Copy, Default)]
struct Read {
    blocks: usize,
    digest: u64,
}

impl Sim {
    pub fn load(folder: &Path, config: &SimConfig) -> Result<Self, LoadError> {
        let model = Config::read(folder)?;
        let words = words::choose(folder, model.vocabulary);
        let mut digest = blake3::Hasher::new();
        let path = folder.join("config.json");
        digest.update(&fs::read(&path).map_err(|error| LoadError::file(&path, error))?);
        digest.update(bytemuck::cast_slice(&words));
        let key_root = KeyRoot::new(&ModelIdentity {
            weights_digest: digest.finalize().into(),
            adapter: None,
            rope: String::new(),
            kv_dtype: "hash".to_owned(),
            layout: format!("{LAYOUT_NAME}, {} bytes a token", config.token_bytes),
        });
        let spec = Spec {
            key_root,
            block_bytes: config.token_bytes * BLOCK_TOKENS,
            window_tokens: config.window_tokens.unwrap_or(model.window_tokens),
            vocabulary: model.vocabulary,
            chunk_tokens: config.chunk_tokens,
            short_step_tokens: config.chunk_tokens / 8,
        };
        let (cost, token_bytes, manner) = (config.cost, config.token_bytes, config.manner.clone());
        let (hanging_step, read) = (config.hanging_step, HashMap::new());
        Ok(Self { spec, cost, token_bytes, words, manner, steps: 0, hanging_step, read })
    }

    /// The block that holds a token's KV, and where.
    fn place(&self, position: usize) -> (usize, Range<usize>) {
        let offset = position % BLOCK_TOKENS * self.token_bytes;
        (position / BLOCK_TOKENS, offset..offset + self.token_bytes)
    }

    fn write(&self, span: &mut Span) {
        let place = |position| self.place(position);
        let mut state = span.start.checked_sub(1).map(place).map_or(0, |(block, bytes)| {
            span.block(block)[bytes].first_chunk().copied().map_or(0, u64::from_le_bytes)
        });
        for (position, token) in span.positions().zip(span.tokens) {
            state = hash(&token.to_le_bytes(), state);
            let (block, bytes) = place(position);
            let (words, _) = span.open[block - span.sealed.len()][bytes].as_chunks_mut();
            for (index, word) in (0..).zip(words) {
                *word = state.wrapping_add(index).to_le_bytes();
            }
        }
    }

    /// The digest of all of a span's KV.
    fn digest(&self, span: &Span, read: &mut Read) -> u64 {
        let length = span.positions().end;
        let (whole, rest) = (length / BLOCK_TOKENS, length % BLOCK_TOKENS);
        for index in read.blocks..whole {
            if index.is_multiple_of(READ_AHEAD) {
                prefetch(span, index..whole.min(index + READ_AHEAD));
            }
            // Each by itself, so that the next block's read need not wait for this one's hash.
            let block = xxh3_64(span.block(index)).to_le_bytes();
            *read = Read { blocks: index + 1, digest: hash(&block, read.digest) };
        }
        let mut digest = read.digest;
        if rest > 0 {
            digest = hash(&span.block(whole)[..rest * self.token_bytes], digest);
        }
        // Reading one block again notices memory that is reused under a running sequence.
        if let Some(index) = (digest as usize).checked_rem(whole) {
            digest = hash(span.block(index), digest);
        }
        digest
    }

    /// Every word is as likely as any other.
    fn choose(&self, digest: u64, draw: &Draw) -> Sampled {
        let seed = if draw.sampling.temperature > 0.0 { draw.sampling.seed } else { 0 };
        let digest = hash(&seed.to_le_bytes(), digest);
        let chosen = digest as usize % self.words.len();
        let logprob = -(self.words.len() as f32).ln();
        let (before, from_chosen) = self.words.split_at(chosen);
        let ranked = from_chosen.iter().chain(before).map(|&token| (token, logprob));
        Sampled {
            token: self.manner.steer(self.words[chosen], digest, draw),
            logprob: draw.sampling.top_logprobs.map(|_| logprob),
            top: ranked.take(draw.sampling.top_logprobs.unwrap_or(0)).collect(),
        }
    }
}

/// Reads the first cache lines of each block. The CPU fetches those of a longer one by itself.
fn prefetch(span: &Span, blocks: Range<usize>) {
    for block in blocks.map(|index| span.block(index)) {
        black_box(block.iter().step_by(64).take(4).fold(0, |sum, byte| sum ^ byte));
    }
}

impl Runner for Sim {
    fn spec(&self) -> Spec {
        self.spec
    }

    fn expected_cost(&self) -> StepCost {
        StepCost {
            step: self.cost.step.max(OWN_COST.step),
            token: self.cost.token.max(OWN_COST.token),
            pair: self.cost.pair.max(OWN_COST.pair),
            context: self.cost.context.max(OWN_COST.context),
        }
    }

    fn step(&mut self, spans: &mut [Span], draws: &[Draw]) -> Result<Vec<Sampled>, StepError> {
        self.steps += 1;
        while self.hanging_step == Some(self.steps) {
            thread::park();
        }
        let started = Instant::now();
        spans.iter_mut().for_each(|span| self.write(span));
        let read_before = std::mem::take(&mut self.read);
        let mut sampled = Vec::new();
        for (span, draw) in spans.iter().filter(|span| span.wants_logits).zip(draws) {
            let mut read = read_before.get(&draw.serial).copied().unwrap_or_default();
            sampled.push(self.choose(self.digest(span, &mut read), draw));
            self.read.insert(draw.serial, read);
        }
        let seconds = self.cost.seconds(Work::step(spans.iter().map(Span::positions)));
        thread::sleep(Duration::from_secs_f64(seconds).saturating_sub(started.elapsed()));
        Ok(sampled)
    }

    /// Carried KV still stands for its old prefix, so the reply is not that of the shortened prompt.
    fn carry(&mut self, Carry { source, from, target, .. }: &mut Carry) -> Result<(), StepError> {
        for (origin, position) in (*from..).zip(target.positions()) {
            let ((old_block, old), (block, bytes)) = (self.place(origin), self.place(position));
            let block = &mut target.open[block - target.sealed.len()];
            block[bytes].copy_from_slice(&source.block(old_block)[old]);
        }
        Ok(())
    }
}
