//! One request's tokens and the blocks that hold their KV.
//!
//! The first `computed` tokens have KV: whole blocks of them in `sealed`, which are published and
//! immutable, and the rest in `open`. The last token never has, since computing it gives the
//! logits for the next.

use hearth_kvstore::{
    BLOCK_TOKENS, Chain, KeyRoot, Pinned, Pool, PoolFull, Prefix, Token, Writing,
};
use tokio::sync::mpsc::Sender;

use crate::{
    admission::Reservation,
    batch::Span,
    request::{Event, Finish, Request, Stage, Usage},
    sampler::{Sampled, Sampling},
};

pub struct Sequence {
    tokens: Vec<Token>,
    pub sampling: Sampling,
    stop_tokens: Vec<Token>,
    /// The reply ends when there are this many tokens in all.
    last_length: usize,
    hands_off: bool,
    /// Has room for every event, so a slow reader never holds up the batch.
    events: Sender<Event>,
    /// Taken when it has been reported.
    usage: Option<Usage>,

    origin: Chain,
    /// Stands after `sealed`.
    chain: Chain,
    sealed: Vec<Pinned>,
    open: Vec<Writing>,
    computed: usize,
    /// The highest `computed` so far: what a preempted sequence finds again was no cache hit.
    reached: usize,
    /// Blocks kept from eviction until the sequence has looked them up.
    pub leased: Vec<Pinned>,
    pub reservation: Option<Reservation>,
}

impl Sequence {
    /// Returns `None`, having sent the last event, if a hand-off left nothing to generate.
    pub fn new(
        request: Request,
        stage: Stage,
        root: KeyRoot,
        events: Sender<Event>,
    ) -> Option<Self> {
        let origin = Chain::new(root, request.scope);
        let mut sequence = Self {
            sampling: request.sampling,
            stop_tokens: request.stop_tokens,
            last_length: request.prompt.len() + request.max_tokens,
            hands_off: matches!(stage, Stage::Prefill),
            events,
            usage: Some(Usage { prompt_tokens: request.prompt.len(), ..Usage::default() }),
            tokens: request.prompt,
            chain: origin.clone(),
            origin,
            sealed: Vec::new(),
            open: Vec::new(),
            computed: 0,
            reached: 0,
            leased: Vec::new(),
            reservation: None,
        };
        if let Stage::Decode { first_token, blocks } = stage {
            (sequence.usage, sequence.leased) = (None, blocks);
            sequence.tokens.extend(first_token);
            if let Some(finish) = sequence.finish(first_token) {
                sequence.send(Event::Finished(finish));
                return None;
            }
        }
        Some(sequence)
    }

    /// How many tokens lack KV.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// How many tokens there are, which is the position of the next.
    pub fn length(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_prefilling(&self) -> bool {
        self.usage.is_some() || self.pending() > 1
    }

    pub fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }

