//! Chat Completions, and the rest of the HTTP port.

use hearth_proto::v1;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    grpc::{Client, STORY, SYSTEM_PROMPT},
    http::{self, body_of, chunks_of, completion, metric},
    server::{MODEL, Server, Site},
};

async fn story(server: &Server, fields: Value) -> Value {
    body_of(completion(server, STORY, fields), 200).await["choices"][0].take()
}

fn content(choice: &Value) -> &str {
    choice["message"]["content"].as_str().unwrap()
}

fn streamed_content(chunks: &[Value]) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect()
}

#[track_caller]
fn assert_same_token(entry: &Value, token: &v1::TokenLogprob) {
    assert_eq!(entry["bytes"], json!(token.piece));
    assert_eq!(entry["token"], *String::from_utf8_lossy(&token.piece));
    assert_eq!(entry["logprob"].as_f64().unwrap() as f32, token.logprob);
}

#[tokio::test]
async fn whole_streamed_and_grpc_replies_agree() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let over_grpc = Client::new(&server).ask(SYSTEM_PROMPT, STORY, 12).await;
    let prompt_tokens = over_grpc.usage().prompt_tokens;

    let fields = json!({ "logprobs": true, "top_logprobs": 3 });
    let whole = body_of(completion(&server, STORY, fields), 200).await;
    let choice = &whole["choices"][0];
    assert_eq!((content(choice), &choice["finish_reason"]), (&*over_grpc.text, &json!("length")));
    let usage = json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 12,
        "total_tokens": prompt_tokens + 12,
        "prompt_tokens_details": {
            "cached_tokens": prompt_tokens - 1,
            "cache_write_tokens": 0,
            "cached_by_tier": { "dram": prompt_tokens - 1 },
        },
        "completion_tokens_details": { "reasoning_tokens": 0 },
    });
    assert_eq!(whole["usage"], usage);
    let entries = choice["logprobs"]["content"].as_array().unwrap();
    assert_eq!(entries.len(), 12);
    for (entry, token) in entries.iter().zip(&over_grpc.tokens) {
        assert_same_token(entry, token.chosen.as_ref().unwrap());
        assert_same_token(&entry["top_logprobs"][2], &token.top[2]);
    }

    let fields = json!({
        "logprobs": true, "top_logprobs": 3,
        "stream": true, "stream_options": { "include_usage": true },
    });
    let chunks = chunks_of(completion(&server, STORY, fields)).await;
    assert_eq!(streamed_content(&chunks), over_grpc.text);
    let [opening, deltas @ .., finish, last] = &chunks[..] else { panic!("{chunks:?}") };
    assert_eq!(opening["choices"][0]["delta"]["role"], "assistant");
    let streamed = deltas.iter().map(|chunk| &chunk["choices"][0]["logprobs"]["content"][0]);
    assert!(streamed.eq(entries));
    assert_eq!(finish["choices"][0]["finish_reason"], "length");
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &usage));

    let cached_tokens = metric(&server, r#"hearth_cached_tokens_total{tier="dram"}"#).await;
    assert_eq!(cached_tokens, 2 * u64::from(prompt_tokens - 1));
    assert_eq!(metric(&server, "hearth_prompt_tokens_total").await, 3 * u64::from(prompt_tokens));
    assert_eq!(metric(&server, r#"hearth_turns_total{outcome="length"}"#).await, 3);
    assert_eq!(metric(&server, "hearth_ttft_seconds_count").await, 3);
    server.kill().await;
}

#[tokio::test]
async fn stop_strings_and_seeds() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let greedy = story(&server, json!({})).await;
    let text = content(&greedy);

    // It begins inside one word and ends inside the next.
    let gap = text.match_indices(' ').nth(3).unwrap().0;
    let stop = &text[gap - 1..gap + 2];
    let before = &text[..text.find(stop).unwrap()];
    let stopped = story(&server, json!({ "stop": stop })).await;
    assert_eq!((content(&stopped), &stopped["finish_reason"]), (before, &json!("stop")));
    let fields = json!({ "stop": ["never said", stop], "stream": true });
    assert_eq!(streamed_content(&chunks_of(completion(&server, STORY, fields)).await), before);

    let sampled =
        async |seed: Value| story(&server, json!({ "temperature": 2, "seed": seed })).await;
    let (first, again, other, unseeded, unseeded_again) = tokio::join!(
        sampled(json!(-7)),
        sampled(json!(-7)),
        sampled(json!(7)),
        sampled(Value::Null),
        sampled(Value::Null),
    );
    assert_eq!(first, again);
    assert_ne!(first, other);
    assert_ne!(unseeded, unseeded_again);
    assert_eq!(story(&server, json!({ "temperature": 2, "top_k": 1 })).await, greedy);
    assert_eq!(story(&server, json!({ "temperature": 2, "top_p": 0 })).await, greedy);
    server.kill().await;
}

#[tokio::test]
async fn probes_answer_and_errors_have_openais_shape() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    for path in ["/healthz", "/readyz"] {
        assert_eq!(http::get(&server, path).await.status(), 200);
    }
    let models = body_of(http::request(&server, Method::GET, "/v1/models"), 200).await;
    assert_eq!(models["data"][0]["id"], MODEL);

    let raw =
        |body: String| http::request(&server, Method::POST, "/v1/chat/completions").body(body);
    let cases = [
        (completion(&server, "Hi", json!({ "model": "another" })), 404, "model_not_found"),
        (completion(&server, "Hi", json!({ "n": 2, "stream": true })), 400, "invalid_request"),
        (raw("{".to_owned()), 400, "invalid_request"),
        (raw(" ".repeat((32 << 20) + 1)), 413, "request_too_large"),
        (http::request(&server, Method::GET, "/v1/nothing"), 404, "unknown_url"),
    ];
    for (request, status, code) in cases {
        let body = body_of(request, status).await;
        assert_eq!(body["error"]["code"], code);
        assert_eq!(body["error"]["type"], "invalid_request_error");
    }
    server.kill().await;
}

#[tokio::test]
async fn a_schema_that_no_reply_can_meet_is_refused_and_not_retried() {
    let site = Site::shared().await;
    let server = site.up(&["--engine", "sim", "--sim", "cost=0"]).await;
    let schema = json!({ "name": "endless", "schema": { "$ref": "#" } });
    let format = json!({ "type": "json_schema", "json_schema": schema });
    let request = completion(&server, "Hi", json!({ "response_format": format, "max_tokens": 40 }));
    let body = body_of(request, 400).await;
    assert!(body["error"]["message"].as_str().unwrap().contains("schema"), "{body}");
    server.kill().await;
}

#[tokio::test]
async fn a_prompt_that_is_over_four_mebibytes_as_ids_reaches_both_workers() {
    const DIGITS: usize = 900_000;
    let site = Site::shared().await;
    let sim = "--sim=cost=0,token-bytes=8,chunk=65536,window=1000000";
    let flags = ["--engine=sim", sim, "--dram=128MiB", "--nvme=0", "--disaggregate=always"];
    let server = site.up(&flags).await;
    let reply = body_of(completion(&server, &"7".repeat(DIGITS), json!({})), 200).await;
    assert!(reply["usage"]["prompt_tokens"].as_u64().unwrap() > DIGITS as u64);
    server.logged("took a hand-off").await;
}
