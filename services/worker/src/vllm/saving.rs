//! Watches a prefill's blocks reach the pool, and offers them to the decoder as they do.
//!
//! The connector saves a little behind the computing, and may fail to. The hand-off therefore comes
//! once all blocks are there or no more arrive, and the decoder's vLLM computes the rest.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, Stream, future::BoxFuture, stream};
use hearth_kvstore::{BlockId, Pinned};
use hearth_proto::{
    encode_ids,
    v1::{self, prefill_response::Event},
};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{job::Job, service::Submitted};
use crate::{exchange::Exchange, prefill::LEASE};

/// How often to look for saved blocks: slowly while the prompt is being computed, and quickly
/// after.
const SLOW_INTERVAL: Duration = Duration::from_millis(20);
const QUICK_INTERVAL: Duration = Duration::from_millis(1);
/// A save that has not moved for this long has failed.
const STALL: Duration = Duration::from_millis(500);

pub struct Saving {
    exchange: Exchange,
    attempt_id: String,
    ids: Arc<[BlockId]>,
    /// How many leading blocks have been seen with all their shards.
    saved: usize,
}

enum Phase {
    Computing(BoxFuture<'static, Result<v1::PromptUsage, Status>>),
    Finishing(v1::PromptUsage),
    Leasing(Vec<Option<Pinned>>),
}

impl Saving {
    pub fn new(exchange: Exchange, job: &Job) -> Self {
        let (attempt_id, ids) = (job.message.attempt_id.clone(), Arc::clone(&job.prompt.ids));
        Self { exchange, attempt_id, ids, saved: 0 }
    }

    pub fn follow(self, mut job: Submitted) -> impl Stream<Item = Result<Event, Status>> {
        let computing = async move { Ok(job.first().await?.0) }.boxed();
        stream::try_unfold((self, Phase::Computing(computing)), async |(mut saving, phase)| {
            let next = saving.next(phase).await?;
            Ok(next.map(|(event, phase)| (event, (saving, phase))))
        })
    }

    async fn next(&mut self, mut phase: Phase) -> Result<Option<(Event, Phase)>, Status> {
        let mut moved_at = Instant::now();
        loop {
            if self.advance() {
                return Ok(Some((Event::ReadyBlocks(self.saved as u32), phase)));
            }
            match phase {
                Phase::Computing(ref mut computing) => {
                    if let Ok(usage) = timeout(SLOW_INTERVAL, computing).await {
                        phase = Phase::Finishing(usage?);
                        moved_at = Instant::now();
                    }
                }
                Phase::Finishing(_)
                    if self.saved < self.ids.len() && moved_at.elapsed() < STALL =>
                {
                    sleep(QUICK_INTERVAL).await;
                }
                Phase::Finishing(usage) => return Ok(Some(self.hand_off(usage))),
                Phase::Leasing(_pins) => {
                    sleep(LEASE).await;
                    return Ok(None);
                }
            }
        }
    }

    /// Whether more blocks have come.
    fn advance(&mut self) -> bool {
        let (pool, before) = (self.exchange.pool(), self.saved);
        let is_saved = |id: &&BlockId| {
            let shards: Vec<_> = self.exchange.parts().map(|part| id.part(part)).collect();
            pool.locate(&shards).iter().all(Option::is_some)
        };
        self.saved += self.ids[before..].iter().take_while(is_saved).count();
        self.saved > before
    }

    fn hand_off(&mut self, usage: v1::PromptUsage) -> (Event, Phase) {
        // Nothing is offered after the hand-off.
        self.ids = self.ids[..self.saved].into();
        let parts = self.exchange.parts();
        let shards: Vec<_> =
            parts.flat_map(|part| self.ids.iter().map(move |id| id.part(part))).collect();
        let hand_off = v1::HandOff {
            attempt_id: self.attempt_id.clone(),
            block_ids: encode_ids(&self.ids),
            usage: Some(usage),
            first_token: None,
        };
        (Event::HandOff(hand_off), Phase::Leasing(self.exchange.pool().pin_many(&shards)))
    }
}
