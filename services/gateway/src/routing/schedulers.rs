//! The gateway's calls to the scheduler replicas.
//!
//! Any replica can place any prompt. Prompts that begin alike go to the same replica, so that it
//! sees forks arrive together.

use std::{cmp::Reverse, time::Duration};

use hearth_cluster::{PeerChannel, Peers};
use hearth_kvstore::BlockId;
use hearth_proto::{
    abridge, abridged,
    v1::{self, placement_service_client::PlacementServiceClient},
};
use tokio::sync::watch;
use tonic::{Code, Response, Status};

use super::{Affinity, suspects::Suspects};
use crate::error::{Error, is_broken_connection};

/// Placing takes microseconds, so a replica that needs this long is not working.
const PLACE_DEADLINE: Duration = Duration::from_secs(1);

/// A prompt's block ids, and how many leading ones a scheduler has probably seen.
#[derive(Clone, Copy)]
pub struct Abridgeable<'a> {
    pub ids: &'a [BlockId],
    pub seen_blocks: usize,
}

pub struct Schedulers {
    addresses: watch::Receiver<Vec<String>>,
    peers: Peers,
    suspects: Suspects,
}

impl Schedulers {
    pub fn new(addresses: watch::Receiver<Vec<String>>, peers: Peers, suspects: Suspects) -> Self {
        Self { addresses, peers, suspects }
    }

    /// `None` if no replica has a place to offer. An error is a replica's refusal for load.
    pub async fn place(
        &self,
        request: &v1::PlaceRequest,
        chain: Abridgeable<'_>,
        affinity: Affinity,
    ) -> Result<Option<v1::PlaceResponse>, Error> {
        let place = |client: PlacementServiceClient<PeerChannel>| {
            abridged(chain.seen_blocks, move |skipped| {
                let (mut client, (after, block_ids)) =
                    (client.clone(), abridge(chain.ids, skipped));
                let request = v1::PlaceRequest { after, block_ids, ..request.clone() };
                async move { client.place(request).await }
            })
        };
        let affinity = chain.ids.first().map_or(affinity, Affinity::of_first_block);
        match self.ask(affinity, place).await {
            Ok(placed) => Ok(Some(placed)),
            Err(status) if status.code() == Code::ResourceExhausted => {
                Err(Error::from_peer("scheduler", &status))
            }
            Err(status) => {
                tracing::debug!(cause = status.message(), "no scheduler placed a turn");
                Ok(None)
            }
        }
    }

    /// Tries the replicas in `affinity`'s order, until one succeeds or refuses for load.
    async fn ask<T, Call: Future<Output = Result<Response<T>, Status>>>(
        &self,
        affinity: Affinity,
        call: impl Fn(PlacementServiceClient<PeerChannel>) -> Call,
    ) -> Result<T, Status> {
        let mut addresses = self.addresses.borrow().clone();
        addresses.sort_by_key(|address| Reverse(affinity.rank(address)));
        let mut failure = Status::unavailable("no replica answers");
        for address in addresses {
            if self.suspects.contains(&address) {
                continue;
            }
            let client = PlacementServiceClient::new(self.peers.channel(&address)?);
            match tokio::time::timeout(PLACE_DEADLINE, call(client)).await {
                Ok(Ok(answer)) => return Ok(answer.into_inner()),
                Ok(Err(status)) if status.code() == Code::ResourceExhausted => return Err(status),
                Ok(Err(status)) if !is_broken_connection(&status) => failure = status,
                _ => self.suspects.add(&address),
            }
        }
        Err(failure)
    }
}
