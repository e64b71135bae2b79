//! Passes hints to the pool, brings chains up the tiers before their sessions return, and tells a peer
//! what is known of a chain that it was given.

use std::time::{Duration, Instant};

use hearth_cluster::Peers;
use hearth_kvstore::{BlockId, Hint, Pool, SessionId, Tier, Turn, TurnId, Waiting};
use hearth_proto::{
    Passages, decode_ids, fingerprint,
    v1::{
        self, lifecycle_service_client::LifecycleServiceClient,
        lifecycle_service_server::LifecycleService,
    },
};
use tonic::{Request, Response, Status};

use crate::{Compute, compute};

const INTERVAL: Duration = Duration::from_millis(500);
/// For each tier and interval, so that requests keep most of the disk and the link.
const MOST_PREFETCHES: usize = 4;
const DEADLINE: Duration = Duration::from_secs(1);

/// Lets the worker at `address` rank a chain as this one did. It blocks.
pub fn hand_on(peers: &Peers, address: &str, chain: &[BlockId], waiting: Waiting) {
    let Some(end) = chain.last() else { return };
    let request = v1::AdoptTurnRequest::new(TurnId(fingerprint(end)), chain, waiting);
    let call =
        async { LifecycleServiceClient::new(peers.channel(address)?).adopt_turn(request).await };
    let runtime = tokio::runtime::Handle::current();
    if !matches!(runtime.block_on(async { tokio::time::timeout(DEADLINE, call).await }), Ok(Ok(_)))
    {
        tracing::debug!(address, "a peer missed a hint");
    }
}

#[derive(Clone)]
pub struct Lifecycle {
    pub pool: Pool,
    /// `None` for a store, which prefetches nothing.
    pub engine: Option<Compute>,
    pub passages: Passages,
}

impl Lifecycle {
    pub async fn run(self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let this = self.clone();
            if tokio::task::spawn_blocking(move || this.tend()).await.is_err() {
                return;
            }
        }
    }

    /// Each shard's blocks are a chain, which the pool takes for a turn and a session of its own.
    /// The number is added to their ids.
    fn shards(&self, chain: &[BlockId]) -> Vec<(u64, Vec<BlockId>)> {
        let of_part = |&part| chain.iter().map(|id| id.part(part)).collect();
        (0..).zip(compute::parts(self.engine.as_ref()).iter().map(of_part)).collect()
    }

    fn tend(&self) {
        self.pool.advance(Instant::now());
        let Some(engine) = &self.engine else { return };
        let top = self.pool.usage().first().map(|usage| usage.tier);
        for tier in [Tier::Dram, Tier::Hbm] {
            for _ in 0..MOST_PREFETCHES {
                let Some(chain) = self.pool.worth_prefetching(tier) else { break };
                // Only the engine knows what room it has promised in the tier that it computes in.
                let blocks = match engine {
                    Compute::BuiltIn(engine, _) if Some(tier) == top => engine.prefetch(&chain),
                    _ => self.pool.get(&chain).iter().flatten().count(),
                };
                if blocks < chain.len() {
                    break;
                }
                tracing::debug!(%tier, blocks, "prefetched a chain");
            }
        }
    }
}

#[tonic::async_trait]
impl LifecycleService for Lifecycle {
    async fn begin_turn(
        &self,
        request: Request<v1::BeginTurnRequest>,
    ) -> Result<Response<v1::BeginTurnResponse>, Status> {
        let request = request.get_ref();
        let chain = self.passages.restore_ids(&request.after, &request.block_ids)?.ids;
        for (shard, chain) in self.shards(&chain) {
            let session = request.session.map(|session| SessionId(session.wrapping_add(shard)));
            let id = TurnId(request.turn.wrapping_add(shard));
            let turn = Turn { session, ..request.into() };
            let hint = if request.elsewhere { Hint::Move } else { Hint::Begin };
            self.pool.hint(hint(id, &chain, turn), Instant::now());
        }
        Ok(Response::new(v1::BeginTurnResponse {}))
    }

    async fn end_turn(
        &self,
        request: Request<v1::EndTurnRequest>,
    ) -> Result<Response<v1::EndTurnResponse>, Status> {
        let request = request.get_ref();
        let chain = self.passages.restore_ids(&request.after, &request.block_ids)?.ids;
        let stop = request.stop().into();
        for (shard, chain) in self.shards(&chain) {
            let id = TurnId(request.turn.wrapping_add(shard));
            self.pool.hint(Hint::End(id, &chain, stop), Instant::now());
            for lease in &request.leases {
                let prefix = &chain[..chain.len().min(lease.blocks as usize)];
                self.pool.lease(prefix, Duration::from_secs(lease.seconds.into()), Instant::now());
            }
        }
        tracing::debug!(blocks = chain.len(), ?stop, "heard of a turn's end");
        Ok(Response::new(v1::EndTurnResponse {}))
    }

    async fn adopt_turn(
        &self,
        request: Request<v1::AdoptTurnRequest>,
    ) -> Result<Response<v1::AdoptTurnResponse>, Status> {
        let request = request.get_ref();
        let turn = request.turn.as_ref().ok_or_else(|| Status::invalid_argument("no `turn`"))?;
        let (chain, waiting) = (decode_ids(&turn.block_ids)?, Waiting::from(request));
        self.pool.hint(Hint::Adopt(TurnId(turn.turn), &chain, waiting), Instant::now());
        tracing::debug!(blocks = chain.len(), stop = ?waiting.stop, "adopted a turn");
        Ok(Response::new(v1::AdoptTurnResponse {}))
    }

    async fn release_session(
        &self,
        request: Request<v1::ReleaseSessionRequest>,
    ) -> Result<Response<v1::ReleaseSessionResponse>, Status> {
        for (shard, _) in self.shards(&[]) {
            let session = SessionId(request.get_ref().session.wrapping_add(shard));
            self.pool.hint(Hint::Close(session), Instant::now());
        }
        tracing::debug!("released a session");
        Ok(Response::new(v1::ReleaseSessionResponse {}))
    }
}
