//! What the gateway knows of sessions reaches the pool, and decides what it keeps.

use hearth_proto::v1;

use crate::{
    cluster::{Cluster, await_members},
    grpc::{Client, Reply, SYSTEM_PROMPT, turn},
    http::metric,
    server::{Server, Site, eventually},
};

/// 32 blocks of the simulated engine.
const SMALL_POOL: [&str; 6] = ["--engine", "sim", "--sim", "cost=0", "--dram", "128KiB"];

/// Runs the first turn of the session `word`, which takes about `blocks`, and waits for its hints.
async fn open(server: &Server, word: &str, blocks: usize, hints: v1::TurnHints) -> Reply {
    let ends = || server.log().matches("heard of a turn's end").count();
    let (client, ends_before) = (Client::new(server), ends());
    client.create(word, SYSTEM_PROMPT).await.unwrap();
    let request = turn(word, "1", &format!(" {word}").repeat(32 * blocks), 4);
    let reply = client.send(v1::SendTurnRequest { hints: Some(hints), ..request }).await.unwrap();
    eventually("the turn's end is reported", async || ends() > ends_before).await;
    reply
}

#[tokio::test]
async fn a_closed_session_makes_room_before_an_older_open_one_except_under_lru() {
    for (eviction, is_kept) in [("default", true), ("lru", false)] {
        let site = Site::shared().await;
        let flags = ["--nvme", "0", "--disaggregate", "never", "--eviction", eviction];
        let server = site.up(&[SMALL_POOL, flags].concat()).await;
        let client = Client::new(&server);
        let first = open(&server, "old", 10, Default::default()).await;
        open(&server, "closed", 10, Default::default()).await;
        client.close("closed").await.unwrap();
        server.logged("released a session").await;
        open(&server, "new", 16, Default::default()).await;

        let second = client.send(turn("old", "2", "Go on.", 1)).await.unwrap();
        assert_eq!(second.usage().cached_tokens > first.usage().prompt_tokens, is_kept);
        server.kill().await;
    }
}

#[tokio::test]
async fn a_session_that_is_expected_back_returns_from_disk_before_its_turn() {
    let site = Site::shared().await;
    let server = site.up(&[&SMALL_POOL[..], &["--disaggregate", "never"]].concat()).await;
    let client = Client::new(&server);
    let expecting =
        |seconds| v1::TurnHints { expected_gap_seconds: Some(seconds), subagent: false };
    let first = open(&server, "soon", 10, expecting(44.0)).await;
    let used =
        async |tier| metric(&server, &format!("hearth_tier_used_bytes{{tier=\"{tier}\"}}")).await;
    eventually("it is on disk", async || used("nvme").await >= used("dram").await).await;
    open(&server, "large", 28, Default::default()).await;
    server.logged("prefetched a chain").await;

    let second = client.send(turn("soon", "2", "Go on.", 1)).await.unwrap();
    assert!(second.cached_from(v1::Tier::Dram) > first.usage().prompt_tokens);
    assert_eq!(second.cached_from(v1::Tier::Nvme), 0);

    let absurd = v1::SendTurnRequest { hints: Some(expecting(-1.0)), ..turn("soon", "3", "Hi", 1) };
    assert!(client.send(absurd).await.unwrap_err().message().contains("expected_gap_seconds"));
    server.kill().await;
}

#[tokio::test]
async fn a_store_takes_over_a_sessions_standing_and_hears_when_it_closes() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (gateway, worker, store) = tokio::join!(
        cluster.gateway(&[]),
        cluster.worker("both", &["--sim", "cost=0,reply=1"]),
        cluster.worker("store", &[]),
    );
    await_members(&[&gateway, &worker], &[("both", 1), ("store", 1)]).await;
    let client = Client::new(&gateway);
    client.create("s", SYSTEM_PROMPT).await.unwrap();
    client.send(turn("s", "1", &" word".repeat(100), 8)).await.unwrap();
    worker.logged("heard of a turn's end").await;

    worker.stop().await;
    store.logged("stop=EndTurn").await;
    client.close("s").await.unwrap();
    store.logged("released a session").await;
}
