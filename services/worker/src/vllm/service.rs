//! The prefill and decode services, on vLLM.
//!
//! A prefill is a request for one token, which is thrown away. Its hand-off is the prompt's whole
//! blocks, as the connector saves them to the pool. The decoder pulls those into its own pool and
//! sends its vLLM the same prompt, so sampling and grammars start in one place.

use std::time::{Duration, Instant};

use futures::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use hearth_cluster::Peers;
use hearth_engine::{Guide, Refusal};
use hearth_kvstore::{TenantId, Token};
use hearth_proto::{
    Passages,
    v1::{
        self, DecodeRequest, DecodeResponse, FinishReason, PrefillRequest, PrefillResponse,
        decode_response::Event, decode_service_server::DecodeService,
        prefill_service_server::PrefillService,
    },
};
use tonic::{Request, Response, Status};

use super::{Vllm, chunk::Chunk, job::Job, run::Run, saving::Saving};
use crate::{
    exchange::Exchange,
    grammars::Grammars,
    hand_off::HandOff,
    intake::Intake,
    job::{refused, usage},
    load::{Load, Running},
    node::Hits,
};

/// vLLM's own queue has no bound.
const MOST_REQUESTS: usize = 2048;
const IDLE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Service {
    pub vllm: Vllm,
    pub grammars: Grammars,
    pub passages: Passages,
    pub load: Load,
    pub intake: Intake,
    pub hits: Hits,
    pub exchange: Exchange,
    pub peers: Peers,
}

/// A job that vLLM has been given.
pub struct Submitted {
    run: Run,
    peer_tokens: usize,
    /// Where the prompt counts. One that was handed over has been counted elsewhere.
    tally: Option<(Hits, TenantId)>,
    _running: Running,
}

impl Service {
    fn check(&self, message: Option<v1::Job>) -> Result<Job, Status> {
        self.vllm.alive()?;
        if self.vllm.0.timing.requests() >= MOST_REQUESTS {
            return Err(refused(Refusal::Busy));
        }
        Job::check(self.vllm.description(), &self.passages, message.unwrap_or_default())
    }

    /// Fetches the prefix that peers hold, and leaves the rest to vLLM.
    async fn begin(&self, job: Job) -> Result<Submitted, Status> {
        let fetching = self.exchange.fetch(&job.prompt, job.message.holders.clone());
        let peer_tokens = fetching.await.moved_tokens;
        while job.message.idle && self.vllm.0.timing.has_live() {
            tokio::time::sleep(IDLE_INTERVAL).await;
        }
        let tally = Some((self.hits.clone(), job.prompt.scope.owner().tenant));
        Ok(Submitted { peer_tokens, tally, ..self.submit(job)? })
    }

    fn submit(&self, job: Job) -> Result<Submitted, Status> {
        let attempt_id = job.message.attempt_id.clone();
        let run = Run::new(&self.vllm, self.exchange.pool(), job)?;
        Ok(Submitted { run, peer_tokens: 0, tally: None, _running: self.load.running(&attempt_id) })
    }

    /// The usage is that of the worker that computed the prompt, if it was another.
    async fn start(
        &self,
        job: Job,
        prefiller: &str,
    ) -> Result<(Submitted, Option<v1::PromptUsage>), Status> {
        if !prefiller.is_empty() {
            let metrics = self.exchange.metrics();
            let _awaiting = self.load.awaiting(&job.message.attempt_id, job.prompt.tokens.len());
            let (exchange, message) = (Some(self.exchange.clone()), job.message.clone());
            match HandOff::request(exchange, &self.peers, prefiller, &job.prompt, message).await {
                Ok(mut hand_off) => {
                    let prefilled_at = Instant::now();
                    hand_off.arrival().await;
                    metrics.hand_off_seconds.observe(prefilled_at.elapsed().as_secs_f64());
                    return Ok((self.submit(job)?, Some(hand_off.usage)));
                }
                Err(status) => {
                    metrics.failed_hand_offs.inc();
                    tracing::warn!(prefiller, %status, "no hand-off; prefilling here");
                }
            }
        }
        Ok((self.begin(job).await?, None))
    }
}

