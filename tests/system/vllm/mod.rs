//! `hearth worker --engine vllm`.
//!
//! `contract` runs it beside a `stand_in`, which speaks vLLM's protocols and has a `model` whose
//! reply shows any wrong block. `real` runs it beside vLLM itself, for `make vllm-test`.

mod contract;
mod index;
mod model;
mod real;
mod stand_in;

use std::net::{Ipv4Addr, SocketAddr};

use crate::{cluster::Cluster, etcd::lasting_address_on, server::Server};

/// For a port that one process must be told of before another binds it.
fn free_address() -> SocketAddr {
    lasting_address_on(Ipv4Addr::LOCALHOST)
}

async fn worker(cluster: &Cluster<'_>, role: &str, url: &str, flags: &[&str]) -> Server {
    cluster.worker(role, &[&["--engine", "vllm", "--vllm", url], flags].concat()).await
}
