//! The prefill service: computes prompts on this worker, for decode workers.
//!
//! The response stream first says how many blocks can be pulled, and then owns the pins of the
//! hand-off. So the pins are released however the decoder goes away.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use hearth_engine::{Engine, Event, Lease, Stage, Usage};
use hearth_kvstore::TenantId;
use hearth_proto::{
    Passages, encode_ids,
    v1::{
        self, PrefillRequest, PrefillResponse, prefill_response::Event as Reply,
        prefill_service_server::PrefillService,
    },
};
use tokio::sync::mpsc::Receiver;
use tonic::{Request, Response, Status};

use crate::{
    exchange::Exchange,
    grammars::Grammars,
    intake::Intake,
    job::{self, Job},
    load::{Load, Running},
    node::Hits,
};

/// How long a decoder that hangs can keep blocks pinned here.
pub const LEASE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Prefiller {
    pub engine: Engine,
    pub grammars: Grammars,
    pub passages: Passages,
    pub load: Load,
    pub intake: Intake,
    pub hits: Hits,
    pub exchange: Option<Exchange>,
}

/// A job in the engine. Dropping it cancels the job.
pub struct Submitted {
    pub events: Receiver<Event>,
    /// How much of the prompt was fetched for it.
    peer_tokens: usize,
    hits: Hits,
    tenant: TenantId,
    _running: Running,
}

enum Phase {
    Computing(Submitted, v1::HandOff),
    Leasing(Lease),
    Over,
}

impl Submitted {
    /// Counts the engine's figures for the prompt, and returns them as the gateway takes them.
    pub fn count(&self, usage: Usage) -> v1::PromptUsage {
        let usage = job::usage(usage, self.peer_tokens);
        self.hits.count(self.tenant, &usage);
        usage
    }
}

impl Prefiller {
    /// Fetches the prefix that peers hold, and leaves the rest to the engine.
    pub async fn begin(&self, job: Job, stage: Stage) -> Result<Submitted, Status> {
        // The pins end here. A job that held blocks while it queued could starve those ahead of it.
        let peer_tokens = match &self.exchange {
            Some(exchange) if !job.holders.is_empty() => {
                exchange.fetch(&job.prompt(&self.engine), job.holders.clone()).await.moved_tokens
            }
            _ => 0,
        };
        if let Some(splice) = job.request.splice.clone() {
            let engine = self.engine.clone();
            // What does not come up from the lower tiers is computed.
            let _ = tokio::task::spawn_blocking(move || engine.prefetch(splice.source())).await;
        }
        Ok(Submitted { peer_tokens, ..self.submit(job, stage)? })
    }

    pub fn submit(&self, job: Job, stage: Stage) -> Result<Submitted, Status> {
        let (hits, tenant) = (self.hits.clone(), job.request.scope.owner().tenant);
        let events = self.engine.submit(job.request, stage).map_err(job::refused)?;
        Ok(Submitted {
            events,
            peer_tokens: 0,
            hits,
            tenant,
            _running: self.load.running(&job.attempt_id),
        })
    }
}

#[tonic::async_trait]
impl PrefillService for Prefiller {
    type PrefillStream = BoxStream<'static, Result<PrefillResponse, Status>>;

    async fn prefill(
        &self,
        request: Request<PrefillRequest>,
    ) -> Result<Response<Self::PrefillStream>, Status> {
        let message = request.into_inner().job.unwrap_or_default();
        let job = Job::check(self, &message).await?;
        let transfer_address = self.exchange.as_ref().map_or("", Exchange::address).to_owned();
        let prefiller = self.clone();
        let replies = stream::once(async move {
            let hand_off = v1::HandOff { attempt_id: job.attempt_id.clone(), ..Default::default() };
            let computing = Phase::Computing(prefiller.begin(job, Stage::Prefill).await?, hand_off);
            Ok::<_, Status>(stream::unfold(computing, Phase::next))
        });
        let responses = replies.try_flatten().map_ok(move |reply| PrefillResponse {
            transfer_address: transfer_address.clone(),
            event: Some(reply),
        });
        Ok(Response::new(self.intake.accept(responses.boxed())?))
    }
}

impl Phase {
    async fn next(self) -> Option<(Result<Reply, Status>, Self)> {
        let (mut job, mut hand_off) = match self {
            Self::Computing(job, hand_off) => (job, hand_off),
            Self::Leasing(_lease) => {
                tokio::time::sleep(LEASE).await;
                return None;
            }
            Self::Over => return None,
        };
        loop {
            match job.events.recv().await {
                Some(Event::Progress(blocks)) => {
                    let reply = Reply::ReadyBlocks(blocks as u32);
                    return Some((Ok(reply), Self::Computing(job, hand_off)));
                }
                Some(Event::Prompt(usage)) => {
                    hand_off.usage = Some(job.count(usage));
                }
                Some(Event::Token(sampled)) => hand_off.first_token = Some(job::token(sampled)),
                Some(Event::HandOff(lease)) => {
                    hand_off.block_ids = encode_ids(lease.ids());
                    return Some((Ok(Reply::HandOff(hand_off)), Self::Leasing(lease)));
                }
                Some(Event::DeadEnd(cause)) => {
                    return Some((Err(job::dead_end(&cause)), Self::Over));
                }
                Some(Event::Finished(_)) | None => {
                    return Some((Err(job::engine_failed()), Self::Over));
                }
            }
        }
    }
}
