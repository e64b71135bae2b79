//! A turn that a worker is running.
//!
//! It ends once: with an outcome if the worker said that it finished, a stop string appeared or it
//! was cancelled, and otherwise with an error. Dropping it stops the worker.

use std::{sync::Arc, time::Instant};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use hearth_proto::v1::{self, FinishReason, decode_response::Event};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tonic::Status;

use super::reply::{Outcome, Reply};
use crate::{error::Error, metrics::Metrics};

pub enum Step {
    Delta(v1::TextDelta),
    /// The last step.
    Ended(Outcome),
}

pub struct Generation {
    events: BoxStream<'static, Result<v1::DecodeResponse, Status>>,
    reply: Reply,
    failure: Option<Error>,
    metrics: Arc<Metrics>,
    _permit: OwnedSemaphorePermit,
}

impl Generation {
    pub(super) fn new(
        events: impl Stream<Item = Result<v1::DecodeResponse, Status>> + Send + 'static,
        reply: Reply,
        metrics: Arc<Metrics>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        Self { events: events.boxed(), reply, failure: None, metrics, _permit: permit }
    }

    /// Waits for the next step. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Step, Error> {
        while !self.reply.has_ended() {
            let event = self.next_event().await.inspect_err(|error| {
                self.failure = Some(error.clone());
            })?;
            if let Some(delta) = self.reply.apply(event, Instant::now()) {
                return Ok(Step::Delta(delta));
            }
        }
        Ok(Step::Ended(self.reply.take_outcome()))
    }

    /// Stops the worker. The remaining steps give any text that was held back, then the outcome.
    pub fn cancel(&mut self) {
        let event = Event::Finish(FinishReason::Cancelled.into());
        self.events = stream::iter([Ok(v1::DecodeResponse { event: Some(event) })]).boxed();
    }

    /// `first`, which was the last step taken, and all that follow. Dropping the stream cancels.
    ///
    /// All turns share one connection to their worker, whose flow control a slow client would use
    /// up. So the steps are read as they come, into a queue with room for a whole window of them.
    pub fn read_ahead(
        mut self,
        first: Step,
        window_tokens: usize,
    ) -> impl Stream<Item = Result<Step, Error>> + use<> {
        let (sender, mut receiver) = mpsc::channel(window_tokens + 1);
        let mut goes_on = matches!(first, Step::Delta(_));
        tokio::spawn(async move {
            while goes_on {
                let step = tokio::select! {
                    step = self.next() => step,
                    () = sender.closed() => return,
                };
                goes_on = matches!(step, Ok(Step::Delta(_)));
                goes_on &= sender.send(step).await.is_ok();
            }
            // The turn is counted before its response ends.
            drop(self);
        });
        stream::iter([Ok(first)]).chain(stream::poll_fn(move |context| receiver.poll_recv(context)))
    }

    async fn next_event(&mut self) -> Result<Event, Error> {
        let broken = || Status::unavailable("its stream ended before the reply did");
        loop {
            let response = self.events.next().await.unwrap_or_else(|| Err(broken()));
            // An event that a newer worker added decodes as none.
            if let Some(event) =
                response.map_err(|status| Error::from_peer("worker", &status))?.event
            {
                return Ok(event);
            }
        }
    }
}

impl Drop for Generation {
    /// Counting here covers the client that hangs up too.
    fn drop(&mut self) {
        let result = self.reply.result();
        self.metrics.count_work(result);
        self.metrics.count_turn(self.failure.as_ref().map_or(Ok(result.finish_reason()), Err));
    }
}
