//! An admitted sequence, and the blocks that hold its KV.
//!
//! The first `computed` tokens have KV: whole blocks of them in `sealed`, which are published and
//! immutable, and the rest in `open` or, until that exists, in `tail`. The last token never has.

use hearth_kvstore::{BLOCK_TOKENS, BlockKey, Chain, PoolFull, Tier, Token};

use super::Sequence;
use crate::{
    batch::Span,
    lease::Lease,
    load::Standing,
    request::Event,
    runner::Draw,
    sampler::Sampled,
    store::{Found, Store},
};

pub struct Active<S: Store> {
    /// Stands after `sealed`.
    chain: Chain,
    sealed: Vec<S::Sealed>,
    open: Vec<S::Open>,
    /// A cached block that the first open one is to be copied from.
    tail: Option<S::Sealed>,
    computed: usize,
    /// Last, so that the blocks are free by the time its reader sees the events end.
    pub sequence: Sequence,
}

impl<S: Store> Active<S> {
    /// Starts with the whole blocks of a prefix that was found for the sequence.
    pub fn new(sequence: Sequence, mut prefix: Vec<Found<S::Sealed>>) -> Self {
        let (chain, sealed, open) = (sequence.origin.clone(), Vec::new(), Vec::new());
        let mut active = Self { chain, sealed, open, tail: None, computed: 0, sequence };
        // A slower tier may have more of the last block.
        prefix.pop_if(|last| last.tokens < BLOCK_TOKENS);
        active.adopt(prefix);
        active.settle();
        active
    }

    /// The position of the first token that lacks KV.
    pub fn computed(&self) -> usize {
        self.computed
    }

    /// How many tokens lack KV.
    pub fn pending(&self) -> usize {
        self.sequence.tokens.len() - self.computed
    }

    pub fn is_prefilling(&self) -> bool {
        self.sequence.usage.is_some() || self.pending() > 1
    }

    /// The tokens after `sealed` that a cache may supply, and where they start.
    pub fn cacheable(&self) -> (&Chain, &[Token]) {
        (&self.chain, &self.sequence.cacheable()[self.sealed.len() * BLOCK_TOKENS..])
    }

    /// The key of the next block to be sealed, if the sequence has the tokens to fill it.
    pub fn next_key(&self) -> Option<BlockKey> {
        let rest = &self.sequence.tokens[self.sealed.len() * BLOCK_TOKENS..];
        Some(self.chain.key(rest.get(..BLOCK_TOKENS)?))
    }

    /// Takes over what `store` has now, if that reaches further than the sequence has.
    pub fn catch_up(&mut self, store: &S) {
        let (chain, tokens) = self.cacheable();
        self.adopt(store.find(chain, tokens));
        self.sequence.lease = Lease::default();
        if std::mem::take(&mut self.sequence.thought_cached) > self.computed {
            self.settle();
        }
    }

    /// Takes over a prefix of [`cacheable`](Self::cacheable), if it reaches further.
    pub fn adopt(&mut self, mut prefix: Vec<Found<S::Sealed>>) {
        let mut position = self.sealed.len() * BLOCK_TOKENS;
        if position + prefix.iter().map(|found| found.tokens).sum::<usize>() <= self.computed {
            return;
        }
        self.open.clear();
        for run in prefix.chunk_by(|one, next| one.tier == next.tier) {
            position += run.iter().map(|found| found.tokens).sum::<usize>();
            self.sequence.reach(position, Some(run[0].tier));
        }
        self.tail = prefix.pop_if(|last| last.tokens < BLOCK_TOKENS).map(|found| found.block);
        if let Some(last) = prefix.last() {
            self.chain.skip(prefix.len(), S::id(&last.block));
        }
        self.sealed.reserve(self.sequence.blocks() + 1 - self.sealed.len());
        self.sealed.extend(prefix.into_iter().map(|found| found.block));
        self.computed = position;
        self.settle();
    }

    /// Takes the blocks for the next `count` tokens.
    pub fn make_room(&mut self, store: &S, count: usize) -> Result<(), PoolFull> {
        let lacking = self.open_blocks_for(count).saturating_sub(self.open.len());
        if lacking > 0 {
            self.open.extend(store.open(lacking, self.tail.as_ref())?);
            self.tail = None;
            self.settle();
        }
        Ok(())
    }

