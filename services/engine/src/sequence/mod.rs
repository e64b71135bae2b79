//! One request's tokens, and what its reader has been told.
//!
//! A [`Sequence`] has no KV of its own: that is its state while it waits, and again if it is
//! preempted. Admission makes it [`Active`].

mod active;
mod splicing;

use std::sync::Arc;

use hearth_kvstore::{BLOCK_TOKENS, BlockId, Chain, KeyRoot, Splice, Tier, Token};
use tokio::sync::mpsc::{Receiver, Sender, channel};

pub use self::active::Active;
use crate::{
    guide::Guide,
    lease::Lease,
    load::{Census, Standing, Tally},
    request::{Event, Finish, Request, Stage, Usage},
    runner::Draw,
    sampler::Sampling,
    store::{Found, Store},
};

pub struct Sequence {
    tokens: Vec<Token>,
    sampling: Sampling,
    stop_tokens: Vec<Token>,
    guide: Option<Guide>,
    /// Where the reply starts in `tokens`.
    reply_start: usize,
    /// The reply ends when there are this many tokens in all.
    last_length: usize,
    origin: Chain,
    /// The ids of some leading whole blocks.
    ids: Arc<[BlockId]>,
    /// The cache edit to make. It is dropped once its source is found missing.
    splice: Option<Splice>,
    /// Has room for every event, so a slow reader never holds up the batch.
    events: Sender<Event>,
    /// Where the prompt's KV came from. It is `None` once that has been reported.
    usage: Option<Usage>,
    /// The blocks reported so far, if the sequence ends in a hand-off.
    progress: Option<usize>,
    /// The most tokens that have had KV: what a preempted sequence finds again was no cache hit.
    reached: usize,
    /// What the census goes by until the prefix has been looked up.
    thought_cached: usize,
    /// Blocks kept from eviction until the sequence has looked them up.
    pub lease: Lease,
    pub idle: bool,
    tally: Tally,
}

impl Sequence {
    /// Returns no sequence, its events having ended, if a hand-off left nothing to generate.
    pub fn new(
        request: Request,
        stage: Stage,
        root: KeyRoot,
        census: &Census,
    ) -> (Option<Self>, Receiver<Event>) {
        let prompt_tokens = request.prompt.len();
        let (events, receiver) = channel(prompt_tokens / BLOCK_TOKENS + request.max_tokens + 2);
        let mut sequence = Self {
            tokens: request.prompt,
            sampling: request.sampling,
            stop_tokens: request.stop_tokens,
            guide: request.grammar.map(Guide::new),
            reply_start: prompt_tokens.saturating_sub(request.generated_tokens),
            last_length: prompt_tokens + request.max_tokens,
            origin: Chain::new(root, request.scope),
            ids: request.ids,
            splice: request.splice,
            events,
            usage: Some(Usage { prompt_tokens, ..Usage::default() }),
            progress: matches!(stage, Stage::Prefill).then_some(0),
            reached: 0,
            thought_cached: 0,
            lease: Lease::default(),
            idle: request.idle,
            tally: census.enrol(),
        };
        if let Stage::Decode { first_token, lease } = stage {
            sequence.usage = None;
            sequence.lease = lease;
            if sequence.append(first_token).is_none() {
                return (None, receiver);
            }
            if let Some(finish) = sequence.finish(first_token) {
                sequence.send(Event::Finished(finish));
                return (None, receiver);
            }
        }
        (Some(sequence), receiver)
    }

    pub fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }

    /// How many blocks its present tokens take.
    pub fn blocks(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS)
    }

    /// The tokens that a cache may supply. The last token is not among them, since computing it gives
    /// the logits for the next.
    fn cacheable(&self) -> &[Token] {
        &self.tokens[..self.tokens.len() - 1]
    }

    /// The ids that it came with, of blocks that a cache may supply.
    pub fn cacheable_ids(&self) -> &[BlockId] {
        &self.ids[..self.ids.len().min(self.cacheable().len() / BLOCK_TOKENS)]
    }

    /// Pins the longest prefix that is in `store`. Nothing is hashed as far as its ids are known.
    pub fn find<S: Store>(&self, store: &S) -> Vec<Found<S::Sealed>> {
        let (known, mut chain) = (store.pin_leading(self.cacheable_ids()), self.origin.clone());
        if let Some(last) = known.last() {
            chain.skip(known.len(), S::id(last));
        }
        let rest = store.find(&chain, &self.cacheable()[known.len() * BLOCK_TOKENS..]);
        let whole = |block| Found { block, tokens: BLOCK_TOKENS, tier: S::TIER };
        known.into_iter().map(whole).chain(rest).collect()
    }

    /// Counts it as waiting, with this many tokens thought to be cached.
    pub fn wait(&mut self, cached: usize) {
        self.thought_cached = cached;
        self.tally.set(self.standing(0));
    }

    fn standing(&self, computed: usize) -> Standing {
        let (computed, length) = (computed.max(self.thought_cached), self.tokens.len());
        // Less than a block may well be a cached tail, and is no backlog if it is not.
        let prefilling = self.usage.is_some() || length - computed > BLOCK_TOKENS;
        let (idle, lacking_blocks) = (self.idle, self.blocks());
        Standing { admitted: false, idle, prefilling, computed, length, lacking_blocks }
    }

    /// Notes that the tokens up to `position` have KV, which `tier` supplied unless it is `None`.
    fn reach(&mut self, position: usize, tier: Option<Tier>) {
        if let Some((usage, tier)) = self.usage.as_mut().zip(tier)
            && position > self.reached
        {
            *usage.cached_tokens.entry(tier).or_default() += position - self.reached;
        }
        self.reached = self.reached.max(position);
    }

    fn report_progress(&mut self, blocks: usize) {
        if self.progress.is_some_and(|reported| blocks > reported) {
            self.progress = Some(blocks);
            self.send(Event::Progress(blocks));
        }
    }

    fn draw(&self, serial: u64) -> Draw<'_> {
        let (prompt, reply) = self.tokens.split_at(self.reply_start);
        let (sampling, guide) = (self.sampling, self.guide.as_ref());
        Draw { sampling, prompt, reply, stop_tokens: &self.stop_tokens, guide, serial }
    }

    /// Adds the reply's next token. `None` if its grammar has failed, which fails the request: a
    /// reply that breaks its grammar must never look whole.
    fn append(&mut self, token: Option<Token>) -> Option<()> {
        if let Some((guide, token)) = self.guide.as_ref().zip(token)
            && let Err(cause) = guide.accept(token, self.stop_tokens.contains(&token))
        {
            self.send(Event::DeadEnd(cause));
            return None;
        }
        self.tokens.extend(token);
        Some(())
    }

    fn finish(&self, last_token: Option<Token>) -> Option<Finish> {
        if last_token.is_some_and(|token| self.stop_tokens.contains(&token)) {
            Some(Finish::Stop)
        } else {
            (self.tokens.len() >= self.last_length).then_some(Finish::Length)
        }
    }

    fn send(&self, event: Event) {
        // This fails only once the reader has gone, which the next step notices.
        let _ = self.events.try_send(event);
    }

    /// Leaves the census and then sends its last events, so that their reader sees the lower load.
    fn end(self, last_events: impl Iterator<Item = Event>) {
        drop(self.tally);
        last_events.for_each(|event| drop(self.events.try_send(event)));
    }
}
