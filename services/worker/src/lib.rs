//! A worker: the engine and its share of the pool, behind the prefill, decode and pool services.
//!
//! A decode worker owns a request from end to end. It asks a prefill worker for the prompt, takes
//! the hand-off and streams the reply, so cancelling its one stream cancels everything.
//!
//! Blocks go to other pools in three ways, each of which may fail at the cost of a recomputation:
//! a worker pulls what a job needs (`exchange`), pushes what it is about to evict (`spill`), and
//! pushes what is warm before it leaves (`bequest`).

mod bequest;
mod blocks;
mod chains;
mod compute;
mod decode;
mod exchange;
mod grammars;
mod hand_off;
mod intake;
mod job;
mod lifecycle;
mod load;
mod metrics;
mod node;
mod prefill;
mod prompt;
mod report_metrics;
mod spill;
mod vllm;
mod watch;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use hearth_cluster::{MAX_PROMPT_BYTES, Membership, Peers, Purges, Role};
use hearth_kvstore::{Pool, transfer};
use hearth_proto::Passages;
use hearth_proto::v1::{
    decode_service_server::{DecodeService, DecodeServiceServer},
    lifecycle_service_server::LifecycleServiceServer,
    node_service_server::NodeServiceServer,
    pool_service_server::PoolServiceServer,
    prefill_service_server::{PrefillService, PrefillServiceServer},
};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use self::{
    bequest::Bequest,
    blocks::Blocks,
    decode::Decoder,
    exchange::Exchange,
    grammars::Grammars,
    intake::Intake,
    lifecycle::Lifecycle,
    load::Load,
    metrics::Metrics,
    node::{DrainSignals, Hits, Node, Sweeper},
    prefill::Prefiller,
    report_metrics::ReportMetrics,
    spill::Spiller,
};
pub use self::{
    compute::Compute,
    vllm::{Description, Unfit, Vllm},
};

/// How long a drain lets replies run. Gateways continue longer ones on another worker.
const GRACE: Duration = Duration::from_secs(10);
/// How long a drain may take, which is within the 30 seconds that Kubernetes allows by default.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

/// What a worker is made of.
pub struct Config {
    /// `None` for a store.
    pub engine: Option<Compute>,
    /// The engine's pool, or the one that a store lends.
    pub pool: Pool,
    /// Which services it offers.
    pub role: Role,
    /// Connections to other workers' services.
    pub peers: Peers,
    /// `None` if every worker shares `pool`.
    pub transfer: Option<Transfer>,
    /// What must not stay in the pool.
    pub purges: Purges,
    /// Ends its block streams and its background work.
    pub shutdown: CancellationToken,
}

/// A worker's way to other pools.
pub struct Transfer {
    /// Where its own pool is served, as peers know it.
    pub address: String,
    /// Copies blocks to and from its own pool.
    pub peers: transfer::Peers,
    /// Who could take its blocks.
    pub membership: Membership,
}

/// A running worker.
#[derive(Clone)]
pub struct Worker {
    routes: Routes,
    intake: Intake,
    node: Node,
    metrics: Arc<Metrics>,
    bequest: Option<Bequest>,
}

impl Worker {
    /// Starts its background work on the current runtime.
    pub fn start(config: Config) -> Self {
        let Config { engine, pool, role, peers, transfer, purges, shutdown } = config;
        let metrics = Arc::new(Metrics::new(transfer.as_ref().map(|link| link.peers.clone())));
        let parts = compute::parts(engine.as_ref());
        let exchange = transfer.map(|link| {
            Exchange::new(pool.clone(), parts.clone(), link, peers.clone(), metrics.clone())
        });
        let intake = Intake::default();
        let load = Load::new(engine.clone(), pool.clone(), exchange.clone());
        let bequest = exchange.clone().map(|exchange| Bequest {
            exchange,
            role,
            key_root: engine.as_ref().map(Compute::key_root),
        });

        let passages = Passages::default();
        let lifecycle =
            Lifecycle { pool: pool.clone(), engine: engine.clone(), passages: passages.clone() };
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(lifecycle.clone().run()));

