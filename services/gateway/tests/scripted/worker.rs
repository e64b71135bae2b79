//! A scheduler and a worker in one, which hands each job to the test.

use futures::{StreamExt, stream, stream::BoxStream};
use hearth_proto::v1::{
    self, decode_response::Event, decode_service_server::DecodeService,
    placement_service_server::PlacementService,
};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

#[derive(Clone)]
pub struct Worker {
    pub address: String,
    pub calls: mpsc::Sender<Call>,
}

/// One `Decode` call. Dropping it ends the stream.
pub struct Call {
    pub job: v1::Job,
    events: mpsc::Sender<Result<Event, Status>>,
}

impl Call {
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
        self.calls.try_send(Call { job: request.into_inner().job.unwrap(), events }).unwrap();
        let responses = stream::poll_fn(move |context| receiver.poll_recv(context))
            .map(|event| Ok(v1::DecodeResponse { event: Some(event?) }));
        Ok(Response::new(responses.boxed()))
    }
}

#[tonic::async_trait]
impl PlacementService for Worker {
    async fn place(
        &self,
        _: Request<v1::PlaceRequest>,
    ) -> Result<Response<v1::PlaceResponse>, Status> {
        if self.calls.is_closed() {
            return Err(Status::unavailable("no worker can decode"));
        }
        let decode_address = self.address.clone();
        Ok(Response::new(v1::PlaceResponse { decode_address, ..Default::default() }))
    }

    async fn get_cluster_usage(
        &self,
        _: Request<v1::GetClusterUsageRequest>,
    ) -> Result<Response<v1::GetClusterUsageResponse>, Status> {
        Err(Status::unavailable("no pool"))
    }
}
