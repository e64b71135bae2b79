//! The gateway's calls to the scheduler. None waits longer than `DEADLINE`.

use std::{sync::Arc, time::Duration};

use hearth_cluster::{PeerChannel, Peers};
use hearth_proto::v1::{self, placement_service_client::PlacementServiceClient};
use tonic::{Response, Status};

use crate::error::Error;

const DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Scheduler {
    peers: Peers,
    address: Arc<str>,
}

impl Scheduler {
    pub fn new(peers: Peers, address: &str) -> Self {
        Self { peers, address: address.into() }
    }

    /// Picks the workers for a prompt.
    pub async fn place(&self, request: v1::PlaceRequest) -> Result<v1::PlaceResponse, Error> {
        answer(async { self.client()?.place(request).await }).await
    }

    /// The pool's capacity and use, summed over the cluster.
    pub async fn pool_usage(&self) -> Result<Vec<v1::TierUsage>, Error> {
        let request = v1::GetClusterUsageRequest {};
        let usage = answer(async { self.client()?.get_cluster_usage(request).await }).await?;
        Ok(usage.tiers)
    }

    fn client(&self) -> Result<PlacementServiceClient<PeerChannel>, Status> {
        self.peers.channel(&self.address).map(PlacementServiceClient::new)
    }
}

async fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Error> {
    tokio::time::timeout(DEADLINE, call)
        .await
        .unwrap_or_else(|_| Err(Status::deadline_exceeded(format!("no answer in {DEADLINE:?}"))))
        .map(Response::into_inner)
        .map_err(|status| Error::from_peer("scheduler", &status))
}