impl Submitted {
    /// Waits until the prompt has been computed.
    pub async fn first(&mut self) -> Result<(v1::PromptUsage, Chunk), Status> {
        let (counts, chunk) = self.run.first().await?;
        let usage = usage(counts, self.peer_tokens);
        if let Some((hits, tenant)) = &self.tally {
            hits.count(*tenant, &usage);
        }
        Ok((usage, chunk))
    }

    /// The events of `first`, and of all chunks after it.
    fn reply(self, first: Chunk) -> impl Stream<Item = Result<Event, Status>> {
        let rest = stream::try_unfold(first.finish.is_none().then_some(self), async |job| {
            let Some(mut job) = job else { return Ok::<_, Status>(None) };
            let chunk = job.run.next().await?;
            let job = chunk.finish.is_none().then_some(job);
            Ok(Some((events(chunk), job)))
        });
        events(first).chain(rest.try_flatten())
    }
}

fn events(Chunk { tokens, finish }: Chunk) -> impl Stream<Item = Result<Event, Status>> {
    let finish = finish.map(|reason| Event::Finish(reason.into()));
    stream::iter(tokens.into_iter().map(Event::Token).chain(finish)).map(Ok)
}

/// Fails before a token that breaks the grammar is sent. The whole turn is then worth a retry.
fn follow(guide: &Guide, event: &Event, stop_tokens: &[Token]) -> Result<(), Status> {
    let Event::Token(v1::SampledToken { token, .. }) = event else { return Ok(()) };
    guide.accept(*token, stop_tokens.contains(token)).map_err(|_| {
        Status::unavailable("a reply that vLLM took over has left its schema or its tools")
    })
}

#[tonic::async_trait]
impl DecodeService for Service {
    type DecodeStream = BoxStream<'static, Result<DecodeResponse, Status>>;

    async fn decode(
        &self,
        request: Request<DecodeRequest>,
    ) -> Result<Response<Self::DecodeStream>, Status> {
        let DecodeRequest { job, prefill_address } = request.into_inner();
        let (mut job, service) = (self.check(job)?, self.clone());
        let (guide, stop_tokens) =
            (job.take_guide(&self.grammars).await?, job.message.stop_tokens.clone());
        let events = stream::once(async move {
            let only_warms = job.message.max_tokens == 0;
            let (mut job, prefilled) = service.start(job, &prefill_address).await?;
            let (usage, mut first) = job.first().await?;
            if only_warms {
                first = Chunk { tokens: Vec::new(), finish: Some(FinishReason::Length) };
            }
            let opening = stream::iter([Ok(Event::Prompt(prefilled.unwrap_or(usage)))]);
            Ok::<_, Status>(opening.chain(job.reply(first)))
        });
        let responses = events.try_flatten().map(move |event| {
            let event = event?;
            guide.as_ref().map_or(Ok(()), |guide| follow(guide, &event, &stop_tokens))?;
            Ok(DecodeResponse { event: Some(event) })
        });
        Ok(Response::new(self.intake.accept(responses)?))
    }
}

#[tonic::async_trait]
impl PrefillService for Service {
    type PrefillStream = BoxStream<'static, Result<PrefillResponse, Status>>;

    async fn prefill(
        &self,
        request: Request<PrefillRequest>,
    ) -> Result<Response<Self::PrefillStream>, Status> {
        let (job, service) = (self.check(request.into_inner().job)?.without_reply(), self.clone());
        let events = stream::once(async move {
            let saving = Saving::new(service.exchange.clone(), &job);
            Ok::<_, Status>(saving.follow(service.begin(job).await?))
        });
        let transfer_address = self.exchange.address().to_owned();
        let responses = events.try_flatten().map_ok(move |event| PrefillResponse {
            transfer_address: transfer_address.clone(),
            event: Some(event),
        });
        Ok(Response::new(self.intake.accept(responses)?))
    }
}
