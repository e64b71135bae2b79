//! What a worker asks of vLLM, and what it makes of vLLM's answers and failures.

use std::{collections::BTreeSet, fs};

use hearth_proto::v1::Tier;
use serde_json::{Value, json};

use super::{index::Index, stand_in::StandIn, worker};
use crate::{
    cluster::{Cluster, await_members, placements},
    grpc::{Client, Reply, STORY, SYSTEM_PROMPT},
    http::{body_of, completion, metric, total},
    processes::write_other_model,
    server::{MODEL, Server, Site, error_of, eventually, hearth, output_of},
};

async fn pair(cluster: &Cluster<'_>, role: &str) -> (StandIn, Server) {
    let vllm = StandIn::start().await;
    let worker = worker(cluster, role, &vllm.url, &[]).await;
    vllm.join(&worker).await;
    (vllm, worker)
}

async fn ask(client: &Client, subject: &str) -> Reply {
    client.ask(SYSTEM_PROMPT, &format!("{subject} {}", STORY.repeat(20)), 4).await
}

/// All that can be cached of a prompt.
fn whole_blocks(reply: &Reply) -> u32 {
    (reply.usage().prompt_tokens - 1) / 32 * 32
}

#[tokio::test]
async fn every_shard_moves_from_a_prefill_vllm_to_a_decoding_one() {
    let site = Site::shared().await;
    let cluster = Cluster::start(&site).await;
    let (gateway, scheduler, (prefiller, prefill), (decoder, decode)) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&["--disaggregate", "always"]),
        pair(&cluster, "prefill"),
        pair(&cluster, "decode"),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("prefill", 1), ("decode", 1)])
        .await;
    let client = Client::new(&gateway);
    let cold = ask(&client, "Owls.").await;
    assert_eq!(placements(&gateway, "prefill"), [prefill.address("listen")]);
    assert_eq!(cold.usage().cached_tokens, 0, "a hand-off is no cache hit");
    assert_eq!(prefiller.engine().await.requests[0]["max_tokens"], 1);
    let moved = total(&decode, "hearth_transfer_received_blocks_total").await;
    assert_eq!(moved, u64::from(cold.usage().prompt_tokens / 32 * 2));
    let warm = ask(&client, "Owls.").await;
    assert_eq!(warm.cached_from(Tier::Hbm), whole_blocks(&cold));

    // Without its prefill worker's vLLM and its own pool, the decoder computes the same reply.
    prefiller.engine().await.crash();
    decoder.engine().await.model.pool = None;
    decoder.engine().await.evict(usize::MAX).await;
    let alone = ask(&client, "Owls.").await;
    assert_eq!(alone.usage().cached_tokens, 0);
    assert_eq!([warm.bits(), alone.bits()], [cold.bits(), cold.bits()]);
    assert_eq!(metric(&decode, "hearth_hand_off_seconds_count").await, 2);
}

#[tokio::test]
async fn the_index_and_the_usage_follow_vllm_through_gaps_and_restarts() {
    let site = Site::shared().await;
    let cluster = Cluster::start(&site).await;
    let (gateway, (vllm, worker)) = tokio::join!(cluster.gateway(&[]), pair(&cluster, "both"));
    await_members(&[&gateway], &[("both", 1)]).await;
    let client = Client::new(&gateway);
    let cold = ask(&client, "Owls.").await;
    let (all, mut index) = (whole_blocks(&cold), Index::of(&worker));
    index.reaches(vllm.fingerprints().await).await;
    let tiers = async || {
        let reply = ask(&client, "Owls.").await;
        assert_eq!(reply.bits(), cold.bits());
        (reply.cached_from(Tier::Hbm), reply.cached_from(Tier::Dram))
    };
    vllm.engine().await.evict(2).await;
    index.reaches(vllm.fingerprints().await).await;

    // The last batch is lost, with the counts in it.
    vllm.engine().await.is_muted = true;
    assert_eq!(tiers().await, (all - 64, 64));
    // Then one that a later batch shows to be missing.
    vllm.engine().await.evict(1).await;
    vllm.engine().await.is_muted = false;
    vllm.engine().await.evict(2).await;
    index.reaches(vllm.fingerprints().await).await;
    assert_eq!(tiers().await, (all - 96, 96));

    // One that cannot be replayed.
    vllm.engine().await.batches.push(None);
    vllm.engine().await.evict(0).await;
    index.reaches(BTreeSet::new()).await;
    assert_eq!(tiers().await, (0, all));
    index.reaches(vllm.fingerprints().await).await;

    vllm.engine().await.crash();
    worker.logged("lost vLLM").await;
    vllm.engine().await.is_up = true;
    worker.logged("vLLM is back").await;
    index.reaches(BTreeSet::new()).await;
    assert_eq!(tiers().await, (0, all));
    assert_eq!(tiers().await, (all, 0));

    let session = client.create("", SYSTEM_PROMPT).await.unwrap();
    let words = ["purge", "--tenant", "default", "--session", &session, "--yes"];
    output_of(hearth(&[&words[..], &["--endpoint", &gateway.grpc]].concat()), "").await;
    assert_eq!(tiers().await, (0, all), "vLLM cannot drop one session, so it reloads all others");

    vllm.engine().await.crash();
    eventually("it is lost again", async || worker.log().matches("lost vLLM").count() == 2).await;
    vllm.engine().await.description()["key_root"] = "22".repeat(32).into();
    vllm.engine().await.is_up = true;
    worker.logged("error: vLLM has restarted, and it has other weights").await;
}

