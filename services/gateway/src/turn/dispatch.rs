//! Runs one turn on as many workers as it takes, and shows it as one worker's stream.
//!
//! A worker that takes over gets the prompt and the tokens so far as its prompt, and the same seed.
//! A token depends only on those and on its position, so none is lost, repeated or changed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{Stream, stream};
use hearth_kvstore::{BLOCK_TOKENS, KeyRoot, Scope, Splice};
use hearth_proto::abridged;
use hearth_proto::v1::{
    self, FinishReason, decode_response::Event, decode_service_client::DecodeServiceClient,
};
use tonic::{Code, Status, Streaming};

use super::{
    Pipeline, Urgency,
    retry::{Reached, Retry},
    trace::Trace,
};
use crate::{
    blocking,
    cache::{BlockIds, Tokens},
    error::{Error, is_broken_connection},
    lifecycle::{Facts, Placed, Report},
    routing::{Abridgeable, Affinity, Candidate, Needs},
};

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// What is the same for every attempt at a turn.
pub struct Work {
    pub scope: Scope,
    /// The last of the scope's edits, if it is yet to be made.
    pub splice: Option<Splice>,
    /// Of some prefix of the prompt.
    pub known_blocks: Option<Arc<BlockIds>>,
    pub affinity: Affinity,
    pub sampling: v1::Sampling,
    pub grammar: Option<Arc<str>>,
    pub max_tokens: u32,
    pub continuing: bool,
    pub aside: Option<Urgency>,
    pub facts: Facts,
}

pub struct Dispatch {
    pipeline: Arc<Pipeline>,
    work: Work,
    /// The prompt, and then the reply so far.
    tokens: Tokens,
    /// How many leading blocks an earlier turn has sent, and so need not be sent again.
    seen_blocks: usize,
    generated: u32,
    has_usage: bool,
    edit_refusal: String,
    /// The root of the first worker that accepted the turn.
    key_root: Option<KeyRoot>,
    retry: Retry,
    /// For the workers of the latest attempt.
    report: Option<Report>,
    trace: Trace,
}

/// A worker that has accepted the turn.
struct Attempt {
    address: String,
    events: Streaming<v1::DecodeResponse>,
    is_idle: bool,
}

impl Dispatch {
    pub fn new(pipeline: Arc<Pipeline>, work: Work, tokens: Tokens) -> Self {
        let retry = Retry::default();
        Self {
            pipeline,
            work,
            tokens,
            seen_blocks: 0,
            generated: 0,
            has_usage: false,
            edit_refusal: String::new(),
            key_root: None,
            retry,
            report: None,
            trace: Trace::default(),
        }
    }

    pub fn trace(&self) -> Trace {
        self.trace.clone()
    }

    /// Returns once a worker has accepted the turn. The events end with a finish or an error, and
    /// dropping them stops the worker.
    pub async fn start(mut self) -> Result<impl Stream<Item = Result<Event, Error>>, Error> {
        let attempt = self.find_worker().await?;
        Ok(stream::unfold((self, attempt), |(mut this, mut attempt)| async move {
            Some((this.next_event(&mut attempt).await, (this, attempt)))
        }))
    }

    /// Asks where the turn would go, and runs nothing.
    pub async fn held_share(mut self) -> Result<Option<f64>, Error> {
        let router = Arc::clone(&self.pipeline.router);
        let candidate = router.candidate(&self.needs()).ok_or_else(|| router.no_worker())?;
        let blocks = self.derive_blocks(candidate.key_root).await?;
        let request = v1::PlaceRequest {
            prompt_tokens: self.tokens.len() as u32,
            key_root: candidate.key_root.as_bytes().to_vec(),
            continuing: true,
            idle: true,
            ..Default::default()
        };
        let chain = Abridgeable { ids: &blocks.ids, seen_blocks: 0 };
        let placed = router.place(request, chain, self.work.affinity, candidate).await?;
        let fetched = placed.holders.iter().map(|holder| holder.blocks);
        let held_blocks = fetched.fold(placed.matched_blocks, u32::max);
        let share = f64::from(held_blocks) / blocks.ids.len().max(1) as f64;
        Ok((placed.predicted_ttft_seconds > 0.0).then_some(share))
    }

