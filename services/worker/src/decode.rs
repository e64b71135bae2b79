//! The decode service: takes over from a prefill worker, or prefills by itself, and streams tokens.
//!
//! Nothing is sent until the prefill has ended, so a prefill worker that fails costs time and never
//! a token. The first token then leaves ahead of the last blocks: any that do not arrive are
//! computed again, to the same values.

use std::{sync::Arc, time::Instant};

use futures::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use hearth_cluster::Peers;
use hearth_engine::{Engine, Event, Stage};
use hearth_proto::v1::{
    self, DecodeRequest, DecodeResponse, decode_response::Event as Reply,
    decode_service_server::DecodeService,
};
use tonic::{Request, Response, Status};

use crate::{
    hand_off::HandOff,
    job::{self, Job},
    load::Awaiting,
    metrics::Metrics,
    prefill::{Prefiller, Submitted},
};

type Replies = BoxStream<'static, Result<Reply, Status>>;

#[derive(Clone)]
pub struct Decoder {
    pub local: Prefiller,
    pub peers: Peers,
    pub metrics: Arc<Metrics>,
}

#[tonic::async_trait]
impl DecodeService for Decoder {
    type DecodeStream = BoxStream<'static, Result<DecodeResponse, Status>>;

    async fn decode(
        &self,
        request: Request<DecodeRequest>,
    ) -> Result<Response<Self::DecodeStream>, Status> {
        let DecodeRequest { job: message, prefill_address } = request.into_inner();
        let message = message.unwrap_or_default();
        let job = Job::check(&self.local, &message).await?;

        // The response starts before the prefill ends, so that the caller can cancel that too.
        let replies = stream::once(self.clone().start(job, message, prefill_address)).try_flatten();
        let responses = replies.map_ok(|reply| DecodeResponse { event: Some(reply) });
        Ok(Response::new(self.local.intake.accept(responses)?))
    }
}

impl Decoder {
    async fn start(self, job: Job, message: v1::Job, prefiller: String) -> Result<Replies, Status> {
        if !prefiller.is_empty() {
            let awaiting = self.local.load.awaiting(&job.attempt_id, job.request.prompt.len());
            let (exchange, prompt) = (self.local.exchange.clone(), job.prompt(&self.local.engine));
            if exchange.is_some() {
                prefetch(&self.local.engine, &job);
            }
            match HandOff::request(exchange, &self.peers, &prefiller, &prompt, message).await {
                Ok(hand_off) => return Ok(self.take_over(job, hand_off, awaiting)),
                Err(status) => {
                    self.metrics.failed_hand_offs.inc();
                    tracing::warn!(prefiller, %status, "no hand-off; prefilling here");
                }
            }
        }
        Ok(replies(self.local.begin(job, Stage::Whole).await?).boxed())
    }

    fn take_over(self, job: Job, hand_off: HandOff, awaiting: Awaiting) -> Replies {
        let prefilled_at = Instant::now();
        let mut opening = vec![Reply::Prompt(hand_off.usage.clone())];
        opening.extend(hand_off.first_token.clone().map(Reply::Token));
        let rest = stream::once(async move {
            let first_token = hand_off.first_token.as_ref().map(|first| first.token);
            let lease = hand_off.take(&self.local.engine).await;
            self.metrics.hand_off_seconds.observe(prefilled_at.elapsed().as_secs_f64());
            let submitted = self.local.submit(job, Stage::Decode { first_token, lease });
            drop(awaiting);
            submitted.map(replies)
        });
        stream::iter(opening).map(Ok).chain(rest.try_flatten()).boxed()
    }
}

/// Raises what the decoder already has in its slower tiers, while the prompt is computed elsewhere.
fn prefetch(engine: &Engine, job: &Job) {
    let (engine, ids) = (engine.clone(), Arc::clone(&job.request.ids));
    tokio::task::spawn_blocking(move || engine.prefetch(&ids));
}

fn replies(job: Submitted) -> impl Stream<Item = Result<Reply, Status>> {
    stream::unfold(Some(job), |job| async {
        let mut job = job?;
        Some(match job.events.recv().await {
            Some(Event::Prompt(usage)) => (Ok(Reply::Prompt(job.count(usage))), Some(job)),
            Some(Event::Token(sampled)) => (Ok(Reply::Token(job::token(sampled))), Some(job)),
            Some(Event::DeadEnd(cause)) => (Err(job::dead_end(&cause)), None),
            Some(Event::Finished(finish)) => (Ok(Reply::Finish(job::finish(finish).into())), None),
            Some(Event::Progress(_) | Event::HandOff(_)) | None => {
                (Err(job::engine_failed()), None)
            }
        })
    })
}
