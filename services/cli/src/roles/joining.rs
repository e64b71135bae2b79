//! The flags and ports with which a gateway, a scheduler or a worker finds its cluster, proves that
//! it belongs there, and can be reached by the other members.

use hearth_cluster::{ClusterSecret, ClusterView, Etcd, Peers, Tls};

use super::address::{Advertised, Guard, Port};
use super::certificates::ClusterTlsOptions;
use super::secret::SecretOptions;
use super::servers::Servers;
use super::status::Status;

#[derive(clap::Args)]
pub struct ClusterOptions {
    /// etcd's client URLs, separated by commas
    #[arg(long, env = "HEARTH_ETCD", value_name = "URL", value_delimiter = ',', required = true)]
    etcd: Vec<String>,
    #[command(flatten)]
    secret: SecretOptions,
    #[command(flatten)]
    tls: ClusterTlsOptions,
}

#[derive(clap::Args)]
pub struct PeerOptions {
    /// Where to serve other members; port 0 picks a free one
    #[arg(long, env = "HEARTH_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
    /// Where they reach it [default: the address of --listen]
    #[arg(long, env = "HEARTH_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
}

#[derive(clap::Args)]
pub struct ListenOptions {
    #[command(flatten)]
    peers: PeerOptions,
    #[command(flatten)]
    metrics: MetricsOptions,
}

#[derive(clap::Args)]
pub struct MetricsOptions {
    /// Where to serve /healthz, /readyz and /metrics in plain HTTP [default: a gateway's --http]
    #[arg(long, env = "HEARTH_METRICS", value_name = "ADDR")]
    metrics: Option<String>,
}

/// A process's link to its cluster.
pub struct Link {
    pub etcd: Etcd,
    pub secret: ClusterSecret,
    pub guard: Guard,
    pub peers: Peers,
    pub view: ClusterView,
    tls: Option<Tls>,
}

/// The ports of a member that others call.
pub struct Listening {
    pub port: Port,
    pub advertised: Advertised,
    pub status: Status,
    /// The words of the ready line.
    pub description: String,
}

impl ClusterOptions {
    /// Starts following the members. `configured` is the config file's secret.
    pub fn link(&self, configured: Option<String>) -> anyhow::Result<Link> {
        let (secret, guard) = self.secret.read(configured)?;
        let (tls, etcd) = (self.tls.watch()?, self.etcd(secret.clone())?);
        let peers = Peers::new(secret.clone()).with_tls(tls.clone());
        let view = etcd.follow(peers.clone());
        Ok(Link { etcd, secret, guard, peers, view, tls })
    }

    pub fn names_etcd(&self) -> bool {
        !self.etcd.is_empty()
    }

    pub fn etcd(&self, secret: ClusterSecret) -> anyhow::Result<Etcd> {
        let etcd = Etcd::new(&self.etcd, secret)?;
        let tls = self.tls.for_etcd(etcd.endpoints())?;
        Ok(etcd.with_tls(tls))
    }
}

impl Link {
    /// Waits until etcd has named the members, for as long as that takes.
    pub async fn members_known(&self) -> anyhow::Result<()> {
        Ok(self.view.workers.clone().changed().await?)
    }
}

impl PeerOptions {
    /// Opens the port for other members. Also returns its words of the ready line.
    pub async fn open(&self, link: &Link) -> anyhow::Result<(Port, Advertised, String)> {
        let port =
            Port::open("--listen", &self.listen, link.guard).await?.with_tls(link.tls.clone());
        let advertised = Advertised::new(self.advertise.as_deref(), port.address)?;
        let description = format!("listen={} advertise={advertised}", port.address);
        Ok((port, advertised, description))
    }
}

impl ListenOptions {
    /// Opens the ports. The one for status is served at once, so that a long start looks alive.
    pub async fn open(&self, link: &Link, servers: &mut Servers) -> anyhow::Result<Listening> {
        let (port, advertised, mut description) = self.peers.open(link).await?;
        let status = Status::new(link.view.clone());
        description.extend(self.metrics.serve(status.router(), link.guard, servers).await?);
        Ok(Listening { port, advertised, status, description })
    }
}

impl MetricsOptions {
    /// Serves `router`, if the flag is given, and then returns its words of the ready line.
    pub async fn serve(
        &self,
        router: axum::Router,
        guard: Guard,
        servers: &mut Servers,
    ) -> anyhow::Result<Option<String>> {
        let Some(text) = &self.metrics else { return Ok(None) };
        let port = Port::open("--metrics", text, guard).await?;
        servers.serve_http(port.listener, router);
        Ok(Some(format!(" metrics={}", port.address)))
    }
}