        let started = Instant::now();
        let vllm = engine.as_ref().and_then(Compute::vllm).cloned();
        let node = Node {
            pool: pool.clone(),
            vllm: vllm.clone(),
            parts,
            load: load.clone(),
            hits: Hits::default(),
            sweeper: Sweeper::new(pool.clone(), purges, passages.clone(), vllm.clone()),
            started,
            drain: exchange.is_some().then(DrainSignals::default),
        };
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(node.sweeper.clone().run()));
        let blocks = Blocks { pool, vllm, load: load.clone(), started, shutdown: shutdown.clone() };
        let mut routes = Routes::new(PoolServiceServer::new(blocks))
            .add_service(NodeServiceServer::new(node.clone()))
            .add_service(
                LifecycleServiceServer::new(lifecycle).max_decoding_message_size(MAX_PROMPT_BYTES),
            );
        if let Some(exchange) = exchange.clone().filter(|_| engine.is_some()) {
            tokio::spawn(shutdown.run_until_cancelled_owned(Spiller::new(exchange).run()));
        }
        match (engine, exchange) {
            (Some(Compute::BuiltIn(engine, renderer)), exchange) => {
                let (grammars, intake, hits) =
                    (Grammars::new(renderer), intake.clone(), node.hits.clone());
                let prefiller =
                    Prefiller { engine, grammars, passages, load, intake, hits, exchange };
                let decoder = Decoder { local: prefiller.clone(), peers, metrics: metrics.clone() };
                routes = with_phases(routes, role, prefiller, decoder);
            }
            (Some(Compute::Vllm(vllm, renderer)), Some(exchange)) => {
                let (grammars, intake, hits) =
                    (Grammars::new(renderer), intake.clone(), node.hits.clone());
                let service =
                    vllm::Service { vllm, grammars, passages, load, intake, hits, exchange, peers };
                routes = with_phases(routes, role, service.clone(), service);
            }
            (Some(Compute::Vllm(..)), None) | (None, _) => {}
        }
        Self { routes, intake, node, metrics, bequest }
    }

    /// Its gRPC services.
    pub fn routes(&self) -> Routes {
        self.routes.clone()
    }

    /// Removes what was purged while it was down. A failure is logged.
    pub async fn sweep(&self) {
        let _ = self.node.sweeper.sweep().await;
    }

    /// Waits until an operator asks for a [`drain`](Self::drain).
    pub async fn drain_asked(&self) {
        match &self.node.drain {
            Some(signals) => signals.asked.cancelled().await,
            None => std::future::pending().await,
        }
    }

    /// Sends its jobs elsewhere at once, for an engine that will not finish them.
    pub fn abandon_jobs(&self) {
        self.intake.abandon();
    }

    /// Refuses new jobs, lets the running ones end, and gives its warm sessions to its peers.
    pub async fn drain(&self) {
        let Some(bequest) = &self.bequest else { return self.intake.close(GRACE).await };
        let drained = async {
            // The second pass sends only what the last jobs added.
            tokio::join!(self.intake.close(GRACE), bequest.hand_over());
            bequest.hand_over().await;
        };
        if tokio::time::timeout(DRAIN_LIMIT, drained).await.is_err() {
            tracing::warn!("ran out of time while handing sessions to peers");
        }
        self.node.drain.iter().for_each(|signals| signals.done.cancel());
    }

    /// Its counts so far, in Prometheus's text format.
    pub fn metrics(&self) -> Result<String, fmt::Error> {
        let hits = hearth_proto::v1::Hits::of(&self.node.hits.rows());
        Ok(self.metrics.encode(self.node.load.rates(), hits)? + &self.pool_metrics()?)
    }

    /// Only those of its pool and its engine, which other workers may share.
    pub fn pool_metrics(&self) -> Result<String, fmt::Error> {
        ReportMetrics::of(&self.node).text()
    }
}

/// Adds the services that `role` offers.
fn with_phases(
    mut routes: Routes,
    role: Role,
    prefiller: impl PrefillService,
    decoder: impl DecodeService,
) -> Routes {
    if role.prefills() {
        let service = PrefillServiceServer::new(prefiller);
        routes = routes.add_service(service.max_decoding_message_size(MAX_PROMPT_BYTES));
    }
    if role.decodes() {
        let service = DecodeServiceServer::new(decoder);
        routes = routes.add_service(service.max_decoding_message_size(MAX_PROMPT_BYTES));
    }
    routes
}