#[tokio::test]
async fn a_turn_leaves_a_vllm_that_is_healthy_and_stuck() {
    let site = Site::shared().await;
    let (cluster, vllm) = tokio::join!(Cluster::start(&site), StandIn::start());
    let impatient = worker(&cluster, "both", &vllm.url, &["--stall-timeout", "500ms"]);
    let (gateway, worker) = tokio::join!(cluster.gateway(&[]), impatient);
    vllm.join(&worker).await;
    await_members(&[&gateway], &[("both", 1)]).await;
    let client = Client::new(&gateway);
    let expected = ask(&client, "Owls.").await;

    let losses = worker.log().matches("has computed no token").count();
    vllm.engine().await.is_stuck.send_replace(true);
    let (reply, ()) = tokio::join!(ask(&client, "Owls."), async {
        let is_noticed = async || worker.log().matches("has computed no token").count() > losses;
        eventually("it is noticed", is_noticed).await;
        vllm.engine().await.is_stuck.send_replace(false);
    });
    assert_eq!(reply.bits(), expected.bits());
    assert!(metric(&gateway, "hearth_failovers_total").await > 0);
}

#[tokio::test]
async fn a_reply_with_tools_goes_on_after_its_worker_as_long_as_it_keeps_to_its_grammar() {
    const WORD: u64 = 8211;
    const CONTROL_TOKEN: u64 = 1;
    let site = Site::shared().await;
    let cluster = Cluster::start(&site).await;
    let gateway = cluster.gateway(&[]).await;
    for (later_token, ending) in [(WORD, r#""length""#), (CONTROL_TOKEN, "has left its schema")] {
        let (first, doomed) = pair(&cluster, "both").await;
        first.engine().await.only_token = Some(WORD);
        await_members(&[&gateway], &[("both", 1)]).await;
        let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
        let fields = json!({ "stream": true, "max_tokens": 100, "tools": tools });
        let second = StandIn::start().await;
        second.engine().await.only_token = Some(later_token);
        let mut reply = completion(&gateway, "Hi", fields).send().await.unwrap();
        while !String::from_utf8_lossy(&reply.chunk().await.unwrap().unwrap()).contains(" keeps") {}

        doomed.kill().await;
        let heir = worker(&cluster, "both", &second.url, &[]).await;
        second.join(&heir).await;
        let rest = reply.text().await.unwrap();
        assert!(rest.contains(ending) && !rest.contains("im_start"), "{rest}");
        assert!(first.engine().await.requests[0]["structured_outputs"].is_object());
        assert!(second.engine().await.requests[0]["structured_outputs"].is_null());
        heir.stop().await;
        await_members(&[&gateway], &[("both", 0)]).await;
    }
}

#[tokio::test]
async fn tenants_stay_apart_and_a_request_reaches_vllm_whole() {
    let site = Site::shared().await;
    let cluster = Cluster::start(&site).await;
    let config = site.path("hearth.toml");
    let tenant = |name| format!("[[tenant]]\nname = '{name}'\napi_keys = ['{name}-key']\n");
    fs::write(&config, tenant("red") + &tenant("blue")).unwrap();
    let flags = ["--config", config.to_str().unwrap()];
    let (gateway, (vllm, _worker)) = tokio::join!(cluster.gateway(&flags), pair(&cluster, "both"));
    await_members(&[&gateway], &[("both", 1)]).await;
    let (red, blue) =
        (Client::with_key(&gateway, "red-key"), Client::with_key(&gateway, "blue-key"));
    let first = ask(&red, "Owls.").await;
    assert_eq!(ask(&blue, "Owls.").await.usage().cached_tokens, 0);
    assert_eq!(ask(&red, "Owls.").await.usage().cached_tokens, whole_blocks(&first));

    let fields = json!({
        "stream": true, "max_tokens": 8000, "temperature": 0.5, "top_p": 0.25, "seed": 7,
        "response_format": { "type": "json_object" },
    });
    let reply = completion(&gateway, "Hi", fields).bearer_auth("red-key").send().await.unwrap();
    let sent = vllm.engine().await.requests.pop().unwrap();
    let settings = ["temperature", "top_p", "top_k", "seed", "stop_token_ids", "ignore_eos"];
    assert_eq!(json!(settings.map(|name| &sent[name])), json!([0.5, 0.25, 0, 7, [2], true]));
    let grammar = sent["structured_outputs"]["grammar"].as_str().unwrap();
    assert!(grammar.contains("%json") && !grammar.contains("unicode_escapes"), "{grammar}");
    drop(reply);
    let is_aborted = async || vllm.engine().await.streaming.upgrade().is_none();
    eventually("the request is aborted", is_aborted).await;
}

#[tokio::test]
async fn any_model_is_served_and_what_cannot_work_is_refused_by_name() {
    let site = Site::shared().await;
    let cluster = Cluster::start(&site).await;
    let described = |field| format!("/kv_transfer_params/hearth/{field}");
    let refusal = async |(path, value, advice): (String, Value, &str)| {
        let vllm = StandIn::start().await;
        *vllm.engine().await.probed.pointer_mut(&path).unwrap() = value;
        let command = cluster.command(&["worker", "--engine", "vllm"], &["--vllm", &vllm.url]);
        let error = error_of(command).await;
        assert!(error.contains(advice), "{error}");
    };
    let cases = [
        ("/kv_transfer_params".to_owned(), Value::Null, "--kv-transfer-config"),
        ("/choices/0/prompt_token_ids".to_owned(), json!([1]), "tokenizer"),
        (described("block_tokens"), json!(16), "--block-size 32"),
        (described("layer_groups"), json!(2), "--disable-hybrid-kv-cache-manager"),
        (described("events"), json!("tcp://*:5557"), "--kv-events-config"),
    ];
    futures::future::join_all(cases.map(refusal)).await;
    assert!(error_of(site.up_command(&["--engine", "vllm"])).await.contains("hearth worker"));
    let mut with_hbm = hearth(&["worker", "--engine", "vllm", "--hbm", "1GiB"]);
    with_hbm.args(["--etcd", &cluster.etcd.url]).env("HEARTH_DATA_DIR", site.path("hbm"));
    assert!(error_of(with_hbm).await.contains("--hbm"));

    let vllm = StandIn::start().await;
    vllm.engine().await.description()["grammar_backend"] = "xgrammar".into();
    // A model that only vLLM knows, without its weights.
    let folder = site.path("model");
    write_other_model(&folder).await;
    fs::write(folder.join("config.json"), r#"{"model_type": "deepseek_v3"}"#).unwrap();
    let flags = ["--model", folder.to_str().unwrap(), "--served-name", MODEL];
    let (gateway, _worker) =
        tokio::join!(cluster.gateway(&flags), worker(&cluster, "both", &vllm.url, &flags));
    await_members(&[&gateway], &[("both", 1)]).await;
    body_of(completion(&gateway, "Hi", json!({})), 200).await;
    let fields = json!({ "response_format": { "type": "json_object" } });
    let refusal = body_of(completion(&gateway, "Hi", fields), 400).await;
    assert!(refusal.to_string().contains("--structured-outputs-config"), "{refusal}");
}
