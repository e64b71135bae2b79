//! Overload is refused before any work is spent on it, and a retry is served.

use reqwest::Method;
use serde_json::json;
use tonic::Code;

use crate::{
    grpc::{Client, STORY, SYSTEM_PROMPT, turn},
    http::{completion, metric, request},
    server::{MODEL, Site, eventually},
};

#[tokio::test]
async fn a_turn_that_would_be_late_is_refused_in_every_dialect_and_served_when_it_returns() {
    let site = Site::shared().await;
    let slow = "cost=0,step=0.3,chunk=32,window=100000";
    let flags = ["--engine", "sim", "--sim", slow, "--prefill", "0", "--ttft-target", "1ms"];
    let server = site.up(&flags).await;
    let client = Client::new(&server);
    client.create("s", SYSTEM_PROMPT).await.unwrap();
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    let dialects = [
        ("chat/completions", json!({ "model": MODEL, "messages": messages, "max_tokens": 1 })),
        ("messages", json!({ "model": MODEL, "messages": messages, "max_tokens": 1 })),
        ("responses", json!({ "model": MODEL, "input": "Hi", "max_output_tokens": 16 })),
    ];
    let post = |(path, body): &(&str, _)| {
        request(&server, Method::POST, &format!("/v1/{path}")).json::<serde_json::Value>(body)
    };

    // It takes minutes. An idle server takes it all the same.
    let long = tokio::spawn(completion(&server, &STORY.repeat(3000), json!({})).send());
    let is_running = async || metric(&server, "hearth_engine_computed_tokens_total").await > 0;
    eventually("the long prompt runs", is_running).await;
    for (dialect, status) in dialects.iter().zip([429, 529, 429]) {
        let refusal = post(dialect).send().await.unwrap();
        assert_eq!(refusal.status(), status, "{}", dialect.0);
        assert!(refusal.headers().contains_key("retry-after"), "{}", dialect.0);
    }
    let retry = async || client.send(turn("s", "1", "Hi", 1)).await;
    assert_eq!(retry().await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(server.log().matches(": placed a turn").count(), 1, "a worker has heard of them");

    long.abort();
    eventually("the same turn is served", async || retry().await.is_ok()).await;
    assert_eq!(client.read("s").await.unwrap().0.turn_count, 1);
    let is_served = async || post(&dialects[0]).send().await.unwrap().status() == 200;
    eventually("so is one over HTTP", is_served).await;
}
