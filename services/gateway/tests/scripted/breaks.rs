//! What an HTTP client is told of the cache: its writes by TTL, and the cause of a break.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    http::client,
    rig::{Rig, TEMPLATE},
};

async fn start(template: &str) -> Rig {
    Rig::start_with(TempDir::new().unwrap(), 10_000, template).await
}

/// The worker reads nothing from its cache, and answers "x".
async fn ask(rig: &mut Rig, path: &str, body: Value) -> Value {
    let response = tokio::spawn(client().post(format!("{}{path}", rig.url)).json(&body).send());
    let call = rig.next_call().await;
    call.report_usage(0);
    call.write("x");
    call.finish();
    response.await.unwrap().unwrap().json().await.unwrap()
}

/// The cause and the subject of a break between two turns, the second of which extends the first.
async fn second_turns_break(
    rig: &mut Rig,
    between: impl AsyncFnOnce(&Rig),
    efforts: [&str; 2],
) -> (Value, Value) {
    let say = |role, text: &str| json!({ "role": role, "content": text });
    let mut messages = vec![say("user", &"q".repeat(3000))];
    let body = json!({ "messages": messages, "reasoning_effort": efforts[0] });
    let first = ask(rig, "/v1/chat/completions", body).await;
    between(rig).await;
    messages.extend([say("assistant", "x"), say("user", "r")]);
    let body = json!({
        "messages": messages,
        "reasoning_effort": efforts[1],
        "prompt_cache_options": { "comparison_response_id": first["id"] },
    });
    let miss = ask(rig, "/v1/chat/completions", body).await["prompt_cache_diagnostics"].take();
    assert_eq!(miss["cache_missed_tokens"], first["usage"]["prompt_tokens"], "{miss}");
    (miss["cause"].clone(), miss["subject"].clone())
}

#[tokio::test]
async fn other_weights_are_named() {
    let upgrade = async |rig: &Rig| {
        rig.members.send_modify(|members| members[0].draining = true);
        rig.add_worker(1).await;
    };
    let found = second_turns_break(&mut start(TEMPLATE).await, upgrade, ["low"; 2]).await;
    assert_eq!(found, (json!("model"), json!("")));
}

#[tokio::test]
async fn a_setting_that_the_template_shows_is_named() {
    let mut rig = start(&["{% if enable_thinking %}Think.{% endif %}", TEMPLATE].concat()).await;
    let found = second_turns_break(&mut rig, async |_| (), ["none", "high"]).await;
    assert_eq!(found, (json!("setting"), json!("thinking")));
}

#[tokio::test]
async fn a_template_that_rewrites_the_history_is_named() {
    let mut rig = start(&["{{ messages | length }} messages:", TEMPLATE].concat()).await;
    let found = second_turns_break(&mut rig, async |_| (), ["low"; 2]).await;
    assert_eq!(found, (json!("template"), json!("")));
}

#[tokio::test]
async fn breakpoints_within_one_message_each_keep_their_own_ttl() {
    let text = |length, ttl: Option<&str>| {
        let marker = ttl.map(|ttl| json!({ "type": "ephemeral", "ttl": ttl }));
        json!({ "type": "text", "text": "q".repeat(length), "cache_control": marker })
    };
    let blocks = json!([text(1000, Some("1h")), text(300, Some("5m")), text(70, None)]);
    let result = json!([{ "type": "tool_result", "tool_use_id": "1", "content": blocks }]);
    let mut rig = start(TEMPLATE).await;
    for (content, framing) in [(blocks, 4), (result, 40)] {
        let body = json!({ "max_tokens": 1, "messages": [{ "role": "user", "content": content }] });
        let usage = ask(&mut rig, "/v1/messages", body).await["usage"].take();
        let written = &usage["cache_creation"];
        let counts = [
            (&written["ephemeral_1h_input_tokens"], 1000),
            (&written["ephemeral_5m_input_tokens"], 300),
            (&usage["input_tokens"], 70),
        ];
        for (count, least) in counts {
            assert!((least..=least + framing).contains(&count.as_u64().unwrap()), "{usage}");
        }
    }
}
