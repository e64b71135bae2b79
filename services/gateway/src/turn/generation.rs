//! A turn that a worker is running.
//!
//! It ends once: with an outcome if the worker said that it finished, a stop string appeared or it
//! was cancelled, and otherwise with an error. Dropping it stops the worker.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use hearth_kvstore::Owner;
use hearth_proto::v1::{self, FinishReason};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time::timeout,
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Outcome, ResponseId, Start, Step, StopReason, reply::Reply, trace::Trace};
use crate::{cache::Visit, error::Error, metrics::Metrics};

/// Well within the idle limits of clients and of proxies.
pub const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// One token may end a call and start another.
const STEPS_PER_TOKEN: usize = 8;

pub enum Progress {
    Started(Start),
    Token(v1::SampledToken),
    Finished(FinishReason),
}

pub struct Generation {
    events: BoxStream<'static, Result<Progress, Error>>,
    reply: Reply,
    visit: Arc<Visit>,
    trace: Trace,
    ready: VecDeque<Step>,
    start: Option<Start>,
    ending: Option<Result<FinishReason, Error>>,
    metrics: Arc<Metrics>,
    /// Its place among the gateway's running turns.
    _place: (OwnedSemaphorePermit, Option<TaskTrackerToken>),
}

impl Generation {
    pub(super) fn new(
        events: impl Stream<Item = Result<Progress, Error>> + Send + 'static,
        reply: Reply,
        visit: Arc<Visit>,
        trace: Trace,
        metrics: Arc<Metrics>,
        place: (OwnedSemaphorePermit, Option<TaskTrackerToken>),
    ) -> Self {
        Self {
            events: events.boxed(),
            reply,
            visit,
            trace,
            ready: VecDeque::new(),
            start: None,
            ending: None,
            metrics,
            _place: place,
        }
    }

    pub fn id(&self) -> ResponseId {
        self.visit.id
    }

    /// Whose purge removes what the turn leaves behind.
    pub fn owner(&self) -> Owner {
        self.visit.owner
    }

    pub fn window_tokens(&self) -> u32 {
        self.visit.caching.view.window_tokens
    }

    /// Waits for the next step. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Step, Error> {
        loop {
            if let Some(step) = self.ready.pop_front() {
                return Ok(step);
            }
            let event = self.events.next().await.unwrap_or_else(|| {
                Err(Error::Internal("a turn's events ended before its reply".to_owned()))
            });
            let progress = event.inspect_err(|error| {
                self.ending.get_or_insert_with(|| Err(error.clone()));
            })?;
            self.apply(progress);
        }
    }

    /// Stops the worker. The remaining steps give any text that was held back, then the outcome.
    pub fn cancel(&mut self) {
        self.events = stream::iter([Ok(Progress::Finished(FinishReason::Cancelled))]).boxed();
    }

    /// Skips the steps.
    pub async fn finish(mut self) -> Result<Outcome, Error> {
        let mut logprobs = Vec::new();
        loop {
            match self.next().await? {
                Step::Text(delta) => logprobs.extend(delta.logprobs),
                Step::Ended(outcome) => return Ok(Outcome { logprobs, ..outcome }),
                _ => {}
            }
        }
    }

    /// All the steps, and keep-alives between them. It fails if the turn does so soon, while a
    /// response can still get a proper status. Dropping the stream cancels.
    ///
    /// All turns share one connection to their worker, whose flow control a slow client would use
    /// up. So the steps are read as they come, into a queue with room for all of them.
    pub async fn stream(
        mut self,
    ) -> Result<impl Stream<Item = Result<Step, Error>> + Send + use<>, Error> {
        let first = timeout(KEEP_ALIVE, self.next()).await.unwrap_or(Ok(Step::KeepAlive))?;
        let most_steps = STEPS_PER_TOKEN * (self.reply.max_tokens as usize + 1);
        let (sender, receiver) = mpsc::channel(most_steps);
        tokio::spawn(async move {
            loop {
                let step = tokio::select! {
                    step = self.next() => step,
                    () = sender.closed() => return,
                };
                if matches!(step, Ok(Step::Ended(_)) | Err(_)) {
                    // The turn is counted before its response ends.
                    drop(self);
                    return drop(sender.send(step).await);
                }
                drop(sender.send(step).await);
            }
        });
        let rest = stream::unfold(receiver, async |mut receiver| {
            let step = timeout(KEEP_ALIVE, receiver.recv()).await;
            Some((step.unwrap_or(Some(Ok(Step::KeepAlive)))?, receiver))
        });
        Ok(stream::iter([Ok(first)]).chain(rest))
    }

    fn apply(&mut self, progress: Progress) {
        match progress {
            Progress::Started(start) => {
                self.trace.set_leases(self.visit.leases(), self.visit.received);
                self.begin(start);
            }
            Progress::Token(sampled) => {
                self.begin(Start::default());
                self.reply.push(&sampled, Instant::now(), &mut self.ready);
                if self.reply.has_met_stop_string() {
                    self.end(FinishReason::Stop);
                }
            }
            Progress::Finished(reason) => self.end(reason),
        }
    }

    /// The first call counts, and makes sure that no step comes before it.
    fn begin(&mut self, start: Start) -> &Start {
        self.start.get_or_insert_with(|| {
            if self.visit.caching.aside.is_none() {
                self.metrics.count_prompt(&self.visit.tenant, &start);
                self.metrics.count_compactions(&self.visit.caching.view.compactions);
            }
            self.ready.push_back(Step::Started(start.clone()));
            start
        })
    }

    fn end(&mut self, reason: FinishReason) {
        let Start { usage, diagnosis } = self.begin(Start::default()).clone();
        let (message, stop) = self.reply.end(reason, &mut self.ready);
        self.visit.end(&message);
        self.trace.set_stop(match stop {
            StopReason::ToolUse => v1::TurnStop::ToolUse,
            StopReason::EndTurn => v1::TurnStop::EndTurn,
            _ => v1::TurnStop::Unspecified,
        });
        self.events = stream::empty().boxed();
        self.ending = Some(Ok(stop.finish_reason()));
        let Reply { output_tokens, thinking_tokens, ttft_ms, .. } = self.reply;
        self.ready.push_back(Step::Ended(Outcome {
            id: self.id(),
            message,
            stop,
            usage,
            diagnosis,
            output_tokens,
            thinking_tokens,
            ttft_ms,
            logprobs: Vec::new(),
        }));
    }
}

impl Drop for Generation {
    /// Counting here covers the client that hangs up too.
    fn drop(&mut self) {
        if self.visit.caching.aside.is_some() {
            let usage = self.start.take().unwrap_or_default().usage;
            return self.metrics.count_aside(&usage, self.reply.output_tokens);
        }
        self.metrics.count_reply(self.reply.output_tokens, self.reply.ttft_ms, self.visit.received);
        let ending = self.ending.take().unwrap_or(Ok(FinishReason::Cancelled));
        self.metrics.count_turn(ending.as_ref().copied());
    }
}
