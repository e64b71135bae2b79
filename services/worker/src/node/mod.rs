//! The node service: what an operator sees of this worker, and what an operator can do to it.

mod hits;
mod sweeper;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hearth_kvstore::{Part, Pool, TenantId};
use hearth_proto::{
    decode_ids, decode_tier, sum_rows,
    v1::{self, node_service_server::NodeService},
};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

pub use self::{hits::Hits, sweeper::Sweeper};
use crate::{Vllm, load::Load};

type Answer<Message> = Result<Response<Message>, Status>;

#[derive(Clone)]
pub struct Node {
    pub pool: Pool,
    /// Its own cache counts as the tier HBM.
    pub vllm: Option<Vllm>,
    /// The objects that make up each block.
    pub parts: Arc<[Part]>,
    pub load: Load,
    pub hits: Hits,
    pub sweeper: Sweeper,
    pub started: Instant,
    /// `None` if it shares its pool with every other worker, and so has nobody to drain to.
    pub drain: Option<DrainSignals>,
}

/// Between the operator and the worker's process, which owns its registration.
#[derive(Clone, Default)]
pub struct DrainSignals {
    pub asked: CancellationToken,
    pub done: CancellationToken,
}

impl Node {
    pub fn report(&self) -> v1::GetReportResponse {
        let of_pool = v1::GetReportResponse::from(self.pool.report());
        let in_vllm = self.vllm.iter().map(|vllm| vllm.usage().into());
        v1::GetReportResponse {
            tiers: in_vllm.chain(of_pool.tiers).collect(),
            incarnation: self.pool.incarnation(),
            uptime_ms: self.started.elapsed().as_millis() as u64,
            tenants: sum_rows(of_pool.tenants.into_iter().chain(self.hits.rows())),
            load: Some(self.load.reports().next()).filter(|load| load.rates.is_some()),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ..of_pool
        }
    }
}

#[tonic::async_trait]
impl NodeService for Node {
    async fn get_report(&self, _: Request<v1::GetReportRequest>) -> Answer<v1::GetReportResponse> {
        let mut report = self.report();
        report.evictions.retain(|evictions| evictions.blocks > 0);
        Ok(Response::new(report))
    }

    async fn limit_tenant(
        &self,
        request: Request<v1::LimitTenantRequest>,
    ) -> Answer<v1::LimitTenantResponse> {
        let (request, pool) = (request.into_inner(), self.pool.clone());
        let tenant = TenantId(request.tenant_id);
        let limited = spawn_blocking(move || {
            request.leased_bytes.into_iter().for_each(|most| pool.limit_leases(tenant, most));
            for limit in request.tiers {
                pool.limit_bytes(tenant, decode_tier(limit.tier)?, limit.used_bytes);
            }
            Ok(Response::new(v1::LimitTenantResponse {}))
        });
        limited.await.map_err(|error| Status::internal(error.to_string()))?
    }

    async fn lease_chain(
        &self,
        request: Request<v1::LeaseChainRequest>,
    ) -> Answer<v1::LeaseChainResponse> {
        if !self.pool.takes_leases() {
            return Err(Status::failed_precondition(
                "under `--eviction lru` nothing can be pinned",
            ));
        }
        let (request, pool) = (request.get_ref(), &self.pool);
        let chain = decode_ids(&request.block_ids)?;
        let held = pool.locate(&chain).iter().take_while(|tier| tier.is_some()).count();
        let response = v1::LeaseChainResponse {
            held_blocks: held as u32,
            leased_blocks: pool.leased_blocks(&chain) as u32,
            block_bytes: (pool.block_bytes().unwrap_or(0) * self.parts.len()) as u64,
        };
        for part in self.parts.iter() {
            let chain: Vec<_> = chain.iter().map(|id| id.part(*part)).collect();
            match request.seconds.into() {
                _ if request.is_trial => {}
                0 => pool.end_leases(&chain),
                seconds => pool.lease(&chain[..held], Duration::from_secs(seconds), Instant::now()),
            }
        }
        Ok(Response::new(response))
    }

    async fn apply_purge(
        &self,
        request: Request<v1::ApplyPurgeRequest>,
    ) -> Answer<v1::ApplyPurgeResponse> {
        let purge = request.into_inner().purge;
        self.sweeper.apply(purge.ok_or_else(|| Status::invalid_argument("no `purge`"))?).await?;
        Ok(Response::new(v1::ApplyPurgeResponse {}))
    }

    async fn drain_node(&self, _: Request<v1::DrainNodeRequest>) -> Answer<v1::DrainNodeResponse> {
        let message = "the workers of `hearth up` share one process and one pool: stop it instead";
        let drain = self.drain.as_ref().ok_or_else(|| Status::failed_precondition(message))?;
        drain.asked.cancel();
        drain.done.cancelled().await;
        Ok(Response::new(v1::DrainNodeResponse {}))
    }
}