    /// The next `count` tokens, for which room has been made, and the draw that they end in, if any.
    pub fn lend(&mut self, count: usize, serial: u64) -> (Span<'_>, Option<Draw<'_>>) {
        let mut span = Span {
            tokens: &self.sequence.tokens[self.computed..][..count],
            start: self.computed,
            sealed: &[],
            open: &mut [],
            addresses: Vec::new(),
            wants_logits: self.samples_after(count),
        };
        let open = self.open_blocks_for(count);
        S::lend(&self.sealed, &mut self.open[..open], &mut span);
        let draw = span.wants_logits.then(|| self.sequence.draw(serial));
        (span, draw)
    }

    /// Records that `count` more tokens have KV, from `tier` unless they were computed.
    pub(super) fn pass(&mut self, count: usize, tier: Option<Tier>) {
        self.computed += count;
        self.sequence.reach(self.computed, tier);
        while self.sealed.len() < self.computed / BLOCK_TOKENS {
            let key = self.pass_block();
            self.sealed.push(S::seal(self.open.remove(0), key));
        }
    }

    /// Records a step over `count` tokens, and returns the sequence if it goes on.
    pub fn advance(mut self, count: usize, sampled: Option<Sampled>) -> Option<Self> {
        self.pass(count, None);
        if self.pending() > 0 {
            self.settle();
            return Some(self);
        }

        let token = sampled.as_ref().map(|sampled| sampled.token);
        self.sequence.append(token)?;
        let usage = self.sequence.usage.take();
        let events = usage.map(Event::Prompt).into_iter().chain(sampled.map(Event::Token));
        self.settle();
        let finish = self.sequence.finish(token);
        let hands_off = self.sequence.progress.is_some();
        if finish.is_none() && !hands_off {
            events.for_each(|event| self.sequence.send(event));
            return Some(self);
        }
        // Publish before the last events leave, so that the next turn finds every block.
        let (sequence, blocks) = self.seal_all();
        let mut lease = Lease::default();
        for block in blocks.into_iter().filter(|_| hands_off) {
            lease.add(S::id(&block), block);
        }
        let last = finish.filter(|_| !hands_off).map_or(Event::HandOff(lease), Event::Finished);
        sequence.end(events.chain([last]));
        None
    }

    /// Gives up every block. They stay as cache, from which the sequence can be restored.
    pub fn release(self) -> Sequence {
        let computed = self.computed;
        let (mut sequence, _) = self.seal_all();
        sequence.wait(computed);
        sequence
    }

    /// Publishes the partial last block too.
    fn seal_all(mut self) -> (Sequence, Vec<S::Sealed>) {
        S::note_use(&self.sealed);
        let tail = &self.sequence.tokens[self.sealed.len() * BLOCK_TOKENS..self.computed];
        if let Some(block) = self.open.into_iter().next().filter(|_| !tail.is_empty()) {
            self.sealed.push(S::seal(block, self.chain.key(tail)));
        }
        (self.sequence, self.sealed)
    }

    /// Moves the chain past the block after `sealed`, and returns that block's key.
    fn pass_block(&mut self) -> BlockKey {
        let start = self.sealed.len() * BLOCK_TOKENS;
        let key = self.chain.key(&self.sequence.tokens[start..][..BLOCK_TOKENS]);
        self.chain.advance(&key);
        key
    }

    fn open_blocks_for(&self, count: usize) -> usize {
        (self.computed + count).div_ceil(BLOCK_TOKENS) - self.sealed.len()
    }

    pub fn samples_after(&self, count: usize) -> bool {
        count == self.pending() && self.sequence.tokens.len() < self.sequence.last_length
    }

    /// Tells the census and the reader how far it has come.
    fn settle(&mut self) {
        let lacking_blocks = self.sequence.blocks() - self.sealed.len() - self.open.len();
        let standing = self.sequence.standing(self.computed);
        self.sequence.tally.set(Standing { admitted: true, lacking_blocks, ..standing });
        self.sequence.report_progress(self.sealed.len());
    }
}
