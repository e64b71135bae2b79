//! The placement service: checks a request, and asks the fleet or its workers.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use hearth_cluster::Peers;
use hearth_kvstore::{BLOCK_TOKENS, BlockId, KeyRoot};
use hearth_proto::{
    Passages,
    v1::{
        self, GetClusterUsageRequest, GetClusterUsageResponse, GetUsageRequest, GetUsageResponse,
        PlaceRequest, PlaceResponse, TierUsage, placement_service_server::PlacementService,
        pool_service_client::PoolServiceClient,
    },
};
use tonic::{Request, Response, Status};

use crate::{Fleet, Placement, Placer, Refusal};

const USAGE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Scheduler {
    pub fleet: Arc<Fleet>,
    pub peers: Peers,
    pub placer: Placer,
    pub passages: Passages,
}

#[tonic::async_trait]
impl PlacementService for Scheduler {
    async fn place(
        &self,
        request: Request<PlaceRequest>,
    ) -> Result<Response<PlaceResponse>, Status> {
        let asked = request.into_inner();
        let prompt = self.passages.restore_ids(&asked.after, &asked.block_ids)?;
        let request = checked(&asked, &prompt.ids)?;
        self.passages.keep(&prompt);
        let placement = self.placer.place(&self.fleet, &request, Instant::now())?;
        Ok(Response::new(placement.into()))
    }

    /// Leaves out the workers that do not answer, and fails only if none does.
    async fn get_cluster_usage(
        &self,
        _: Request<GetClusterUsageRequest>,
    ) -> Result<Response<GetClusterUsageResponse>, Status> {
        let addresses = self.fleet.addresses();
        let answers = join_all(addresses.iter().map(|address| self.usage(address))).await;
        let mut pools = HashMap::new();
        for (address, answer) in addresses.iter().zip(answers) {
            match answer {
                Ok(usage) => drop(pools.insert(usage.incarnation, usage.tiers)),
                Err(status) => {
                    tracing::warn!(address, %status, "a worker did not report its usage")
                }
            }
        }
        if pools.is_empty() && !addresses.is_empty() {
            return Err(Status::unavailable("no worker reported its usage"));
        }
        let tiers = sum_by_tier(pools.into_values().flatten());
        Ok(Response::new(GetClusterUsageResponse { tiers }))
    }
}

impl Scheduler {
    async fn usage(&self, address: &str) -> Result<GetUsageResponse, Status> {
        let mut client = PoolServiceClient::new(self.peers.channel(address)?);
        let answer =
            tokio::time::timeout(USAGE_TIMEOUT, client.get_usage(GetUsageRequest {})).await;
        Ok(answer.map_err(|_| Status::deadline_exceeded("no answer"))??.into_inner())
    }
}

fn checked<'a>(
    asked: &'a PlaceRequest,
    blocks: &'a [BlockId],
) -> Result<crate::Request<'a>, Status> {
    if blocks.len() > asked.prompt_tokens as usize / BLOCK_TOKENS {
        let message = format!("{} tokens do not fill {} blocks", asked.prompt_tokens, blocks.len());
        return Err(Status::invalid_argument(message));
    }
    let key_root = match asked.key_root[..].try_into() {
        Ok(bytes) => Some(KeyRoot::from_bytes(bytes)),
        Err(_) if asked.key_root.is_empty() => None,
        Err(_) => return Err(Status::invalid_argument("a key root has 32 bytes")),
    };
    Ok(crate::Request {
        max_tokens: asked.max_tokens.into(),
        key_root,
        tenant: &asked.tenant,
        attempt_id: &asked.attempt_id,
        continuing: asked.continuing,
        resuming: asked.resuming,
        idle: asked.idle,
        avoid: &asked.avoid,
        ..crate::Request::new(blocks, asked.prompt_tokens.into())
    })
}

impl From<Placement> for PlaceResponse {
    fn from(placement: Placement) -> Self {
        let holders = placement.holders.into_iter().map(|holder| v1::Holder {
            transfer_address: holder.transfer_address,
            blocks: holder.blocks as u32,
        });
        Self {
            decode_address: placement.decoder,
            prefill_address: placement.prefiller.unwrap_or_default(),
            matched_blocks: placement.matched_blocks as u32,
            holders: holders.collect(),
            predicted_ttft_seconds: placement.ttft.as_secs_f64(),
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let Refusal::Overload(overload) = refusal else {
            return Self::unavailable(refusal.to_string());
        };
        let mut status = Self::resource_exhausted(overload.to_string());
        let seconds = overload.retry_after.as_secs_f64().ceil() as u64;
        status.metadata_mut().insert("retry-after", seconds.into());
        status
    }
}

/// Fastest tier first.
fn sum_by_tier(parts: impl Iterator<Item = TierUsage>) -> Vec<TierUsage> {
    let mut sums = BTreeMap::new();
    for part in parts {
        let sum =
            sums.entry(part.tier).or_insert(TierUsage { tier: part.tier, ..Default::default() });
        sum.capacity_bytes = sum.capacity_bytes.saturating_add(part.capacity_bytes);
        sum.used_bytes = sum.used_bytes.saturating_add(part.used_bytes);
        sum.pinned_bytes = sum.pinned_bytes.saturating_add(part.pinned_bytes);
    }
    sums.into_values().collect()
}
