//! In every dialect, a turn's usage adds up to the tokens that the engine computed for it.

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    grpc::{Client, STORY, SYSTEM_PROMPT},
    http::{body_of, metric, request},
    server::{MODEL, Server, Site, eventually},
};

const DIALECTS: [&str; 4] = ["grpc", "chat/completions", "messages", "responses"];

/// The tokens of the prompt that were not cached, those that were, and those of the reply.
async fn usage(server: &Server, dialect: &str, text: &str) -> [u64; 3] {
    if dialect == "grpc" {
        let reply = Client::new(server).ask(SYSTEM_PROMPT, text, 16).await;
        let (prompt, cached) = (reply.usage().prompt_tokens, reply.usage().cached_tokens);
        return [prompt - cached, cached, reply.result.output_tokens].map(u64::from);
    }
    let messages = json!([{ "role": "user", "content": text }]);
    let body = match dialect {
        "responses" => json!({ "model": MODEL, "input": messages, "max_output_tokens": 16 }),
        _ => json!({ "model": MODEL, "messages": messages, "max_tokens": 16 }),
    };
    let request = request(server, Method::POST, &format!("/v1/{dialect}")).json(&body);
    let body = body_of(request, 200).await;
    let count = |path: &str| body["usage"].pointer(path).and_then(Value::as_u64).unwrap();
    let split =
        |prompt, cached, output| [count(prompt) - count(cached), count(cached), count(output)];
    match dialect {
        "messages" => [
            count("/input_tokens") + count("/cache_creation_input_tokens"),
            count("/cache_read_input_tokens"),
            count("/output_tokens"),
        ],
        "responses" => {
            split("/input_tokens", "/input_tokens_details/cached_tokens", "/output_tokens")
        }
        _ => split("/prompt_tokens", "/prompt_tokens_details/cached_tokens", "/completion_tokens"),
    }
}

#[tokio::test]
async fn usage_is_what_the_engine_computed_cold_warm_and_across_a_hand_off() {
    let site = Site::shared().await;
    let server = site.up(&["--engine", "sim", "--sim", "cost=0", "--disaggregate", "always"]).await;
    let mut expected = 0;
    for dialect in DIALECTS {
        let text = format!("{dialect}: {}", STORY.repeat(10));
        for (text, is_warm) in [(text.clone(), false), (text.clone(), true), (text + STORY, true)] {
            let [uncached, cached, output] = usage(&server, dialect, &text).await;
            assert_eq!(cached > 100, is_warm, "{dialect}: {cached}");
            // A reply's last token is never computed.
            expected += uncached + output - 1;
            let computed = async || metric(&server, "hearth_engine_computed_tokens_total").await;
            // The last step is counted just after its tokens have left.
            eventually("the engine has counted", async || computed().await >= expected).await;
            assert_eq!(computed().await, expected, "{dialect}");
        }
    }
}
