//! `hearth scheduler`, and the scheduler of `hearth up`. It keeps nothing that it cannot rebuild.

use std::time::Duration;

use clap::ValueEnum;
use hearth_cluster::{Membership, Peers, Registration};
use hearth_scheduler::{Metrics, Policy, Targets};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::Running;
use super::joining::{ClusterOptions, ListenOptions, Listening};
use super::servers::Servers;
use super::status::Status;
use crate::config_file::Credentials;
use crate::operator::parse_time;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    listen: ListenOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    placement: PlacementOptions,
}

#[derive(clap::Args)]
pub struct PlacementOptions {
    /// When a prefill worker computes the prompt
    #[arg(long, env = "HEARTH_DISAGGREGATE", value_name = "WHEN", default_value = "auto")]
    pub disaggregate: Disaggregate,
    /// Refuse a turn whose first token would take longer [default: 30s, and only behind a queue]
    #[arg(long, env = "HEARTH_TTFT_TARGET", value_name = "TIME", value_parser = parse_time)]
    ttft_target: Option<Duration>,
    /// Refuse a turn that would space tokens wider [default: 1s, and only behind a queue]
    #[arg(long, env = "HEARTH_INTER_TOKEN_TARGET", value_name = "TIME", value_parser = parse_time)]
    inter_token_target: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Disaggregate {
    Auto,
    Always,
    Never,
}

impl From<Disaggregate> for hearth_scheduler::Disaggregate {
    fn from(when: Disaggregate) -> Self {
        match when {
            Disaggregate::Auto => Self::Auto,
            Disaggregate::Always => Self::Always,
            Disaggregate::Never => Self::Never,
        }
    }
}

impl PlacementOptions {
    pub fn policy(&self) -> Policy {
        let targets = Targets { ttft: self.ttft_target, inter_token: self.inter_token_target };
        Policy { disaggregate: self.disaggregate.into(), targets }
    }

    pub fn routes(
        &self,
        workers: Membership,
        peers: Peers,
        metrics: Metrics,
        shutdown: CancellationToken,
    ) -> Routes {
        hearth_scheduler::routes(workers, peers, self.policy(), metrics, shutdown)
    }
}

pub struct Node {
    description: String,
    registration: Registration,
    status: Status,
    servers: Servers,
}

pub async fn start(args: Args, credentials: Credentials) -> anyhow::Result<Node> {
    let link = args.cluster.link(credentials.cluster_secret)?;
    let mut servers = Servers::default();
    let Listening { port, advertised, status, description } =
        args.listen.open(&link, &mut servers).await?;
    link.members_known().await?;

    let metrics = Metrics::default();
    let routes =
        args.placement.routes(link.view.workers, link.peers, metrics.clone(), servers.shutdown());
    status.set_metrics(Box::new(move || metrics.encode()));
    servers.serve_grpc(port.listener, routes, Some(link.secret));
    let mut registration = link.etcd.register_scheduler(advertised.to_string());
    registration.confirmed().await;
    status.set_ready(true);
    Ok(Node { description, registration, status, servers })
}

impl Running for Node {
    fn describe(&self) -> String {
        self.description.clone()
    }

    async fn failure(&mut self) -> anyhow::Error {
        self.servers.failure().await
    }

    async fn stop(mut self) -> anyhow::Result<()> {
        self.status.set_ready(false);
        self.registration.mark_draining().await;
        self.registration.leave().await;
        self.servers.stop().await
    }
}
