//! The roles as separate processes, when nothing fails.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, Conversations, await_members, placements, pool_bytes},
    grpc::{Client, STORY, SYSTEM_PROMPT, long_turn, turn},
    http::{self, body_of, completion, metric, total},
    server::{MODEL, Server, Site, eventually},
};

#[tokio::test]
async fn separate_prefill_and_decode_processes_give_the_tokens_of_one() {
    async fn converse(gateway: &Server) -> Vec<Vec<(u32, u32)>> {
        let client = Client::new(gateway);
        client.create("s", SYSTEM_PROMPT).await.unwrap();
        let first = client.send(turn("s", "1", &[STORY; 8].join(" "), 12)).await.unwrap();
        let second = client.send(turn("s", "2", "Go on.", 12)).await.unwrap();
        assert!(second.usage().cached_tokens >= first.usage().prompt_tokens);
        vec![first.bits(), second.bits()]
    }
    let site = Site::new().await;
    let embedded = site.up(&["--disaggregate", "never"]).await;
    let expected = converse(&embedded).await;
    embedded.kill().await;

    let cluster = Cluster::start(&site).await;
    let (gateway, scheduler, prefill, decode) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&["--disaggregate", "always"]),
        cluster.worker("prefill", &[]),
        cluster.worker("decode", &[]),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("prefill", 1), ("decode", 1)])
        .await;
    assert_eq!(converse(&gateway).await, expected);
    assert_eq!(placements(&gateway, "prefill"), [prefill.address("listen"); 2]);
    assert!(total(&decode, "hearth_transfer_received_blocks_total").await > 3);
    assert!((30 << 20..=32 << 20).contains(&pool_bytes(&gateway, "capacity_bytes").await));

    gateway.stop().await;
    scheduler.stop().await;
    prefill.stop().await;
    let log = decode.stop().await;
    assert_eq!(log.matches("took a hand-off").count(), 2, "{log}");
}

#[tokio::test]
async fn two_models_share_a_cluster_and_a_gateway_needs_no_weights() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let folder = site.path("other");
    let other_model = ["--model", folder.to_str().unwrap()];
    let named =
        [&other_model[..], &["--served-name", "other", "--sim", "cost=0,window=999"]].concat();
    let (gateway, scheduler, worker) =
        tokio::join!(cluster.gateway(&[]), cluster.scheduler(&[]), cluster.worker("both", &[]));
    write_other_model(&folder).await;
    let (other_gateway, misnamed, other_worker) = tokio::join!(
        cluster.gateway(&named[..4]),
        cluster.gateway(&other_model),
        cluster.worker("both", &named),
    );
    let everyone = [&gateway, &other_gateway, &misnamed, &scheduler];
    await_members(&everyone, &[("scheduler", 1), ("both", 2)]).await;

    for (gateway, worker) in [(&gateway, &worker), (&other_gateway, &other_worker)] {
        assert!(Conversations::start(gateway).await.advance().await);
        let decoders = placements(gateway, "decode");
        assert!(decoders.iter().all(|placed| placed == worker.address("listen")), "{decoders:?}");
    }
    let models: Value = http::get(&other_gateway, "/v1/models").await.json().await.unwrap();
    assert_eq!(models["data"][0]["id"], "other");
    assert_eq!(models["data"][0]["max_model_len"], 999);
    let refusal = body_of(completion(&misnamed, "Hi", json!({ "model": null })), 503).await;
    assert!(refusal["error"]["message"].as_str().unwrap().contains("--served-name"), "{refusal}");
}

/// The test model's tokenizer, with other settings and no weights.
pub async fn write_other_model(folder: &Path) {
    let (owner, name) = MODEL.split_once('/').unwrap();
    let repository = hf_hub::HFClient::new().unwrap().model(owner, name);
    let cached = repository.snapshot_download().local_files_only(true).send().await.unwrap();
    fs::create_dir(folder).unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(cached.join(file), folder.join(file)).unwrap();
    }
    let config = fs::read_to_string(cached.join("config.json")).unwrap();
    let mut config: Value = serde_json::from_str(&config).unwrap();
    config["num_hidden_layers"] = 2.into();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

#[tokio::test]
async fn hanging_up_in_either_phase_leaves_nothing_pinned() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    // Left alone, the long prompt and the long reply would each outlast the test's patience.
    let (gateway, scheduler, _prefill, _decode) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&["--disaggregate", "always"]),
        cluster.worker("prefill", &["--sim", "step=0.7,chunk=32"]),
        cluster.worker("decode", &["--sim", "step=0.05"]),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("prefill", 1), ("decode", 1)])
        .await;
    let pinned = async || pool_bytes(&gateway, "pinned_bytes").await;
    let fields = json!({ "stream": true, "max_tokens": 8000 });

    let decoding = completion(&gateway, "Hi", fields.clone()).send().await.unwrap();
    assert!(pinned().await > 0);
    drop(decoding);
    eventually("the reply is freed", async || pinned().await == 0).await;

    let prefilling = tokio::spawn(completion(&gateway, &STORY.repeat(700), fields).send());
    eventually("the prefill has begun", async || pinned().await > 0).await;
    prefilling.abort();
    eventually("the prompt is freed", async || pinned().await == 0).await;
    assert_eq!(metric(&gateway, "hearth_turns_total{outcome=\"cancelled\"}").await, 2);
}

#[tokio::test]
async fn a_stopping_gateway_finishes_its_turns() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let data_dir = site.path("gateway");
    let flags = ["--data-dir", data_dir.to_str().unwrap()];
    let (gateway, _worker) = tokio::join!(cluster.gateway(&flags), cluster.worker("both", &flags));
    await_members(&[&gateway], &[("both", 1)]).await;
    let client = Client::new(&gateway);
    let request = long_turn(&client, STORY).await;
    client.start(request.clone()).await.unwrap().message().await.unwrap();
    gateway.stop().await;

    let gateway = cluster.gateway(&flags).await;
    let (_, turns) = Client::new(&gateway).read(&request.session_id).await.unwrap();
    assert_eq!(turns[0].result.as_ref().unwrap().output_tokens, request.max_tokens());
}
