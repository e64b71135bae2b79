//! Runs one turn on as many workers as it takes, and shows it as one worker's stream.
//!
//! A worker that takes over gets the prompt and the tokens so far as its prompt, and the same seed.
//! A token depends only on those and on its position, so none is lost, repeated or changed.

mod placing;

use std::sync::Arc;

use futures::{Stream, stream};
use hearth_kvstore::{BLOCK_TOKENS, KeyRoot, Scope, Splice};
use hearth_proto::v1::{self, FinishReason, decode_response::Event};
use tonic::{Status, Streaming};

use super::{
    Pipeline, Urgency,
    retry::{Reached, Retry},
    trace::Trace,
};
use crate::{
    cache::{BlockIds, Tokens},
    error::{Error, is_broken_connection},
    lifecycle::{Facts, Report},
    routing::{Affinity, Seat},
};

/// What is the same for every attempt at a turn.
pub struct Work {
    pub scope: Scope,
    /// The last of the scope's edits, if it is yet to be made.
    pub splice: Option<Splice>,
    /// The block ids of some prefix of the prompt.
    pub known_blocks: Option<Arc<BlockIds>>,
    pub affinity: Affinity,
    pub sampling: v1::Sampling,
    pub grammar: Option<Arc<str>>,
    pub max_tokens: u32,
    /// The model has answered in this conversation before.
    pub continuing: bool,
    /// Set for a request that the gateway makes itself, such as for a summary.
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
    /// Why a worker would not make the cache edit. It is empty if none has refused.
    edit_refusal: String,
    /// The root of the first worker that accepted the turn.
    key_root: Option<KeyRoot>,
    retry: Retry,
    seat: Option<Seat>,
    /// Tells the workers of the latest attempt how the turn ends.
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
            seat: None,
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
                match self.find_worker_or_stay(true).await? {
                    Some(next) => *attempt = next,
                    None => attempt.is_idle = false,
                }
                continue;
            };
            let status = match message {
                // An event that a newer worker added decodes as none.
                Ok(Some(response)) => match response.event.and_then(|event| self.note(event)) {
                    Some(finish @ Event::Finish(_)) if self.has_outgrown(attempt) => {
                        // The larger one may be busy or gone, and the reply so far still stands.
                        let Ok(next) = self.find_worker().await else { return Ok(finish) };
                        *attempt = next;
                        continue;
                    }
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
        self.seat = None;
        match &mut event {
            // A later worker's prompt is not the client's.
            Event::Prompt(_) if self.has_usage => return None,
            Event::Prompt(usage) => {
                let exact_blocks = self.work.scope.edits.first().map(|edit| edit.depth as usize);
                let read = |blocks| usage.cached_tokens as usize > blocks * BLOCK_TOKENS;
                usage.approximate = usage.carried_tokens > 0 || exact_blocks.is_some_and(read);
                usage.edit_refusal = std::mem::take(&mut self.edit_refusal);
                self.has_usage = true;
                self.work.splice = None;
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

    /// Whether only its worker's size has ended the reply, which can go on at a larger one.
    fn has_outgrown(&self, attempt: &Attempt) -> bool {
        let is_unfinished = self.generated > 0 && self.ending().is_none();
        is_unfinished && self.pipeline.router.is_outgrown(&attempt.address, self.tokens.len())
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
        self.seat = None;
        if is_broken_connection(status) {
            self.pipeline.router.suspect(address);
        }
        self.retry.failed(address, reached, Error::from_peer("worker", status))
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
