//! Gateways, schedulers and workers as processes of their own, around one real etcd.
//!
//! The tests' settings are variables, so a test's `flags` override them.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;
use tokio::process::Command;

use crate::{
    etcd::EtcdServer,
    grpc::{Client, STORY, SYSTEM_PROMPT, turn},
    http::metric,
    server::{MODEL, Server, Site, eventually, field, hearth, output_of},
};

pub struct Cluster<'a> {
    pub etcd: EtcdServer,
    site: &'a Site,
    engine: &'static [(&'static str, &'static str)],
    processes: AtomicUsize,
}

impl<'a> Cluster<'a> {
    /// Its workers run the real model.
    pub async fn start(site: &'a Site) -> Self {
        Self { etcd: EtcdServer::start().await, site, engine: &[], processes: AtomicUsize::new(0) }
    }

    /// Its workers run `sim`, at 50 steps a second.
    pub async fn simulated(site: &'a Site) -> Self {
        Self::simulated_around(site, EtcdServer::start().await)
    }

    pub fn simulated_around(site: &'a Site, etcd: EtcdServer) -> Self {
        let engine = &[("HEARTH_ENGINE", "sim"), ("HEARTH_SIM", "step=0.02")];
        Self { etcd, site, engine, processes: AtomicUsize::new(0) }
    }

    /// `hearth` with `words`, and a data folder of its own.
    pub fn command(&self, words: &[&str], flags: &[&str]) -> Command {
        let number = self.processes.fetch_add(1, Ordering::Relaxed);
        let mut command = hearth(words);
        command.args(flags).env("HEARTH_DATA_DIR", self.site.path(format!("data-{number}"))).envs(
            [
                ("HEARTH_ETCD", self.etcd.url.as_str()),
                ("HEARTH_MODEL", MODEL),
                ("HEARTH_HTTP", "127.0.0.1:0"),
                ("HEARTH_GRPC", "127.0.0.1:0"),
                ("HEARTH_METRICS", "127.0.0.1:0"),
                ("HEARTH_DRAM", "16MiB"),
                ("HEARTH_NVME", "0"),
                ("HEARTH_LOG", "error,hearth=info,hearth_worker=debug,hearth_gateway=debug"),
            ],
        );
        if words[0] == "gateway" {
            command.env_remove("HEARTH_METRICS");
        }
        command.envs(self.engine.iter().copied());
        command
    }

    pub async fn gateway(&self, flags: &[&str]) -> Server {
        Server::start(self.command(&["gateway"], flags)).await
    }

    pub async fn scheduler(&self, flags: &[&str]) -> Server {
        Server::start(self.command(&["scheduler"], flags)).await
    }

    pub async fn worker(&self, role: &str, flags: &[&str]) -> Server {
        Server::start(self.command(&["worker", "--role", role], flags)).await
    }
}

/// Waits until each of `servers` knows of exactly this many members of each role.
pub async fn await_members(servers: &[&Server], counts: &[(&str, u64)]) {
    for server in servers {
        for (role, count) in counts {
            let series = format!("hearth_members{{role=\"{role}\"}}");
            eventually(&series, async || metric(server, &series).await == *count).await;
        }
    }
}

/// Where `gateway` has sent each attempt so far. `phase` is `decode` or `prefill`.
pub fn placements(gateway: &Server, phase: &str) -> Vec<String> {
    let (log, name) = (gateway.log(), format!("{phase}_address"));
    let lines = log.lines().filter(|line| line.contains(": placed a turn"));
    lines.map(|line| field(line, &name).unwrap().to_owned()).collect()
}

/// One figure of `hearth pool`, summed over the tiers.
pub async fn pool_bytes(gateway: &Server, figure: &str) -> u64 {
    let report = output_of(hearth(&["pool", "--json", "--endpoint", &gateway.grpc]), "").await;
    let report: Value = serde_json::from_str(&report).unwrap();
    report["tiers"].as_array().unwrap().iter().map(|tier| tier[figure].as_u64().unwrap()).sum()
}

/// Several sessions that advance together.
pub struct Conversations {
    client: Client,
    /// The size of each one's last prompt.
    prompt_tokens: [u32; 6],
    turns: u32,
}

impl Conversations {
    pub async fn start(gateway: &Server) -> Self {
        let mut this = Self { client: Client::new(gateway), prompt_tokens: [0; 6], turns: 0 };
        for session in 0..this.prompt_tokens.len() {
            this.client.create(&session.to_string(), SYSTEM_PROMPT).await.unwrap();
        }
        this.advance().await;
        this
    }

    /// Takes a turn in each, and says whether all found their history in the cache.
    pub async fn advance(&mut self) -> bool {
        self.turns += 1;
        let mut all_warm = true;
        for (session, history_tokens) in self.prompt_tokens.iter_mut().enumerate() {
            let copies = if self.turns == 1 { 40 } else { 1 };
            let text = format!("Task {session}. {}", STORY.repeat(copies));
            let request = turn(&session.to_string(), &self.turns.to_string(), &text, 4);
            let reply = self.client.send(request).await.unwrap();
            all_warm &= reply.usage().cached_tokens >= *history_tokens / 32 * 32;
            *history_tokens = reply.usage().prompt_tokens;
        }
        all_warm
    }
}
