//! `status`, `pool`, `evictions`, `sessions` and the metrics.

use reqwest::Method;
use serde_json::json;

use super::{ODD, ask, command, hits, row, write_config};
use crate::{
    cluster::{Cluster, await_members},
    grpc::Client,
    http::{metric, request, total},
    server::{Site, error_of, output_of},
};

#[tokio::test]
async fn reports_add_up_by_tier_node_and_tenant_and_name_who_did_not_reply() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let config = ["--config", &write_config(&site, "")];
    // Room for two essays.
    let (gateway, worker, idle) = tokio::join!(
        cluster.gateway(&config),
        cluster.worker("both", &["--dram", "128KiB", "--eviction", "lru"]),
        cluster.worker("prefill", &[]),
    );
    await_members(&[&gateway], &[("both", 1), ("prefill", 1)]).await;
    for topic in ["One", "Two", "Three", "Four", "One"] {
        assert_eq!(hits(&gateway, "red-key", "s", topic).await, 0);
    }
    assert_eq!(hits(&gateway, "odd-key", "s", "One").await, 0);
    assert!(hits(&gateway, "odd-key", "s", "One").await > 10);

    let pool = ask(&gateway, &["pool"]).await;
    let [red, odd] = ["red", ODD].map(|name| row(&pool["tenants"], "tenant", name));
    let used = |of: &serde_json::Value| of["tiers"][0]["used_bytes"].as_u64().unwrap();
    let node = row(&pool["nodes"], "address", worker.address("listen"));
    assert_eq!([used(red) + used(odd), used(node)], [used(&pool); 2]);
    assert!((0.49..0.5).contains(&odd["hit_rate"].as_f64().unwrap()), "{odd}");
    assert_eq!(pool["cached_tokens"], total(&gateway, "hearth_cached_tokens_total").await);
    let series = r#"hearth_tenant_used_bytes{tenant="日本 \"x\"\\",tier="dram"}"#;
    let scrape = async |key| {
        let page = request(&gateway, Method::GET, "/metrics").bearer_auth(key).send().await;
        page.unwrap().text().await.unwrap()
    };
    assert!(scrape("operator-key").await.contains(&format!("{series} {}\n", used(odd))));
    assert!(!scrape("red-key").await.contains("tenant="));

    let evictions = ask(&gateway, &["evictions"]).await;
    let evicted = row(&evictions["evictions"], "reason", "capacity");
    assert!((10..20).contains(&evicted["wanted_again_blocks"].as_u64().unwrap()), "{evicted}");
    let series = r#"hearth_evicted_blocks_total{tier="dram",reason="capacity"}"#;
    assert_eq!(evicted["blocks"], metric(&worker, series).await);

    Client::with_key(&gateway, "odd-key").create("mine", "").await.unwrap();
    assert_eq!(ask(&gateway, &["sessions"]).await["sessions"][0]["tenant"], ODD);
    let as_tenant = |arguments| {
        let mut command = command(&gateway, arguments);
        command.env_remove("HEARTH_OPERATOR_KEY").env("HEARTH_API_KEY", "red-key");
        command
    };
    let own = output_of(as_tenant(&["pool"]), "").await;
    assert!(own.contains("red") && !own.contains("日本") && !own.contains("NODE"), "{own}");
    for arguments in [&["status"][..], &["purge", "--tenant", "red", "--yes"], &["drain", "any"]] {
        assert!(error_of(as_tenant(arguments)).await.contains("operator"));
    }

    idle.pause();
    let silent = json!(idle.address("listen"));
    let pool = ask(&gateway, &["pool", "--wait", "1s"]).await;
    assert_eq!(
        (&pool["silent"][0]["address"], pool["nodes"].as_array().unwrap().len()),
        (&silent, 1)
    );
    let text = output_of(command(&gateway, &["evictions", "--wait", "1s"]), "").await;
    assert!(
        text.contains(&format!("did not reply:\n  prefill {}", idle.address("listen"))),
        "{text}"
    );
    idle.resume();

    let status = ask(&gateway, &["status"]).await;
    assert_eq!(status["state"], "degraded", "there is no scheduler");
    assert_eq!(row(&status["members"], "role", "both")["state"], "ready");
    worker.kill().await;
    assert!(error_of(command(&gateway, &["status"])).await.contains("no worker can decode"));
}
