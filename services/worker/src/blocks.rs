//! The pool service: tells schedulers which blocks this worker holds, and how busy it is.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream, stream::BoxStream};
use hearth_kvstore::{Departure, Pool};
use hearth_proto::{
    BlockFeed, HEARTBEAT, decode_ids,
    v1::{
        self, TraceBlockRequest, TraceBlockResponse, WatchBlocksRequest, WatchBlocksResponse,
        WorkerLoad, pool_service_server::PoolService,
    },
};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::{
    Vllm,
    load::{Load, Reports},
    watch::Watch,
};

/// Changes are gathered for this long: a scheduler needs them by the next turn, not the next token.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);
/// A job that begins or ends is reported sooner, though never more often than this.
const LEAST_INTERVAL: Duration = Duration::from_millis(10);
/// With no work running, blocks still come from peers and go to disk.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

pub struct Blocks {
    pub pool: Pool,
    /// Its own cache counts as the tier HBM.
    pub vllm: Option<Vllm>,
    pub load: Load,
    pub started: Instant,
    pub shutdown: CancellationToken,
}

/// One scheduler's stream.
struct Feed {
    watch: Watch,
    reports: Reports,
    started: Instant,
    numbering: BlockFeed,
    /// The last report that was sent, and when.
    sent: Option<(WorkerLoad, Instant)>,
    busy: bool,
}

#[tonic::async_trait]
impl PoolService for Blocks {
    type WatchBlocksStream = BoxStream<'static, Result<WatchBlocksResponse, Status>>;

    async fn watch_blocks(
        &self,
        _: Request<WatchBlocksRequest>,
    ) -> Result<Response<Self::WatchBlocksStream>, Status> {
        // Schedulers place nothing on a worker whose stream has ended.
        let alive = self.vllm.as_ref().map(Vllm::alive).transpose()?.unwrap_or_default();
        let feed = Feed {
            watch: Watch::new(self.pool.clone(), self.vllm.clone()),
            reports: self.load.reports(),
            started: self.started,
            numbering: BlockFeed::new(self.pool.incarnation()),
            sent: None,
            busy: false,
        };
        let batches = stream::unfold(feed, async |mut feed| {
            feed.pause().await;
            // Any drain may turn out to be a snapshot of millions of blocks.
            spawn_blocking(move || (stream::iter(feed.drain()), feed)).await.ok()
        });
        let messages =
            batches.flatten().map(Ok).take_until(self.shutdown.clone().cancelled_owned());
        Ok(Response::new(messages.take_until(alive.cancelled_owned()).boxed()))
    }

    async fn trace_block(
        &self,
        request: Request<TraceBlockRequest>,
    ) -> Result<Response<TraceBlockResponse>, Status> {
        let ids = decode_ids(&request.get_ref().block_id)?;
        let [id] = ids[..] else { return Err(Status::invalid_argument("name one block")) };
        let departure = self.pool.departure(&id).map(|(tier, why)| v1::Departure {
            tier: v1::Tier::from(tier).into(),
            is_damaged: why == Departure::Damaged,
        });
        Ok(Response::new(TraceBlockResponse {
            incarnation: self.pool.incarnation(),
            uptime_ms: self.started.elapsed().as_millis() as u64,
            is_held: self.pool.locate(&ids)[0].is_some()
                || self.vllm.as_ref().is_some_and(|vllm| vllm.holds(&id)),
            departure,
        }))
    }
}

impl Feed {
    async fn pause(&mut self) {
        if self.sent.is_some() {
            let interval = if self.busy { BUSY_INTERVAL } else { IDLE_INTERVAL };
            tokio::time::sleep(LEAST_INTERVAL).await;
            let _ = tokio::time::timeout(interval, self.reports.changed()).await;
        }
    }

    /// The messages for what has changed, or a heartbeat if one is due.
    fn drain(&mut self) -> Vec<WatchBlocksResponse> {
        // In this order, a turn that the report counts as finished has all its blocks in the drain.
        let load = self.reports.next();
        let changes = self.watch.drain();
        let changed = changes.reset || !changes.events.is_empty();
        self.busy = changed || load.prefills > 0 || load.decodes > 0;

        let still_holds = |(report, at): &(WorkerLoad, Instant)| {
            *report == load && at.elapsed() + IDLE_INTERVAL <= HEARTBEAT
        };
        if !changed && self.sent.as_ref().is_some_and(still_holds) {
            return Vec::new();
        }
        self.sent = Some((load.clone(), Instant::now()));
        self.numbering.messages(&changes, load, self.started.elapsed())
    }
}
