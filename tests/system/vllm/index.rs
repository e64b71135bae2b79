//! What a scheduler learns of the blocks in a worker's HBM.

use std::collections::BTreeSet;

use hearth_cluster::{ClusterSecret, Peers};
use hearth_proto::v1::{
    Tier, WatchBlocksRequest, WatchBlocksResponse, pool_service_client::PoolServiceClient,
};
use tonic::Streaming;

use crate::server::{Server, eventually};

pub struct Index {
    address: String,
    stream: Option<Streaming<WatchBlocksResponse>>,
    fingerprints: BTreeSet<u64>,
}

impl Index {
    pub fn of(worker: &Server) -> Self {
        let address = worker.address("listen").to_owned();
        Self { address, stream: None, fingerprints: BTreeSet::new() }
    }

    pub async fn reaches(&mut self, expected: BTreeSet<u64>) {
        self.until(|held| *held == expected).await;
    }

    pub async fn until(&mut self, is_right: impl Fn(&BTreeSet<u64>) -> bool) {
        let has_come = async || self.advance().await.is_some() && is_right(&self.fingerprints);
        eventually("the index is right", has_come).await;
    }

    /// Applies one message. A stream that has ended is opened again by the next call.
    async fn advance(&mut self) -> Option<()> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => {
                let channel = Peers::new(ClusterSecret::none()).channel(&self.address).unwrap();
                let mut client = PoolServiceClient::new(channel);
                client.watch_blocks(WatchBlocksRequest {}).await.ok()?.into_inner()
            }
        };
        let message = stream.message().await.unwrap()?;
        self.stream = Some(stream);
        if message.reset {
            self.fingerprints.clear();
        }
        for run in message.runs.into_iter().filter(|run| run.tier() == Tier::Hbm) {
            match run.removed {
                true => self.fingerprints.retain(|held| !run.fingerprints.contains(held)),
                false => self.fingerprints.extend(run.fingerprints),
            }
        }
        Some(())
    }
}
