//! The cache never changes the output. Each path is also shown to have been taken.

use std::time::Duration;

use futures::future::join_all;
use hearth_proto::v1::Tier;
use tokio::sync::OnceCell;

use crate::{
    grpc::{Client, Reply},
    http::metric,
    server::Site,
};

/// Lengths around one and two blocks. Each has its own one-token system prompt, so that they share
/// no more than `SHARED_TOKENS`. The chat template makes a prompt of one token impossible.
const PROMPTS: [(u32, &str); 6] =
    [(31, "red"), (32, "green"), (33, "blue"), (63, "white"), (64, "black"), (65, "yellow")];
const SHARED_TOKENS: u32 = 3;
/// The template's tokens and the system prompt's.
const FRAME_TOKENS: u32 = 15;
const REPLY_TOKENS: u32 = 4;

async fn ask(client: &Client, (length, system_prompt): (u32, &str)) -> Reply {
    let words = ["count", "the", "old", "ships", "in", "our", "harbor"].into_iter().cycle();
    let words: Vec<_> = words.take((length - FRAME_TOKENS) as usize).collect();
    let reply = client.ask(system_prompt, &words.join(" "), REPLY_TOKENS).await;
    assert_eq!(reply.usage().prompt_tokens, length);
    reply
}

async fn one_by_one(client: &Client) -> Vec<Reply> {
    let mut replies = Vec::new();
    for prompt in PROMPTS {
        replies.push(ask(client, prompt).await);
    }
    replies
}

async fn all_at_once(client: &Client) -> Vec<Reply> {
    join_all(PROMPTS.map(|prompt| ask(client, prompt))).await
}

/// What one worker gives for each prompt, alone and from an empty pool.
async fn cold(site: &Site) -> &'static [Reply] {
    static COLD: OnceCell<Vec<Reply>> = OnceCell::const_new();
    COLD.get_or_init(async || {
        let server = site.up(&["--prefill", "0", "--nvme", "0"]).await;
        let replies = one_by_one(&Client::new(&server)).await;
        server.kill().await;
        assert!(replies.iter().all(|reply| reply.usage().cached_tokens <= SHARED_TOKENS));
        replies
    })
    .await
}

#[track_caller]
fn assert_same(replies: &[Reply], cold: &[Reply]) {
    for (reply, cold) in replies.iter().zip(cold) {
        assert_eq!((&reply.text, reply.bits()), (&cold.text, cold.bits()), "{:?}", reply.usage());
    }
}

#[track_caller]
fn assert_all_but_one_token_from(tier: Tier, replies: &[Reply]) {
    for reply in replies {
        let usage = reply.usage();
        assert_eq!(reply.cached_from(tier), usage.prompt_tokens - 1, "{usage:?}");
        assert_eq!(usage.cached_tokens, usage.prompt_tokens - 1);
    }
}

#[tokio::test]
async fn batched_warm_and_after_kill_9() {
    let site = Site::new().await;
    let cold = cold(&site).await;
    let server = site.up(&[]).await;
    let client = Client::new(&server);
    assert_same(&all_at_once(&client).await, cold);

    let warm = one_by_one(&client).await;
    assert_same(&warm, cold);
    assert_all_but_one_token_from(Tier::Dram, &warm);

    // An idle node promises to have every block on disk by then.
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(metric(&server, r#"hearth_pool_pinned_bytes{tier="dram"}"#).await, 0);
    server.kill().await;

    let server = site.up(&[]).await;
    let restored = one_by_one(&Client::new(&server)).await;
    assert_same(&restored, cold);
    assert_all_but_one_token_from(Tier::Nvme, &restored);
    server.kill().await;
}

#[tokio::test]
async fn from_nvme_when_memory_holds_only_a_few_blocks() {
    let site = Site::new().await;
    let cold = cold(&site).await;
    let server = site.up(&["--dram", "5MiB"]).await;
    let client = Client::new(&server);
    assert_same(&all_at_once(&client).await, cold);

    let again = one_by_one(&client).await;
    assert_same(&again, cold);
    assert!(again.iter().any(|reply| reply.cached_from(Tier::Nvme) > SHARED_TOKENS));
    server.kill().await;
}

#[tokio::test]
async fn with_and_without_a_hand_off_between_several_workers() {
    let site = Site::new().await;
    let cold = cold(&site).await;
    for (mode, hand_offs) in [("always", 2 * PROMPTS.len()), ("never", 0)] {
        let flags = ["--prefill", "2", "--decode", "3", "--disaggregate", mode, "--nvme", "0"];
        let server = site.up(&flags).await;
        let client = Client::new(&server);
        assert_same(&all_at_once(&client).await, cold);

        let warm = all_at_once(&client).await;
        assert_same(&warm, cold);
        assert_all_but_one_token_from(Tier::Dram, &warm);

        let log = server.kill().await;
        assert_eq!(log.matches("took a hand-off").count(), hand_offs, "{log}");
    }
}
