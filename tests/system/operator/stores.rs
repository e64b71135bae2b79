//! What a store holds for its workers is refilled, kept apart and purged like their own blocks.

use super::{ask, held, hits, write_config};
use crate::{
    cluster::{Cluster, await_members},
    etcd::lasting_address,
    http::{metric, total},
    server::{Server, Site, eventually},
};

/// It holds 32 blocks, or two essays, and computing is slow enough for fetching to pay.
const TINY: [&str; 6] =
    ["--dram", "1MiB", "--sim", "cost=0,token=2e-4,token-bytes=1024", "--eviction", "lru"];
const ESSAY_BYTES: u64 = 14 * 32 * 1024;

/// Only the store has a disk.
async fn await_store(gateway: &Server) {
    let is_heard = async || ask(gateway, &["pool"]).await["tiers"].to_string().contains("nvme");
    eventually("the gateway hears from the store", is_heard).await;
}

#[tokio::test]
async fn a_store_is_refilled_after_a_crash_serves_only_the_owner_and_drops_what_was_purged() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (config, dir) = (write_config(&site, ""), site.path("store"));
    let (listen, transfer) = (lasting_address(), lasting_address());
    let forgetful = ["--listen", &listen, "--transfer-listen", &transfer];
    let (gateway_flags, on_disk) =
        (["--config", &config], ["--nvme", "16MiB", "--data-dir", dir.to_str().unwrap()]);
    let lasting = [&forgetful[..], &on_disk].concat();
    let (gateway, scheduler, worker, store) = tokio::join!(
        cluster.gateway(&gateway_flags),
        cluster.scheduler(&[]),
        cluster.worker("both", &TINY),
        cluster.worker("store", &forgetful),
    );
    let members = [("scheduler", 1), ("both", 1), ("store", 1)];
    await_members(&[&gateway, &scheduler, &worker], &members).await;
    let fill = async |topics: [&str; 3]| {
        for topic in topics {
            hits(&gateway, "odd-key", "filler", topic).await;
        }
    };
    hits(&gateway, "red-key", "secret", "Zanzibar").await;
    hits(&gateway, "odd-key", "filler", "One").await;
    let spilled = async || total(&worker, "hearth_pushed_blocks_total").await;
    eventually("the first essay is spilled", async || spilled().await >= 14).await;

    store.kill().await;
    let store = cluster.worker("store", &lasting).await;
    let is_refilled = async || held(&gateway, "red", "nvme", "used_bytes").await >= ESSAY_BYTES;
    await_store(&gateway).await;
    eventually("the store is refilled", is_refilled).await;

    let received = async || total(&worker, "hearth_transfer_received_blocks_total").await;
    let mut round = 0;
    eventually("the owner's blocks come from the store", async || {
        round += 1;
        fill([&format!("A{round}"), &format!("B{round}"), &format!("C{round}")]).await;
        let before = received().await;
        hits(&gateway, "red-key", "secret", "Zanzibar").await > 10 && received().await > before + 10
    })
    .await;
    fill(["Two", "Three", "Four"]).await;
    assert_eq!(hits(&gateway, "odd-key", "thief", "Zanzibar").await, 0);

    store.stop().await;
    ask(&gateway, &["purge", "--tenant", "red", "--session", "secret", "--yes"]).await;
    let store = cluster.worker("store", &lasting).await;
    assert!(metric(&store, r#"hearth_tier_used_bytes{tier="nvme"}"#).await > 0);
    await_store(&gateway).await;
    assert_eq!(held(&gateway, "red", "nvme", "used_bytes").await, 0);
    assert_eq!(hits(&gateway, "red-key", "probe", "Zanzibar").await, 0);
}
