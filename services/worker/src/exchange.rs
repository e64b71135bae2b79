//! Moves chains of blocks between this pool and others, on behalf of async tasks.
//!
//! Dropping a future cancels its transfer. The transfer keeps its pins until it has really ended.

use std::{sync::Arc, time::Duration};

use hearth_cluster::{Member, Peers};
use hearth_kvstore::{
    BLOCK_TOKENS, BlockId, Part, Pinned, Pool, Prospect,
    transfer::{Cancel, Fetched, Holder, Stored, TransferError},
};
use hearth_proto::v1::{self, pool_service_client::PoolServiceClient};
use parking_lot::Mutex;

use crate::{Transfer, lifecycle, metrics::Metrics, prompt::Prompt};

/// The most blocks that a push pins at once.
const PUSH_BLOCKS: usize = 32;
/// How much of the measured rate survives each new fetch.
const RATE_MEMORY: f64 = 0.9;
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Exchange(Arc<Shared>);

struct Shared {
    pool: Pool,
    parts: Arc<[Part]>,
    link: Transfer,
    services: Peers,
    metrics: Arc<Metrics>,
    /// Seconds and tokens of the latest fetches.
    recent: Mutex<(f64, f64)>,
}

/// What a fetch gained.
#[derive(Default)]
pub struct Arrived {
    /// The prefix's blocks in DRAM, as far as they could be had.
    pins: Vec<Pinned>,
    /// The tokens of those that came from a peer.
    pub moved_tokens: usize,
}

/// What a push achieved.
pub struct Pushed {
    pub blocks: usize,
    /// Nothing of the chain is left to send.
    pub is_complete: bool,
}

struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Exchange {
    pub fn new(
        pool: Pool,
        parts: Arc<[Part]>,
        link: Transfer,
        services: Peers,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self(Arc::new(Shared { pool, parts, link, services, metrics, recent: Mutex::default() }))
    }

    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// The objects that make up each block.
    pub fn parts(&self) -> impl Iterator<Item = Part> + '_ {
        self.0.parts.iter().copied()
    }

    pub fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    /// Where peers read this pool.
    pub fn address(&self) -> &str {
        &self.0.link.address
    }

    /// The transfer addresses of the other members that stay, and that `wanted` accepts.
    pub fn others(&self, wanted: impl Fn(&Member) -> bool) -> Vec<String> {
        let members = self.0.link.membership.borrow();
        let staying = members.iter().filter(|member| !member.draining && wanted(member));
        let addresses = staying.filter_map(|member| member.transfer_address.clone());
        addresses.filter(|address| address != self.address()).collect()
    }

    /// How long a token's KV takes to arrive. 0 until some has.
    pub fn token_seconds(&self) -> f64 {
        let (seconds, tokens) = *self.0.recent.lock();
        if tokens > 0.0 { seconds / tokens * self.0.parts.len() as f64 } else { 0.0 }
    }

    /// Runs transfers where they may block. `None` if the runtime is stopping.
    pub async fn run<Output: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &Cancel) -> Output + Send + 'static,
    ) -> Option<Output> {
        let (exchange, guard) = (self.clone(), CancelOnDrop(Cancel::new()));
        let cancel = guard.0.clone();
        tokio::task::spawn_blocking(move || work(&exchange, &cancel)).await.ok()
    }

    /// Brings in those of a prompt's leading blocks that `holders` have and no tier here does.
    pub async fn fetch(&self, prompt: &Arc<Prompt>, holders: Vec<v1::Holder>) -> Arrived {
        let mut all = Arrived::default();
        for part in self.0.parts.iter() {
            let Arrived { pins, moved_tokens } = self.fetch_part(prompt, *part, &holders).await;
            all.pins.extend(pins);
            all.moved_tokens = all.moved_tokens.max(moved_tokens);
        }
        all
    }

    async fn fetch_part(
        &self,
        prompt: &Arc<Prompt>,
        part: Part,
        holders: &[v1::Holder],
    ) -> Arrived {
        let offered = holders.iter().map(|holder| holder.blocks as usize).max().unwrap_or(0);
        let ids: Vec<_> = prompt.leading_ids(offered).iter().map(|id| id.part(part)).collect();
        let offered = ids.len();
        let Some(first) = self.pool().locate(&ids).iter().position(Option::is_none) else {
            return Arrived::default();
        };
        let holders: Vec<_> = (holders.iter())
            .filter(|holder| holder.blocks as usize > first)
            .filter(|holder| holder.transfer_address != self.address())
            .map(|holder| Holder {
                address: holder.transfer_address.clone(),
                blocks: (holder.blocks as usize).min(offered) - first,
            })
            .collect();
        let prompt = Arc::clone(prompt);
        let fetching = self.run(move |exchange, cancel| {
            // The head of a chain that has lost its end is the next to go, and making room for the
            // rest would evict it.
            let head = exchange.pool().pin_many(&ids[..first]);
            let keys: Vec<_> =
                prompt.keys(first..offered).iter().map(|key| key.part(part)).collect();
            let fetched = exchange.0.link.peers.fetch(&keys, &holders, cancel);
            let Fetched { blocks, moved_blocks, elapsed, .. } = fetched;
            let moved_tokens = moved_blocks * BLOCK_TOKENS;
            exchange.observe(moved_tokens, elapsed);
            Arrived { pins: head.into_iter().flatten().chain(blocks).collect(), moved_tokens }
        });
        fetching.await.unwrap_or_default()
    }

    fn observe(&self, moved_tokens: usize, elapsed: Duration) {
        if moved_tokens > 0 {
            let (seconds, tokens) = &mut *self.0.recent.lock();
            *seconds = *seconds * RATE_MEMORY + elapsed.as_secs_f64();
            *tokens = *tokens * RATE_MEMORY + moved_tokens as f64;
        }
    }

    /// Which of `ids` the pool at `address` has. It blocks.
    pub fn held_by(
        &self,
        address: &str,
        ids: &[BlockId],
        cancel: &Cancel,
    ) -> Result<Vec<bool>, TransferError> {
        self.0.link.peers.exists(address, ids, cancel)
    }

    /// Gives the pool at `address` what it lacks of `chain`.
    /// It blocks, and stops where either side fails a block: the rest would be unreachable.
    /// A closed session is not sent, and an open one keeps its standing.
    pub fn push(
        &self,
        address: &str,
        chain: &[BlockId],
        cancel: &Cancel,
    ) -> Result<Pushed, TransferError> {
        let prospect = chain.last().map(|end| self.pool().prospect(end));
        if prospect == Some(Prospect::Released) {
            return Ok(Pushed { blocks: 0, is_complete: true });
        }
        let held = self.held_by(address, chain, cancel)?;
        let lacking: Vec<_> =
            chain.iter().zip(held).filter(|(_, held)| !held).map(|(id, _)| *id).collect();
        // Jobs come first, so a small pool lends only a little of itself.
        let batch_blocks = (self.pool().capacity_blocks() / 8).clamp(1, PUSH_BLOCKS);
        let mut sent = 0;
        for ids in lacking.chunks(batch_blocks) {
            let blocks: Vec<_> = self.pool().peek(ids).into_iter().map_while(|pin| pin).collect();
            let stored = self.0.link.peers.push(address, &blocks, cancel)?;
            let readable = stored.into_iter().take_while(|stored: &Stored| stored.is_readable());
            let readable = readable.count();
            sent += readable;
            if readable < ids.len() {
                break;
            }
        }
        if let Some((Prospect::Waiting(waiting), owner)) = prospect.zip(self.owner_of(address)) {
            lifecycle::hand_on(&self.0.services, &owner, chain, waiting);
        }
        Ok(Pushed { blocks: sent, is_complete: sent == lacking.len() })
    }

    /// Which run of the pool at `address` this is. `None` if it does not say.
    pub async fn incarnation_of(&self, address: &str) -> Option<u64> {
        let channel = self.0.services.channel(&self.owner_of(address)?).ok()?;
        let mut client = PoolServiceClient::new(channel);
        // The answer about any block names it.
        let call = client.trace_block(v1::TraceBlockRequest { block_id: vec![0; 32] });
        Some(tokio::time::timeout(ANSWER_PATIENCE, call).await.ok()?.ok()?.get_ref().incarnation)
    }

    /// The gRPC address of the member with this transfer address.
    fn owner_of(&self, address: &str) -> Option<String> {
        let members = self.0.link.membership.borrow();
        let owner =
            members.iter().find(|member| member.transfer_address.as_deref() == Some(address));
        owner.map(|member| member.address.clone())
    }
}
