//! The resident memory of a gateway, in a cluster of separate processes.
//!
//! The conversations differ only at their ends. That spares the simulated pool, and saves the gateway
//! nothing: it keeps each prompt by itself.

use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Client;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::agent::{Agent, prose};
use super::server::{ENGINE, PORTS, SIM, Server};
use super::{Args, sessions};
use crate::bench::report::{Row, row};
use crate::client::Session;

const TOKENS: u32 = 8192;
const SESSIONS_AT_ONCE: usize = 64;
/// A worker runs or queues somewhat more than this.
const STREAMS_PER_WORKER: u32 = 1000;
/// With these, no reply ends while the streams open.
const STEP_SECONDS: f64 = 0.005;
const STREAM_TOKENS: u32 = 100_000;
/// Most streams wait in a worker's queue, which must not get them refused.
const LENIENT: [&str; 2] = ["--ttft-target=86400s", "--inter-token-target=86400s"];

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let etcd =
        args.etcd.as_ref().context("`memory` needs --etcd, an etcd with no cluster in it")?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (model, sim) = (&args.model.name, format!("{SIM},step={STEP_SECONDS}"));
    let _scheduler =
        Server::start(model, &[&["scheduler", "--etcd", etcd][..], &LENIENT].concat()).await?;
    let mut workers = Vec::new();
    for _ in 0..args.streams.div_ceil(STREAMS_PER_WORKER).max(1) {
        let arguments = [&["worker", "--etcd", etcd, &sim][..], &ENGINE].concat();
        workers.push(Server::start(model, &arguments).await?);
    }
    let gateway =
        Server::start(model, &[&["gateway", "--etcd", etcd][..], &PORTS].concat()).await?;
    let sample = |sessions: u32, streams: usize| {
        let megabytes = gateway.resident_bytes()? / 1_000_000;
        let (sessions, streams) = (("sessions", sessions.into()), ("streams", streams.into()));
        anyhow::Ok(row([sessions, streams, ("resident_mb", megabytes.into())]))
    };
    let mut rows = vec![sample(0, 0)?];

    let (connection, system) = (gateway.connect().await?, prose(&mut 0, TOKENS));
    let sessions = stream::iter(0..args.sessions).map(async |number| {
        let mut session = Session::open(connection.clone(), None, Some(&system)).await?;
        sessions::send(&mut session, &format!("Task {number}.")).await.map(drop)
    });
    sessions.buffer_unordered(SESSIONS_AT_ONCE).try_collect::<()>().await?;
    rows.push(sample(args.sessions, 0)?);

    let (http, url) = (Client::builder().no_proxy().build()?, gateway.url()?);
    let streams = stream::iter(0..args.streams).map(async |number| {
        // A stream that is queued is slow to answer, so they are paced and do not take turns.
        tokio::time::sleep(Duration::from_millis(5) * number).await;
        let mut agent = Agent::new(http.clone(), &url, model, 0)?;
        agent.push("system", &system);
        agent.push("user", &format!("Task {number}."));
        let (mut response, _) = agent.open(STREAM_TOKENS).await?;
        anyhow::Ok(tokio::spawn(async move { while let Ok(Some(_)) = response.chunk().await {} }))
    });
    let readers: Vec<_> = streams.buffer_unordered(usize::MAX).try_collect().await?;
    rows.push(sample(args.sessions, readers.iter().filter(|task| !task.is_finished()).count())?);
    Ok(rows)
}
