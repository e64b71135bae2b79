//! Quotas, `pin` and `drain`.

use super::{ODD, ask, command, held, hits, row, write_config};
use crate::{
    cluster::{Cluster, await_members, placements},
    server::{Site, error_of, eventually},
};

#[tokio::test]
async fn a_quota_costs_only_its_tenant_and_spares_a_pin() {
    const QUOTA_BYTES: u64 = 128 << 10;
    let site = Site::shared().await;
    let config = write_config(&site, "pool_bytes = '128KiB'\npin_bytes = '80KiB'\n");
    let server = site.up(&["--engine", "sim", "--sim", "cost=0", "--config", &config]).await;
    let pin = |session| ["pin", session, "--tenant", "red"];
    hits(&server, "odd-key", "other", "One").await;
    for topic in ["Pinned", "Refused"] {
        hits(&server, "red-key", topic, topic).await;
    }
    let pinned = ask(&server, &pin("Pinned")).await;
    let leased = async || held(&server, "red", "nvme", "leased_bytes").await;
    eventually("the pin is counted", async || pinned["bytes"] == leased().await).await;
    assert!(error_of(command(&server, &pin("Refused"))).await.contains("pin_bytes of 80.0 KiB"));
    assert!(error_of(command(&server, &pin("Unknown"))).await.contains("remembers no"));

    for topic in ["One", "Two", "Three"] {
        hits(&server, "red-key", topic, topic).await;
    }
    for tier in ["dram", "nvme"] {
        let is_within = async || held(&server, "red", tier, "used_bytes").await <= QUOTA_BYTES;
        eventually("the tenant is within its quota", is_within).await;
    }
    let evictions = ask(&server, &["evictions"]).await;
    assert!(row(&evictions["evictions"], "reason", "quota")["blocks"].as_u64() > Some(20));
    assert!(hits(&server, "red-key", "Pinned", "Pinned").await > 10);
    assert!(hits(&server, "odd-key", "other", "One").await > 10);
    assert_eq!(held(&server, ODD, "nvme", "leased_bytes").await, 0);

    ask(&server, &[&pin("Pinned")[..], &["--release"]].concat()).await;
    assert_eq!(leased().await, 0);
}

#[tokio::test]
async fn a_pin_takes_the_latest_prompt_of_any_gateway_and_the_last_live_decoder_is_spared() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (one, worker) = tokio::join!(cluster.gateway(&[]), cluster.worker("both", &[]));
    let other = cluster.gateway(&[]).await;
    await_members(&[&one, &other], &[("both", 1)]).await;
    hits(&other, "", "s", "Short").await;
    let long = "Long. ".repeat(300);
    hits(&one, "", "s", &long).await;
    let long_blocks = hits(&one, "", "s", &long).await;
    let pinned = ask(&other, &["pin", "s"]).await;
    assert!(long_blocks > 20 && pinned["tokens"].as_u64() >= Some(32 * long_blocks), "{pinned}");
    ask(&other, &["pin", "s", "--release"]).await;
    assert_eq!(held(&one, "default", "dram", "leased_bytes").await, 0);

    let doomed = cluster.worker("both", &[]).await;
    await_members(&[&one], &[("both", 2)]).await;
    doomed.kill().await;
    assert!(
        error_of(command(&one, &["drain", worker.address("listen")])).await.contains("--force")
    );
}

#[tokio::test]
async fn a_drained_worker_hands_on_its_sessions_and_stays_out_of_service() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (gateway, first, second) = tokio::join!(
        cluster.gateway(&[]),
        cluster.worker("both", &[]),
        cluster.worker("both", &[])
    );
    await_members(&[&gateway, &first, &second], &[("both", 2)]).await;
    hits(&gateway, "", "s", "One").await;
    let holder = placements(&gateway, "decode").remove(0);
    let (drained, heir) =
        if holder == first.address("listen") { (first, second) } else { (second, first) };

    assert!(error_of(command(&gateway, &["drain", "127.0.0.1"])).await.contains("add the port"));
    assert_eq!(ask(&gateway, &["drain", &holder]).await["drained"], holder);
    await_members(&[&gateway], &[("both", 1)]).await;
    assert!(hits(&gateway, "", "s", "One").await > 10);
    assert_eq!(placements(&gateway, "decode")[1], heir.address("listen"));
    let status = ask(&gateway, &["status"]).await;
    assert_eq!(row(&status["members"], "address", &holder)["state"], "draining");
    assert!(
        error_of(command(&gateway, &["drain", heir.address("listen")])).await.contains("--force")
    );
    drained.stop().await;
}
