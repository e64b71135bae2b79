//! Blocks follow their sessions from pool to pool.

use std::{cell::Cell, time::Duration};

use futures::future::join_all;
use hearth_kvstore::BlockId;
use hearth_kvstore::transfer::{self, ClientOptions, Secret};
use hearth_proto::v1::Tier;
use serde_json::json;
use tokio::{task::spawn_blocking, time::sleep};

use crate::{
    cluster::{Cluster, Conversations, await_members, placements, pool_bytes},
    grpc::{Client, Reply, STORY, SYSTEM_PROMPT},
    http::{chunks_of, completion, metric, total},
    server::{Server, Site, eventually},
};

/// It holds 128 blocks, and computing is slow enough for fetching to pay.
const SMALL: [&str; 6] =
    ["--dram", "4MiB", "--sim", "cost=0,token=2e-4,token-bytes=1024", "--transport", "tcp"];
const SPILLED: &str = "hearth_pushed_blocks_total{reason=\"spill\"}";

#[tokio::test]
async fn a_worker_joins_and_another_drains_under_load_and_its_sessions_stay_warm() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (gateway, scheduler, leaving) =
        tokio::join!(cluster.gateway(&[]), cluster.scheduler(&[]), cluster.worker("both", &[]));
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("both", 1)]).await;
    let mut conversations = Conversations::start(&gateway).await;

    let is_over = Cell::new(false);
    let load = async |text| {
        let reply = async || {
            let request = completion(&gateway, text, json!({ "stream": true, "max_tokens": 20 }));
            let chunks = chunks_of(request).await;
            chunks.iter().map(|chunk| chunk["choices"].clone()).collect::<Vec<_>>()
        };
        let first = reply().await;
        while !is_over.get() {
            assert_eq!(reply().await, first);
        }
    };
    let replace = async {
        let heir = cluster.worker("both", &[]).await;
        await_members(&[&gateway, &scheduler, &leaving], &[("both", 2)]).await;
        leaving.stop().await;
        assert!(conversations.advance().await);
        is_over.set(true);
        heir
    };
    let (heir, ..) = tokio::join!(replace, load("one"), load("two"), load("three"));
    assert_eq!(placements(&gateway, "decode").last().unwrap(), heir.address("listen"));
    assert!(!gateway.kill().await.contains("a turn failed"));
}

#[tokio::test]
async fn subagents_that_fork_at_once_compute_their_shared_prefix_once() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let slow = ["--sim", "cost=0,token=5e-4,chunk=256"];
    let (gateway, scheduler, replica, _one, _other) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&[]),
        cluster.scheduler(&[]),
        cluster.worker("both", &slow),
        cluster.worker("both", &slow),
    );
    await_members(&[&gateway, &scheduler, &replica], &[("scheduler", 2), ("both", 2)]).await;

    let (client, shared) = (Client::new(&gateway), STORY.repeat(300));
    let tasks: Vec<_> = (0..8).map(|task| format!("Task {task}.")).collect();
    let replies = join_all(tasks.iter().map(|task| client.ask(&shared, task, 4))).await;
    let usages: Vec<_> = replies.iter().map(Reply::usage).collect();
    let computed: u32 = usages.iter().map(|usage| usage.prompt_tokens - usage.cached_tokens).sum();
    // Each fork computes its task, and the block in which that begins.
    assert!(computed <= usages[0].prompt_tokens + 7 * 64, "{usages:?}");
}

#[tokio::test]
async fn sessions_that_come_one_by_one_fill_every_pool() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (gateway, scheduler, one, other) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&[]),
        cluster.worker("both", &SMALL),
        cluster.worker("both", &SMALL),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("both", 2)]).await;

    // Each adds a block or two to a system prompt of 94, which one worker has first.
    let (client, shared) = (Client::new(&gateway), STORY.repeat(300));
    let used = async |worker| metric(worker, r#"hearth_tier_used_bytes{tier="dram"}"#).await;
    for task in 0..60 {
        client.ask(&shared, &format!("Task {task}. {}", STORY.repeat(3)), 1).await;
        if used(&one).await > 0 && used(&other).await > 0 {
            return;
        }
        // So that the scheduler has heard that the worker is idle again.
        sleep(Duration::from_millis(30)).await;
    }
    panic!("one worker evicts, and the other is empty");
}

