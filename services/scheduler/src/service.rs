//! The placement service: checks a request, and asks the fleet.

use std::{sync::Arc, time::Instant};

use hearth_kvstore::{BLOCK_TOKENS, BlockId, KeyRoot};
use hearth_proto::{
    Passages,
    v1::{self, PlaceRequest, PlaceResponse, placement_service_server::PlacementService},
};
use tonic::{Request, Response, Status};

use crate::{Fleet, Metrics, Placement, Placer, Refusal};

pub struct Scheduler {
    pub fleet: Arc<Fleet>,
    pub metrics: Metrics,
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
        let now = Instant::now();
        let placed = self.placer.place(&self.fleet, &request, now);
        self.metrics.count(&placed, now.elapsed());
        Ok(Response::new(placed?.into()))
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
