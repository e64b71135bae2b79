//! Purged data stays gone, also on a node that was down.

use std::{fs, path::Path};

use reqwest::Method;
use serde_json::json;
use tonic::Code;

use super::{ODD, ask, command, essay, held, hits, write_config};
use crate::{
    cluster::{Cluster, await_members},
    grpc::{Client, SYSTEM_PROMPT, turn},
    http::{body_of, request},
    server::{MODEL, Server, Site, error_of, output_of},
};

fn is_in_files(dir: &Path, text: &str) -> bool {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).any(|path| match path.is_dir() {
        true => is_in_files(&path, text),
        false => String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text),
    })
}

async fn store_session(gateway: &Server, key: &'static str, id: &str, topic: &str) {
    let client = Client::with_key(gateway, key);
    client.create(id, SYSTEM_PROMPT).await.unwrap();
    client.send(turn(id, "1", &essay(topic), 1)).await.unwrap();
}

async fn is_stored(gateway: &Server, key: &'static str, id: &str) -> bool {
    let read = Client::with_key(gateway, key).read(id).await;
    read.inspect_err(|status| assert_eq!(status.code(), Code::NotFound)).is_ok()
}

#[tokio::test]
async fn a_worker_and_a_gateway_that_were_down_drop_what_was_purged_before_they_serve() {
    let site = Site::shared().await;
    let mut cluster = Cluster::simulated(&site).await;
    let (config, [home_dir, other_dir]) =
        (write_config(&site, ""), ["home", "other"].map(|name| site.path(name)));
    let [home_flags, other_flags] = [&home_dir, &other_dir]
        .map(|dir| ["--config", &config, "--data-dir", dir.to_str().unwrap()]);
    let worker_flags = [&home_flags[..], &["--nvme", "16MiB"]].concat();
    let (home, other, worker) = tokio::join!(
        cluster.gateway(&home_flags),
        cluster.gateway(&other_flags),
        cluster.worker("both", &worker_flags),
    );
    await_members(&[&home], &[("both", 1)]).await;
    store_session(&home, "red-key", "secret", "Zanzibar").await;
    store_session(&home, "red-key", "kept", "Kilimanjaro").await;
    store_session(&home, "odd-key", "kept", "Timbuktu").await;
    tokio::join!(home.stop(), worker.stop());
    assert!(is_in_files(&home_dir, "Zanzibar") && is_in_files(&home_dir, "Timbuktu"));

    let purged = ask(&other, &["purge", "--tenant", "red", "--session", "secret", "--yes"]).await;
    assert_eq!(purged["pending"][0]["role"], "gateway", "{purged}");
    // The gateway that knows of a purge puts it back into an etcd that has lost it.
    cluster.etcd.kill().await;
    cluster.etcd.start_empty().await;
    let purged = ask(&other, &["purge", "--tenant", ODD, "--yes"]).await;
    assert!(!purged["pending"].to_string().contains("etcd"), "{purged}");
    other.stop().await;

    let (home, _worker) =
        tokio::join!(cluster.gateway(&home_flags), cluster.worker("both", &worker_flags));
    assert!(!is_in_files(&home_dir, "Zanzibar") && !is_in_files(&home_dir, "Timbuktu"));
    assert!(
        !is_stored(&home, "red-key", "secret").await && !is_stored(&home, "odd-key", "kept").await
    );
    assert!(is_stored(&home, "red-key", "kept").await);
    await_members(&[&home], &[("both", 1)]).await;
    assert_eq!(held(&home, ODD, "nvme", "used_bytes").await, 0);
    assert_eq!(hits(&home, "red-key", "probe", "Zanzibar").await, 0);
    assert_eq!(hits(&home, "odd-key", "probe", "Timbuktu").await, 0);
    assert!(hits(&home, "red-key", "probe", "Kilimanjaro").await > 10);
}

#[tokio::test]
async fn a_purge_counts_the_sessions_of_other_models_too() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let flags = ["--served-name", "other"];
    let (home, _worker) = tokio::join!(cluster.gateway(&flags), cluster.worker("both", &flags));
    await_members(&[&home], &[("both", 1)]).await;
    store_session(&home, "", "stored", "Zanzibar").await;
    let gateway = cluster.gateway(&[]).await;
    let purged = ask(&gateway, &["purge", "--session", "stored", "--yes"]).await;
    assert!(purged["stored_sessions"] == 1 && !is_stored(&home, "", "stored").await, "{purged}");
}

#[tokio::test]
async fn a_purge_asks_first_takes_only_its_session_and_outlasts_a_crash() {
    let site = Site::shared().await;
    let flags = ["--engine", "sim", "--sim", "cost=0"];
    let server = site.up(&flags).await;
    let respond = async |session: &str, previous: Option<&str>, status| {
        let body = json!({ "model": MODEL, "input": essay(session), "max_output_tokens": 16, "previous_response_id": previous });
        let request = request(&server, Method::POST, "/v1/responses").json(&body);
        let reply = body_of(request.header("x-session-id", session), status).await;
        reply["id"].as_str().unwrap_or_default().to_owned()
    };
    let (secret, kept) = (respond("secret", None, 200).await, respond("kept", None, 200).await);
    for session in ["secret", "kept"] {
        assert_eq!(hits(&server, "", session, session).await, 0);
    }

    let purge = || command(&server, &["purge", "--session", &secret]);
    assert!(error_of(purge()).await.contains("nothing was purged"));
    assert!(hits(&server, "", "secret", "secret").await > 10);
    assert!(output_of(purge(), "y\n").await.contains("Purged session \"secret\""));
    assert!(error_of(command(&server, &["explain", "secret"])).await.contains("remembers no"));
    respond("secret", Some(&secret), 400).await;
    respond("kept", Some(&kept), 200).await;
    assert!(hits(&server, "", "kept", "kept").await > 10);
    assert_eq!(hits(&server, "", "secret", "secret").await, 0);
    assert!(hits(&server, "", "secret", "secret").await > 10, "the name can be used again");

    store_session(&server, "", "stored", "Zanzibar").await;
    let purged = ask(&server, &["purge", "--tenant", "default", "--yes"]).await;
    assert_eq!((&purged["stored_sessions"], &purged["pending"]), (&json!(1), &json!([])));
    assert_eq!(held(&server, "default", "dram", "used_bytes").await, 0);
    store_session(&server, "", "stored", "Afterwards").await;
    server.kill().await;

    let server = site.up(&flags).await;
    assert_eq!(hits(&server, "", "kept", "kept").await, 0);
    assert!(is_stored(&server, "", "stored").await && !is_in_files(&site.path("data"), "Zanzibar"));
}