    fn needs(&self) -> Needs<'_> {
        Needs {
            affinity: self.work.affinity,
            prompt_tokens: self.tokens.len(),
            key_root: self.key_root,
            avoid: self.retry.avoid(),
        }
    }

    async fn next_event(&mut self, attempt: &mut Attempt) -> Result<Event, Error> {
        loop {
            let message = match self.work.aside.as_ref().filter(|_| attempt.is_idle) {
                Some(urgency) => urgency.while_idle(attempt.events.message()).await,
                None => Some(attempt.events.message().await),
            };
            let Some(message) = message else {
                if let Some(reason) = self.ending() {
                    return Ok(Event::Finish(reason.into()));
                }
                // Somebody waits for it now, so it goes on as after a lost worker.
                *attempt = self.find_worker().await?;
                continue;
            };
            let status = match message {
                // An event that a newer worker added decodes as none.
                Ok(Some(response)) => match response.event.and_then(|event| self.note(event)) {
                    Some(event) => return Ok(event),
                    None => continue,
                },
                Ok(None) => Status::unavailable("its stream ended before the reply did"),
                Err(status) => status,
            };
            if let Some(reason) = self.ending() {
                return Ok(Event::Finish(reason.into()));
            }
            tracing::warn!(attempt.address, cause = status.message(), "a turn lost its worker");
            match self.take_over(&attempt.address, &status).await {
                Ok(next) => *attempt = next,
                // The reply has filled all the room that any worker has.
                Err(Error::TooLong(_)) if self.generated > 0 => {
                    return Ok(Event::Finish(FinishReason::Length.into()));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Takes note of an event, and returns it if it is news.
    fn note(&mut self, mut event: Event) -> Option<Event> {
        match &mut event {
            // A later worker's prompt is not the client's.
            Event::Prompt(_) if self.has_usage => return None,
            Event::Prompt(usage) => {
                let exact_blocks = self.work.scope.edits.first().map(|edit| edit.depth as usize);
                let read = |blocks| usage.cached_tokens as usize > blocks * BLOCK_TOKENS;
                usage.approximate = usage.carried_tokens > 0 || exact_blocks.is_some_and(read);
                usage.edit_refusal = std::mem::take(&mut self.edit_refusal);
                (self.has_usage, self.work.splice) = (true, None);
            }
            Event::Token(sampled) => {
                self.tokens.added.push(sampled.token);
                self.generated += 1;
                self.retry.progressed();
            }
            Event::Finish(_) => {}
        }
        Some(event)
    }

    /// How the reply ends, if its last token has come already.
    fn ending(&self) -> Option<FinishReason> {
        let last = self.tokens.added.last().filter(|_| self.generated > 0)?;
        if self.pipeline.renderer.stop_tokens().contains(last) {
            return Some(FinishReason::Stop);
        }
        (self.generated >= self.work.max_tokens).then_some(FinishReason::Length)
    }

    async fn take_over(&mut self, address: &str, status: &Status) -> Result<Attempt, Error> {
        self.fail(address, Reached::Stream, status)?;
        let attempt = self.find_worker().await?;
        self.pipeline.metrics.count_failover();
        Ok(attempt)
    }

    fn fail(&mut self, address: &str, reached: Reached, status: &Status) -> Result<(), Error> {
        if is_broken_connection(status) {
            self.pipeline.router.suspect(address);
        }
        self.retry.failed(address, reached, Error::from_peer("worker", status))
    }

    async fn find_worker(&mut self) -> Result<Attempt, Error> {
        loop {
            let Some(candidate) = self.pipeline.router.candidate(&self.needs()) else {
                self.retry.found_nobody(self.pipeline.router.no_worker(), Instant::now())?;
                tokio::time::sleep(LOOK_AGAIN_AFTER).await;
                continue;
            };
            let key_root = candidate.key_root;
            let blocks = self.derive_blocks(key_root).await?;
            let (address, request) = self.place(candidate, &blocks).await?;
            let is_idle = request.job.as_ref().is_some_and(|job| job.idle);
            let placed = Placed::new(Arc::clone(&blocks), self.tokens.len(), &address, &request);
            self.trace.set_placement(&address, &request, Arc::clone(&blocks));
            match self.call(&address, &request, &blocks).await {
                Ok(events) => {
                    self.key_root.get_or_insert(key_root);
                    // The pool would take the gateway's own request for the session's next turn.
                    if self.work.aside.is_none() {
                        self.report = Some(self.pipeline.lifecycle.begin(placed, self.work.facts));
                    }
                    return Ok(Attempt { address, events, is_idle });
                }
                Err(status) if status.code() == Code::Unimplemented && self.is_edited() => {
                    (self.work.scope.edits, self.work.splice) = (Vec::new(), None);
                    self.edit_refusal = status.message().to_owned();
                }
                Err(status) => self.fail(&address, Reached::Call, &status)?,
            }
        }
    }

    fn is_edited(&self) -> bool {
        !self.work.scope.edits.is_empty()
    }

    /// Hashes only the blocks that are not known yet.
    async fn derive_blocks(&mut self, root: KeyRoot) -> Result<Arc<BlockIds>, Error> {
        let known = self.work.known_blocks.take();
        let known =
            known.filter(|known| known.root == root && known.scope.has_same_ids(&self.work.scope));
        let mut blocks = known
            .map_or_else(|| BlockIds::new(root, self.work.scope.clone()), Arc::unwrap_or_clone);
        blocks.scope.writer = self.work.scope.writer;
        self.seen_blocks = blocks.ids.len();
        let rest = self.tokens.copy_from(blocks.tokens());
        let blocks = blocking::run_if_large(size_of_val(rest.as_slice()), move || {
            blocks.extend(&rest);
            Ok(Arc::new(blocks))
        });
        Ok(Arc::clone(self.work.known_blocks.insert(blocks.await?)))
    }

    /// The decode worker's address, and what to send it with the prompt.
    async fn place(
        &self,
        candidate: Candidate,
        blocks: &BlockIds,
    ) -> Result<(String, v1::DecodeRequest), Error> {
        let Work { affinity, sampling, continuing, .. } = self.work;
        let (key_root, prompt_tokens) = (candidate.key_root, self.tokens.len() as u32);
        let room_tokens = (candidate.window_tokens - self.tokens.len()) as u32;
        let max_tokens = (self.work.max_tokens - self.generated).min(room_tokens);
        let idle = self.work.aside.as_ref().is_some_and(Urgency::is_idle);
        let attempt_id = uuid::Uuid::new_v4().to_string();

        let mut request = v1::PlaceRequest {
            prompt_tokens,
            key_root: key_root.as_bytes().to_vec(),
            tenant: blocks.scope.tenant.clone(),
            attempt_id: attempt_id.clone(),
            max_tokens,
            continuing,
            resuming: self.retry.is_resuming(),
            avoid: self.retry.avoid().to_vec(),
            idle,
            ..Default::default()
        };
        let mut chain = Abridgeable { ids: &blocks.ids, seen_blocks: self.seen_blocks };
        // Only a worker that holds the source can make an edit, so it is placed as a turn of that.
        if let Some(splice) = &self.work.splice {
            chain = Abridgeable { ids: splice.source(), seen_blocks: 0 };
            request.prompt_tokens = (chain.ids.len() * BLOCK_TOKENS + 1) as u32;
        }
        let v1::PlaceResponse { decode_address, mut prefill_address, holders, .. } =
            self.pipeline.router.place(request, chain, affinity, candidate).await?;
        if self.work.splice.is_some() {
            prefill_address.clear();
        }
        tracing::debug!(
            attempt_id,
            prompt_tokens,
            decode_address,
            prefill_address,
            "placed a turn"
        );
        let job = v1::Job {
            attempt_id,
            prompt: None,
            sampling: Some(sampling),
            max_tokens,
            stop_tokens: self.pipeline.renderer.stop_tokens().to_vec(),
            holders,
            continuing: continuing || self.retry.is_resuming(),
            grammar: self.work.grammar.as_deref().unwrap_or_default().to_owned(),
            generated_tokens: self.generated,
            idle,
            splice: self.work.splice.as_ref().map(v1::Splice::from),
        };
        Ok((decode_address, v1::DecodeRequest { job: Some(job), prefill_address }))
    }

    async fn call(
        &self,
        address: &str,
        request: &v1::DecodeRequest,
        BlockIds { root, scope, ids }: &BlockIds,
    ) -> Result<Streaming<v1::DecodeResponse>, Status> {
        let worker = DecodeServiceClient::new(self.pipeline.peers.channel(address)?);
        let events = abridged(self.seen_blocks, |skipped| {
            let (mut worker, mut request) = (worker.clone(), request.clone());
            let rest = self.tokens.copy_from(skipped * BLOCK_TOKENS);
            request.job.get_or_insert_default().prompt =
                Some(v1::Prompt::without(skipped, *root, scope, ids, rest));
            async move { worker.decode(request).await }
        });
        Ok(events.await?.into_inner())
    }
}

/// However the turn ends: by itself, at a stop string, cancelled, or with its client gone.
impl Drop for Dispatch {
    fn drop(&mut self) {
        if let Some(report) = self.report.take() {
            report.end(self.tokens.clone(), self.trace.ending());
        }
    }
}
