//! One request to vLLM, from its submission to its last token. Dropping it aborts the request.
//!
//! vLLM's stream says how much was cached only at its end, which a cancelled reply never reaches. The
//! connector therefore publishes the same count as an event, when the prompt is first scheduled.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use hearth_engine::Usage;
use hearth_kvstore::{BLOCK_TOKENS, Pool, Tier};
use tokio::{sync::oneshot, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{Vllm, away, chunk::Chunk, events::Scheduled, job::Job, timing::Clock};

/// The counts leave vLLM before the first token does. After this they are asked for again.
const COUNTS_DUE: Duration = Duration::from_millis(50);
const COUNTS_PATIENCE: Duration = Duration::from_secs(3);

pub struct Run {
    vllm: Vllm,
    job: Job,
    name: String,
    alive: CancellationToken,
    counts: oneshot::Receiver<Scheduled>,
    /// Where the pool had each block when the request was sent.
    tiers: Vec<Option<Tier>>,
    clock: Clock,
    events: BoxStream<'static, Result<String, Status>>,
}

impl Run {
    /// Counts as load from now on, and is sent when it is first read.
    pub fn new(vllm: &Vllm, pool: &Pool, job: Job) -> Result<Self, Status> {
        let (shared, alive, prompt) = (&vllm.0, vllm.alive()?, &job.prompt);
        // One attempt may come here twice: to be prefilled, and to be decoded.
        let name = format!("{:.64}-{:08x}", job.message.attempt_id, rand::random::<u32>());
        let tiers = pool.locate(&prompt.ids);
        let (salt, cached_blocks) = {
            let mut resident = shared.resident.lock();
            let blocks = prompt.ids.iter().zip(&tiers);
            let cached = blocks.take_while(|(id, tier)| tier.is_some() || resident.holds(id));
            let cached_blocks = cached.count();
            (resident.salt(&prompt.scope), cached_blocks)
        };
        let (api, body) = (shared.api.clone(), job.request(&shared.description, &name, &salt));
        let events = futures::stream::once(async move { api.stream(&body).await }).try_flatten();

        let (sender, counts) = oneshot::channel();
        shared.uncounted.lock().insert(name.clone(), sender);
        let (length, idle) = (prompt.tokens.len(), job.message.idle);
        let clock = shared.timing.start(length, cached_blocks * BLOCK_TOKENS, idle);
        let (vllm, events) = (vllm.clone(), events.boxed());
        Ok(Self { vllm, job, name, alive, counts, tiers, clock, events })
    }

    /// Waits until the prompt has been computed.
    pub async fn first(&mut self) -> Result<(Usage, Chunk), Status> {
        let chunk = self.read().await?;
        let now = Instant::now();
        let usage = self.usage().await;
        self.vllm.0.timing.prefilled(&mut self.clock, usage.cached_tokens.values().sum(), now);
        Ok((usage, chunk))
    }

    /// What follows [`first`](Self::first), until a chunk has a finish.
    pub async fn next(&mut self) -> Result<Chunk, Status> {
        let chunk = self.read().await?;
        self.vllm.0.timing.decoded(&mut self.clock, chunk.tokens.len(), Instant::now());
        Ok(chunk)
    }

    async fn read(&mut self) -> Result<Chunk, Status> {
        let data = self.alive.run_until_cancelled(self.events.try_next()).await.ok_or_else(away)?;
        let data = data?.ok_or_else(|| Status::unavailable("vLLM's stream ended early"))?;
        let alternatives = self.job.message.sampling.and_then(|sampling| sampling.top_logprobs);
        Chunk::read(&data, alternatives.unwrap_or(0) as usize)
    }

    /// Claims no hit that vLLM has not confirmed.
    async fn usage(&mut self) -> Usage {
        let mut counts = timeout(COUNTS_DUE, &mut self.counts).await;
        if counts.is_err() {
            self.vllm.0.overdue.notify_one();
            counts = timeout(COUNTS_PATIENCE, &mut self.counts).await;
        }
        let counts = counts.ok().and_then(Result::ok).unwrap_or_else(|| {
            tracing::warn!("vLLM did not say how much of a prompt was cached");
            Scheduled::default()
        });
        let prompt_tokens = self.job.prompt.tokens.len();
        let cached = counts.cached_tokens.min(prompt_tokens - 1);
        let local = counts.local_tokens.min(cached);
        let mut cached_tokens = BTreeMap::from([(Tier::Hbm, local)]);
        for start in (local..cached).step_by(BLOCK_TOKENS) {
            // A block that came while the request waited is in DRAM.
            let tier = self.tiers.get(start / BLOCK_TOKENS).copied().flatten();
            *cached_tokens.entry(tier.unwrap_or(Tier::Dram)).or_default() +=
                BLOCK_TOKENS.min(cached - start);
        }
        Usage { prompt_tokens, cached_tokens, carried_tokens: 0 }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.vllm.0.uncounted.lock().remove(&self.name);
    }
}
