//! A worker with no engine: a real pool behind the pool service, on a loopback port.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, stream, stream::BoxStream};
use hearth_kvstore::Pool;
use hearth_proto::{
    BlockFeed,
    v1::{WatchBlocksRequest, WatchBlocksResponse, WorkerLoad, pool_service_server::PoolService},
};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

/// Long past any slow start.
const UPTIME: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Worker {
    /// Replacing it is a restart: open streams end.
    pub pool: Arc<Mutex<Pool>>,
    /// Set to lose the next message that has events.
    pub lose_events: Arc<AtomicBool>,
    /// While set, streams stay open and say nothing.
    pub paused: Arc<AtomicBool>,
}

impl Worker {
    pub fn new(pool: Pool) -> Self {
        Self {
            pool: Arc::new(Mutex::new(pool)),
            lose_events: Arc::default(),
            paused: Arc::default(),
        }
    }

    pub fn pool(&self) -> Pool {
        self.pool.lock().clone()
    }
}

#[tonic::async_trait]
impl PoolService for Worker {
    type WatchBlocksStream = BoxStream<'static, Result<WatchBlocksResponse, Status>>;

    async fn watch_blocks(
        &self,
        _: Request<WatchBlocksRequest>,
    ) -> Result<Response<Self::WatchBlocksStream>, Status> {
        let (worker, pool) = (self.clone(), self.pool());
        let (incarnation, mut watch) = (pool.incarnation(), pool.watch());
        let mut feed = BlockFeed::new(incarnation);
        let messages = std::iter::from_fn(move || {
            if worker.paused.load(Ordering::SeqCst) {
                return Some(None);
            }
            let changes = watch.drain();
            let lost =
                !changes.events.is_empty() && worker.lose_events.swap(false, Ordering::SeqCst);
            let message = feed.messages(&changes, WorkerLoad::default(), UPTIME).remove(0);
            (worker.pool().incarnation() == incarnation).then_some((!lost).then_some(message))
        });
        let paced = stream::iter(messages).filter_map(async |message| {
            tokio::time::sleep(Duration::from_millis(5)).await;
            message.map(Ok)
        });
        Ok(Response::new(paced.boxed()))
    }

    async fn trace_block(
        &self,
        _: Request<hearth_proto::v1::TraceBlockRequest>,
    ) -> Result<Response<hearth_proto::v1::TraceBlockResponse>, Status> {
        Err(Status::unimplemented("only gateways ask"))
    }
}