    /// How many more blocks its present tokens will take.
    pub fn blocks_lacking(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS) - self.sealed.len() - self.open.len()
    }

    /// Calls a pool lookup for the tokens after `sealed` that a cache may supply.
    pub fn look_up<Found>(&self, lookup: impl FnOnce(&Chain, &[Token]) -> Found) -> Found {
        lookup(&self.chain, &self.tokens[self.sealed.len() * BLOCK_TOKENS..self.tokens.len() - 1])
    }

    /// Takes over the prefix that `lookup` finds, if it reaches further than the sequence has.
    pub fn adopt(&mut self, pool: &Pool, lookup: fn(&Pool, &Chain, &[Token]) -> Prefix) {
        let prefix = self.look_up(|chain, tokens| lookup(pool, chain, tokens));
        self.leased.clear();
        let mut position = self.sealed.len() * BLOCK_TOKENS;
        if position + prefix.tokens() <= self.computed {
            return;
        }
        self.open.clear();
        for hit in prefix.blocks.into_iter().chain(prefix.tail) {
            if hit.tokens == BLOCK_TOKENS {
                self.chain.advance(&self.chain.key(&self.tokens[position..][..BLOCK_TOKENS]));
                self.sealed.push(hit.block);
            } else if let Ok(mut copy) = pool.allocate() {
                copy.copy_from_slice(&hit.block);
                self.open.push(copy);
            } else {
                break;
            }
            position += hit.tokens;
            if let Some(usage) = self.usage.as_mut().filter(|_| position > self.reached) {
                *usage.cached_tokens.entry(hit.tier).or_default() += position - self.reached;
                self.reached = position;
            }
        }
        self.computed = position;
        self.settle_reservation();
    }

    /// Allocates the blocks for the next `count` tokens. A failure allocates none.
    pub fn make_room(&mut self, pool: &Pool, count: usize) -> Result<(), PoolFull> {
        let lacking =
            (self.computed + count).div_ceil(BLOCK_TOKENS) - self.sealed.len() - self.open.len();
        for mut block in (0..lacking).map(|_| pool.allocate()).collect::<Result<Vec<_>, _>>()? {
            // Attention reads whole blocks, and a partial one is published with its unused slots.
            block.fill(0);
            self.open.push(block);
        }
        self.settle_reservation();
        Ok(())
    }

    fn settle_reservation(&mut self) {
        let lacking = self.blocks_lacking();
        if let Some(reservation) = &mut self.reservation {
            reservation.lower_to(lacking);
        }
    }

    /// Whether a step over the next `count` tokens ends in a new token.
    pub fn samples_after(&self, count: usize) -> bool {
        count == self.pending() && self.tokens.len() < self.last_length
    }

    /// The next `count` tokens, for which room has been made.
    pub fn span(&mut self, count: usize) -> Span<'_> {
        Span {
            wants_logits: self.samples_after(count),
            tokens: &self.tokens[self.computed..][..count],
            start: self.computed,
            sealed: &self.sealed,
            open: &mut self.open,
        }
    }

    /// Records a step over `count` tokens, and returns whether the sequence goes on.
    pub fn advance(&mut self, count: usize, sampled: Option<Sampled>) -> bool {
        self.computed += count;
        self.reached = self.reached.max(self.computed);
        let filled = self.computed / BLOCK_TOKENS - self.sealed.len();
        for block in self.open.drain(..filled) {
            let key =
                self.chain.key(&self.tokens[self.sealed.len() * BLOCK_TOKENS..][..BLOCK_TOKENS]);
            self.chain.advance(&key);
            self.sealed.push(block.publish(key));
        }
        if self.pending() > 0 {
            return true;
        }

        let token = sampled.as_ref().map(|sampled| sampled.token);
        self.tokens.extend(token);
        let finish = self.finish(token);
        // Publish before the last events leave, so that the next turn finds every block.
        let ending = match finish {
            _ if self.hands_off => Some(Event::HandOff(self.release())),
            Some(finish) => {
                self.release();
                Some(Event::Finished(finish))
            }
            None => None,
        };
        let goes_on = ending.is_none();
        let events = [self.usage.take().map(Event::Prompt), sampled.map(Event::Token), ending];
        events.into_iter().flatten().for_each(|event| self.send(event));
        goes_on
    }

    /// Publishes the partial last block and gives up every block. They stay in the pool as cache,
    /// from which the sequence can be restored.
    pub fn release(&mut self) -> Vec<Pinned> {
        let mut blocks = std::mem::take(&mut self.sealed);
        let tail = &self.tokens[blocks.len() * BLOCK_TOKENS..self.computed];
        if let Some(block) = self.open.drain(..).next().filter(|_| !tail.is_empty()) {
            blocks.push(block.publish(self.chain.key(tail)));
        }
        (self.chain, self.computed, self.reservation) = (self.origin.clone(), 0, None);
        blocks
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
}
