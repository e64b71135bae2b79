//! Warm turns over HTTP: each echoes the last reply and adds a message that no server has seen.

use std::time::{Duration, Instant, UNIX_EPOCH};

use futures::future::try_join_all;
use reqwest::{Client, Url};

use super::Args;
use super::agent::{Agent, Timed};
use super::server::Server;
use crate::bench::report::{Row, percentile, row};
use crate::output;

/// A conversation then goes back to its first turn, so that its length stays near the one asked for.
const TURNS_BEFORE_REWIND: usize = 16;

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let server = Server::up(&args.model.name).await?;
    let mut rows = vec![measure(args, "hearth", &server.url()?).await?];
    drop(server);
    for url in &args.url {
        rows.push(measure(args, url.as_str(), url).await?);
    }
    Ok(rows)
}

async fn measure(args: &Args, name: &str, url: &Url) -> anyhow::Result<Row> {
    let http = Client::builder().no_proxy().timeout(Duration::from_mins(10)).build()?;
    // A server that outlives a run must not know the next run's text.
    let seed = UNIX_EPOCH.elapsed()?.as_nanos() as u64;
    let (mut agents, mut cold) = (Vec::new(), Vec::new());
    for client in 0..u64::from(args.clients) {
        let mut agent = Agent::new(http.clone(), url, &args.model.name, seed ^ client)?;
        agent.invent_history(args.tokens);
        cold.push(agent.turn().await?.milliseconds);
        agents.push(agent);
    }
    let time = Duration::from_secs(args.seconds);
    let alone = converse(&mut agents[0], time).await?;
    let started = Instant::now();
    let together = try_join_all(agents.iter_mut().map(|agent| converse(agent, time))).await?;
    let rate =
        together.iter().map(Vec::len).sum::<usize>() as f64 / started.elapsed().as_secs_f64();

    let mut latencies: Vec<_> = alone.iter().map(|turn| turn.milliseconds).collect();
    let turns = || alone.iter().chain(together.iter().flatten());
    let mean =
        |tokens: fn(&Timed) -> u64| turns().map(tokens).sum::<u64>() / turns().count() as u64;
    Ok(row([
        ("server", name.into()),
        ("prompt_tokens", mean(|turn| turn.prompt_tokens).into()),
        ("cached_tokens", mean(|turn| turn.cached_tokens).into()),
        ("cold_ms", percentile(&mut cold, 50).into()),
        ("p50_ms", percentile(&mut latencies, 50).into()),
        ("p99_ms", percentile(&mut latencies, 99).into()),
        ("requests_per_second", output::round(rate, 1).into()),
    ]))
}

/// Plays at least one turn.
async fn converse(agent: &mut Agent, time: Duration) -> anyhow::Result<Vec<Timed>> {
    let (started, history_bytes, mut turns) = (Instant::now(), agent.history_bytes(), Vec::new());
    while turns.is_empty() || started.elapsed() < time {
        turns.push(agent.turn().await?);
        if turns.len() % TURNS_BEFORE_REWIND == 0 {
            agent.rewind(history_bytes);
        }
    }
    agent.rewind(history_bytes);
    Ok(turns)
}
