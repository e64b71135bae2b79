//! The processes of the soak. Each keeps its host, its ports and its disk across restarts.
//!
//! The engines mostly sleep, so their costs set the load that the cluster sustains. The pools are
//! small enough that blocks are evicted, read from NVMe, spilled and fetched all the time.

use std::{fs, path::PathBuf};

use super::network::{self, HUB, Host};
use crate::{
    cluster::Cluster,
    etcd::EtcdServer,
    server::{Server, Site},
};

pub const API_KEYS: [&str; 3] =
    ["the-key-of-the-first-tenant", "the-key-of-the-second-tenant", "the-key-of-the-third-tenant"];
pub const OPERATOR_KEY: &str = "the-key-of-the-operator";
const SIM: &str = "step=0.03,token=0.0015,chunk=128";

/// Role, host, and whether it may be killed. The two workers of host 3 use shared memory.
const MEMBERS: [(&str, u8, bool); 11] = [
    ("gateway", 1, false),
    ("gateway", 2, true),
    ("scheduler", 8, false),
    ("scheduler", 9, true),
    ("prefill", 3, false),
    ("prefill", 4, true),
    ("decode", 5, false),
    ("decode", 3, true),
    ("decode", 6, true),
    ("store", 7, false),
    ("store", 10, true),
];
/// The gateways and schedulers come first.
pub const FIRST_WORKER: usize = 4;

pub struct Member {
    pub name: String,
    pub role: &'static str,
    pub host: Host,
    /// One of each role is not, so that whatever it leaks adds up.
    pub is_mortal: bool,
    pub disk: PathBuf,
    first_port: usize,
    server: Option<Server>,
}

/// What it takes to start a member.
pub struct Launcher<'a> {
    site: &'a Site,
    pub cluster: Cluster<'a>,
}

pub fn hosts() -> impl Iterator<Item = Host> {
    (1..=10).map(Host)
}

impl<'a> Launcher<'a> {
    pub async fn new(site: &'a Site) -> Self {
        network::build_bridge().await;
        for host in hosts() {
            host.build(site).await;
        }
        let mut config = format!("operator_keys = ['{OPERATOR_KEY}']\n");
        for (number, key) in API_KEYS.iter().enumerate() {
            config += &format!("[[tenant]]\nname = 'tenant-{number}'\napi_keys = ['{key}']\n");
        }
        fs::write(site.path("config.toml"), config).unwrap();
        let etcd = EtcdServer::start_at(&format!("{}:2379", HUB.address())).await;
        Self { site, cluster: Cluster::simulated_around(site, etcd) }
    }

    pub async fn start_all(&self) -> Vec<Member> {
        let mut members = Vec::new();
        for (number, (role, host, is_mortal)) in MEMBERS.into_iter().enumerate() {
            let (name, first_port) = (format!("{role}-{number}"), 7000 + 10 * number);
            let (host, disk) = (Host(host), self.site.path(&name));
            network::mount_disk(&disk, "128m").await;
            let mut member = Member { name, role, host, is_mortal, disk, first_port, server: None };
            self.start(&mut member).await;
            members.push(member);
        }
        members
    }

    pub async fn start(&self, member: &mut Member) {
        let mut command = match member.role {
            "gateway" | "scheduler" => self.cluster.command(&[member.role], &[]),
            role => self.cluster.command(&["worker", "--role", role], &[]),
        };
        let address = |port| format!("{}:{}", member.host.address(), member.first_port + port);
        command.env("HEARTH_DATA_DIR", &member.disk);
        command.env("HEARTH_CONFIG", self.site.path("config.toml"));
        command.env("HEARTH_LISTEN", address(0)).env("HEARTH_TRANSFER_LISTEN", address(1));
        command.env("HEARTH_GRPC", address(2));
        let http = if member.role == "gateway" { "HEARTH_HTTP" } else { "HEARTH_METRICS" };
        command.env(http, address(3)).envs([
            ("HEARTH_CLUSTER_SECRET", "the secret of the soak"),
            ("HEARTH_SIM", SIM),
            ("HEARTH_DRAM", "3MiB"),
            ("HEARTH_NVME", if member.role == "store" { "16MiB" } else { "6MiB" }),
            ("HEARTH_TTFT_TARGET", "3s"),
            ("HEARTH_LOG", "warn"),
        ]);
        member.server = Some(Server::start(member.host.running(self.site, &command)).await);
    }
}

impl Member {
    pub fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    pub async fn kill(&mut self) {
        self.server.take().unwrap().kill().await;
    }

    pub async fn stop(&mut self) {
        self.server.take().unwrap().stop().await;
    }
}
