//! What moves from a prefill worker to a decoder, when, and what happens if it cannot.

use serde_json::json;

use crate::{
    cluster::{Cluster, await_members, placements},
    grpc::{Client, STORY, SYSTEM_PROMPT, turn},
    http::{completion, metric, total},
    server::{Server, Site, eventually},
};

const RECEIVED: &str = "hearth_transfer_received_blocks_total";
const HAND_OFFS: &str = "hearth_hand_off_seconds_count";

/// A gateway, a scheduler, a prefill worker and a decoder, with these flags for the last two.
async fn start(cluster: &Cluster<'_>, prefill: &[&str], decode: &[&str]) -> [Server; 4] {
    let (gateway, scheduler, prefill, decode) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&["--disaggregate", "always"]),
        cluster.worker("prefill", prefill),
        cluster.worker("decode", decode),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("prefill", 1), ("decode", 1)])
        .await;
    [gateway, scheduler, prefill, decode]
}

#[tokio::test]
async fn a_decoder_pulls_only_what_it_lacks_and_while_the_prefill_runs() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let [gateway, _scheduler, prefill, decode] =
        start(&cluster, &["--sim", "step=0.15,chunk=32"], &[]).await;
    let client = Client::new(&gateway);
    client.create("s", SYSTEM_PROMPT).await.unwrap();

    let mut whole_blocks_held = 0;
    for turn_id in ["1", "2"] {
        let before = total(&decode, RECEIVED).await;
        let reply = client.send(turn("s", turn_id, &STORY.repeat(16), 2)).await.unwrap();
        let tokens = u64::from(reply.usage().prompt_tokens);
        let lacking = tokens.div_ceil(32) - whole_blocks_held;
        assert_eq!(total(&decode, RECEIVED).await - before, lacking, "turn {turn_id}");
        // The reply's first token has its KV too.
        whole_blocks_held = (tokens + 1) / 32;
    }

    // This prompt takes half a minute.
    let before = total(&decode, RECEIVED).await;
    let prefilling = tokio::spawn(completion(&gateway, &STORY.repeat(700), json!({})).send());
    eventually("blocks arrive", async || total(&decode, RECEIVED).await > before + 1).await;
    assert_eq!(metric(&decode, HAND_OFFS).await, 2);
    assert!(!prefilling.is_finished());

    decode.kill().await;
    let pinned = async || metric(&prefill, r#"hearth_tier_pinned_bytes{tier="dram"}"#).await;
    eventually("a dead decoder holds nothing", async || pinned().await == 0).await;
}

#[tokio::test]
async fn blocks_that_cannot_be_pulled_are_computed_to_the_same_tokens() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let ask = async |gateway| Client::new(gateway).ask(SYSTEM_PROMPT, &STORY.repeat(40), 12).await;
    let alone = site.up(&["--engine", "sim"]).await;
    let expected = ask(&alone).await;

    // With no cluster secret there is no RDMA, whatever the machine has.
    let [gateway, _scheduler, prefill, decode] =
        start(&cluster, &[], &["--transport", "rdma"]).await;
    assert_eq!(ask(&gateway).await.bits(), expected.bits());
    assert_eq!(placements(&gateway, "prefill"), [prefill.address("listen")]);
    assert_eq!(metric(&decode, HAND_OFFS).await, 1);
    assert_eq!(total(&decode, RECEIVED).await, 0);
    assert!(total(&decode, "hearth_transfer_failures_total").await > 0);
}