#[tokio::test]
async fn a_full_worker_spills_to_a_store_and_gets_the_blocks_back_after_its_restart() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let drives = format!("{},{}", site.path("one").display(), site.path("two").display());
    let on_two_drives = ["--nvme", "64MiB", "--nvme-dir", &drives, "--nvme-write-rate", "1GiB"];
    let (gateway, scheduler, worker, store) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&[]),
        cluster.worker("both", &SMALL),
        cluster.worker("store", &on_two_drives),
    );
    let members = [("scheduler", 1), ("both", 1), ("store", 1)];
    await_members(&[&gateway, &scheduler, &worker], &members).await;
    let client = Client::new(&gateway);

    let first = ask(&client, 0, 100).await;
    ask(&client, 1, 100).await;
    ask(&client, 2, 100).await;
    eventually("it spills", async || total(&worker, SPILLED).await >= blocks(&first)).await;
    store.stop().await;
    for task in 3..8 {
        ask(&client, task, 100).await;
    }

    let spilled = total(&worker, SPILLED).await;
    let _store = cluster.worker("store", &on_two_drives).await;
    eventually("an idle worker spills", async || total(&worker, SPILLED).await > spilled).await;
    let is_counted = async || pool_bytes(&gateway, "capacity_bytes").await == (4 + 16 + 64) << 20;
    eventually("the store's tiers are in the pool", is_counted).await;
    ask(&client, 8, 100).await;

    let again = ask(&client, 0, 100).await;
    assert_eq!(again.bits(), first.bits());
    assert!(u64::from(again.cached_from(Tier::Peer)) >= blocks(&first) * 32, "{:?}", again.usage());
}

#[tokio::test]
async fn fetching_the_end_of_a_prefix_does_not_evict_its_head() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let by_age = [&SMALL[..], &["--eviction", "lru"]].concat();
    let (gateway, scheduler, worker, _store) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&[]),
        cluster.worker("both", &by_age),
        cluster.worker("store", &[]),
    );
    let members = [("scheduler", 1), ("both", 1), ("store", 1)];
    await_members(&[&gateway, &scheduler, &worker], &members).await;
    let client = Client::new(&gateway);

    let first = ask(&client, 0, 200).await;
    ask(&client, 1, 70).await;
    eventually("it spills", async || total(&worker, SPILLED).await >= blocks(&first)).await;
    // This evicts about half of the first.
    ask(&client, 2, 270).await;

    let again = ask(&client, 0, 200).await;
    let usage = again.usage();
    assert_eq!(again.bits(), first.bits());
    assert!(again.cached_from(Tier::Dram) > 32 && again.cached_from(Tier::Peer) > 32, "{usage:?}");
    assert!(u64::from(usage.cached_tokens) >= blocks(&first) * 32, "{usage:?}");
}

#[tokio::test]
async fn a_small_store_is_sent_each_chain_once_and_its_write_rate_does_not_keep_it_running() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    // It holds one chain, and needs nine hours to write a block.
    let cramped = ["--dram", "1280KiB", "--nvme", "64MiB", "--nvme-write-rate", "1"];
    let by_age = [&SMALL[..], &["--eviction", "lru"]].concat();
    let (gateway, worker, store) = tokio::join!(
        cluster.gateway(&[]),
        cluster.worker("both", &by_age),
        cluster.worker("store", &cramped),
    );
    await_members(&[&gateway, &worker], &[("both", 1), ("store", 1)]).await;
    let client = Client::new(&gateway);

    let mut computed = 0;
    for task in 0..10 {
        computed += blocks(&ask(&client, task, 100).await) + 2;
    }
    eventually("it spills", async || total(&worker, SPILLED).await > 40).await;
    let spilled = total(&worker, SPILLED).await;
    assert!(spilled <= computed, "{spilled} of {computed}");
    assert!(store.stop().await.contains("stopping before every KV block is on disk"));
}

/// The first turn of a session that shares no block with another task's.
async fn ask(client: &Client, task: usize, copies: usize) -> Reply {
    client.ask(SYSTEM_PROMPT, &format!("Task {task}. {}", STORY.repeat(copies)), 4).await
}

/// The whole ones of its prompt.
fn blocks(reply: &Reply) -> u64 {
    (reply.usage().prompt_tokens / 32).into()
}

#[tokio::test]
async fn the_clusters_secret_guards_the_transfer_port() {
    const SECRET: &str = "the secret of this cluster";
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let mut command =
        cluster.command(&["worker", "--role", "store"], &["--model", "no such model"]);
    command.env("HEARTH_CLUSTER_SECRET", SECRET);
    let store = Server::start(command).await;

    for text in [Some(SECRET), Some("the secret of another one"), None] {
        let options = ClientOptions { secret: text.map(Secret::new), ..Default::default() };
        let client = transfer::Client::new(store.address("transfer"), options);
        let answer = spawn_blocking(move || client.exists(&[BlockId::from_bytes([0; 32])]));
        assert_eq!(answer.await.unwrap().is_ok(), text == Some(SECRET), "{text:?}");
    }
    store.stop().await;
}
