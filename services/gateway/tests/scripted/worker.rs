//! Workers that hand each job to the test, and a scheduler that gives whatever answer the test set.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use futures::{StreamExt, stream, stream::BoxStream};
use hearth_proto::v1::{
    self, decode_response::Event, decode_service_server::DecodeService,
    placement_service_server::PlacementService,
};
use hearth_proto::{Passages, encode_ids};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

pub struct Worker {
    pub address: String,
    pub calls: mpsc::Sender<Call>,
    pub passages: Passages,
    pub keeps_replies_in_place: Arc<AtomicBool>,
}

#[derive(Clone, Default)]
pub struct Scheduler {
    /// Without one it knows of no worker.
    pub answer: Arc<Mutex<Option<Result<v1::PlaceResponse, Status>>>>,
    pub asked: Arc<Mutex<Vec<v1::PlaceRequest>>>,
}

/// One `Decode` call. Dropping it ends the stream.
pub struct Call {
    pub address: String,
    /// With its whole prompt, of which this many tokens were sent.
    pub job: v1::Job,
    pub sent_tokens: usize,
    events: mpsc::Sender<Result<Event, Status>>,
}

impl Call {
    pub fn prompt(&self) -> &v1::Prompt {
        self.job.prompt.as_ref().unwrap()
    }

    pub fn report_usage(&self, cached_tokens: u32) {
        let prompt_tokens = self.prompt().tokens.len() as u32;
        let usage = v1::PromptUsage { prompt_tokens, cached_tokens, ..Default::default() };
        self.send(Ok(Event::Prompt(usage)));
    }

    /// Generates `bytes`, each of which is its own token.
    pub fn write(&self, bytes: impl AsRef<[u8]>) {
        for &byte in bytes.as_ref() {
            self.write_token(byte.into());
        }
    }

    pub fn write_token(&self, token: u32) {
        self.send(Ok(Event::Token(v1::SampledToken { token, ..Default::default() })));
    }

    pub fn finish(self) {
        self.send(Ok(Event::Finish(v1::FinishReason::Length.into())));
    }

    pub fn fail(self, status: Status) {
        self.send(Err(status));
    }

    /// Waits for the gateway to drop the stream.
    pub async fn cancelled(&self) {
        self.events.closed().await;
    }

    fn send(&self, event: Result<Event, Status>) {
        // The gateway may have hung up already.
        let _ = self.events.try_send(event);
    }
}

#[tonic::async_trait]
impl DecodeService for Worker {
    type DecodeStream = BoxStream<'static, Result<v1::DecodeResponse, Status>>;

    async fn decode(
        &self,
        request: Request<v1::DecodeRequest>,
    ) -> Result<Response<Self::DecodeStream>, Status> {
        let (events, mut receiver) = mpsc::channel(256);
        let mut job = request.into_inner().job.unwrap();
        if job.may_stay && self.keeps_replies_in_place.load(Ordering::Relaxed) {
            return Err(Status::unimplemented("as vLLM does"));
        }
        let prompt = job.prompt.as_mut().unwrap();
        let whole = self.passages.restore(&prompt.after, &prompt.block_ids, &prompt.tokens)?;
        self.passages.keep(&whole);
        (prompt.after, prompt.block_ids) = (Vec::new(), encode_ids(&whole.ids));
        let sent_tokens = std::mem::replace(&mut prompt.tokens, whole.tokens).len();
        self.calls
            .try_send(Call { address: self.address.clone(), job, sent_tokens, events })
            .unwrap();
        let responses = stream::poll_fn(move |context| receiver.poll_recv(context))
            .map(|event| Ok(v1::DecodeResponse { event: Some(event?) }));
        Ok(Response::new(responses.boxed()))
    }
}

#[tonic::async_trait]
impl PlacementService for Scheduler {
    async fn place(
        &self,
        request: Request<v1::PlaceRequest>,
    ) -> Result<Response<v1::PlaceResponse>, Status> {
        self.asked.lock().push(request.into_inner());
        let answer = self.answer.lock().clone();
        answer.unwrap_or_else(|| Err(Status::unavailable("no worker"))).map(Response::new)
    }
}
