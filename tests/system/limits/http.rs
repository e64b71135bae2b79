//! The limits of the HTTP dialects.

use reqwest::Method;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Fields, both_sides, nested, serve};
use crate::{
    http::request,
    server::{Server, Site},
};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
/// Around one message from the user, with the template's own system prompt.
const TEMPLATE_TOKENS: usize = 30;

/// The error's message, if the request is refused for good.
async fn post(server: &Server, path: &str, body: String) -> Result<(), String> {
    let response = request(server, Method::POST, path).body(body).send().await.unwrap();
    let (status, answer) = (response.status(), response.json::<Value>().await.unwrap());
    match status.as_u16() {
        200 => Ok(()),
        400 | 413 => Err(answer["error"]["message"].as_str().unwrap().to_owned()),
        _ => panic!("{status}: {answer}"),
    }
}

/// A short request, with `fields` added or replacing its own.
fn body(fields: Value) -> String {
    let mut body = json!({ "messages": [user("Hello.")], "max_tokens": 1 });
    let Value::Object(fields) = fields else { panic!("{fields}") };
    body.as_object_mut().unwrap().extend(fields);
    body.to_string()
}

async fn try_limit(server: &Server, path: &str, words: &str, most: usize, fields: Fields) {
    both_sides(words, most, async |count| post(server, path, body(fields(count))).await).await;
}

fn user(content: impl Into<Value>) -> Value {
    json!({ "role": "user", "content": content.into() })
}

fn with_call(input: Value) -> Value {
    let call = json!({ "type": "tool_use", "id": "1", "name": "f", "input": input });
    json!({ "messages": [user("Go."), { "role": "assistant", "content": [call] }, user("On.")] })
}

fn with_tools(tools: impl IntoIterator<Item = (String, Value)>, strict: bool) -> Value {
    let tool = |(name, schema)| json!({ "name": name, "input_schema": schema, "strict": strict });
    json!({ "tools": tools.into_iter().map(tool).collect::<Value>() })
}

fn with_schema(schema: Value) -> Value {
    with_tools([("f".to_owned(), schema)], true)
}

fn with_edits(count: usize, names: usize) -> Value {
    let edit = json!({ "type": "clear_tool_uses_20250919", "exclude_tools": vec!["f"; names] });
    json!({ "context_management": { "edits": vec![edit; count] } })
}

pub async fn try_small_limits(server: &Server, window_tokens: usize) {
    let limits: [(_, _, _, Fields); _] = [
        (CHAT, "at most 64 strings", 64, |count| json!({ "stop": vec!["a"; count] })),
        (CHAT, "1 to 1024 bytes", 1024, |bytes| json!({ "stop": "a".repeat(bytes) })),
        (CHAT, "at most 20", 20, |count| json!({ "logprobs": true, "top_logprobs": count })),
        (MESSAGES, "more than 64 deep", 64, |depth| with_call(nested(depth).parse().unwrap())),
        (MESSAGES, "at most 8 edits", 8, |count| with_edits(count, 0)),
        (MESSAGES, "at most 1024 tools", 1024, |names| with_edits(1, names)),
        (
            MESSAGES,
            "at most 4 `cache_control`",
            4,
            |count| json!({ "system": vec![json!({ "type": "text", "text": "A", "cache_control": {} }); count] }),
        ),
    ];
    for (path, words, most, fields) in limits {
        try_limit(server, path, words, most, fields).await;
    }

    // Each digit is a token.
    let words = format!("{window_tokens} tokens > {} maximum", window_tokens - 1);
    let digits =
        |tokens: usize| json!({ "messages": [user("1".repeat(tokens - TEMPLATE_TOKENS))] });
    try_limit(server, CHAT, &words, window_tokens - 1, digits).await;

    let name = "f".repeat(100_000);
    let choice = json!({ "tool_choice": { "type": "tool", "name": name } });
    let refusal = post(server, MESSAGES, body(choice)).await.unwrap_err();
    assert!(refusal.len() <= 2048 && refusal.ends_with("no such tool is available"));
}

#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn tools_and_schemas() {
    let site = Site::shared().await;
    let server = serve(&site, 1 << 19, &[]).await;
    let limits: [(_, _, Fields); _] = [
        ("at most 1024 tools", 1024, |count| {
            with_tools((0..count).map(|index| (format!("f{index}"), json!({}))), false)
        }),
        ("1 to 256 bytes", 256, |bytes| with_tools([("f".repeat(bytes), json!({}))], false)),
        ("over 256 KiB", 256 << 10, |bytes| {
            with_schema(
                json!({ "description": "a".repeat(bytes - r#"{"description":"",}"#.len()) }),
            )
        }),
        ("more than 64 deep", 64, |depth| {
            with_schema(json!({ "default": nested(depth - 1).parse::<Value>().unwrap() }))
        }),
        ("more than 500 properties", 500, |count| {
            let properties =
                (0..count).map(|index| (format!("p{index}"), json!({ "type": "null" })));
            with_schema(json!({ "properties": properties.collect::<Value>() }))
        }),
        ("more than 5000 keywords", 5000, |count| {
            with_schema(json!({ "examples": vec![json!({}); count - 1] }))
        }),
    ];
    for (words, most, fields) in limits {
        try_limit(&server, MESSAGES, words, most, fields).await;
    }

    // Each schema takes about a quarter of the grammar's 1 MiB.
    try_limit(&server, MESSAGES, "over 1048576 bytes", 4, |count| {
        let schema = json!({ "title": "a".repeat(250_000) });
        with_tools((0..count).map(|index| (format!("f{index}"), schema.clone())), true)
    })
    .await;

    let format = json!({ "type": "json_schema", "json_schema": { "schema": { "$ref": "#" } } });
    let circle = body(json!({ "response_format": format, "max_tokens": 9 }));
    assert!(post(&server, CHAT, circle).await.unwrap_err().contains("refers only to itself"));
    server.stop().await;
}

#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn bodies_and_histories() {
    let site = Site::shared().await;
    let server = serve(&site, 1 << 20, &[]).await;
    both_sides("over 32 MiB", 32 << 20, async |bytes| {
        let short = body(json!({}));
        post(&server, CHAT, " ".repeat(bytes - short.len()) + &short).await
    })
    .await;
    let values = |count: usize| json!({ "unknown": vec![0; count - 6] });
    try_limit(&server, CHAT, "more than 2000000 JSON values", 2_000_000, values).await;
    let messages = |count| json!({ "messages": vec![user("a"); count] });
    try_limit(&server, CHAT, "at most 100000 messages", 100_000, messages).await;

    // Eight tools of 1 MiB, which are removed before the model is shown them.
    try_limit(&server, MESSAGES, "adds over 8 MiB of tools", 8, |count| {
        let tool =
            json!({ "name": "f", "description": "a".repeat((1 << 20) - 3), "input_schema": {} });
        let addition =
            json!({ "type": "tool_addition", "tool": { "type": "tool", "definition": tool } });
        let removal = json!({ "type": "tool_removal", "tool": { "type": "tool", "name": "f" } });
        let changes = [vec![addition; count], vec![removal]].concat();
        json!({ "messages": [user("Go."), { "role": "system", "content": changes }] })
    })
    .await;
    server.stop().await;
}

/// Rendered whole, each would pass the cap on memory or run out of the template's steps.
#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn the_largest_prompts_are_refused_as_too_long() {
    const BYTES: usize = 31 << 20;
    let site = Site::shared().await;
    let server = serve(&site, 200_000, &[]).await;
    let schema = json!({ "description": "1".repeat(BYTES / 128) });
    let bodies = [
        json!({ "messages": [user("a".repeat(BYTES))] }),
        json!({ "messages": [user("word ".repeat(BYTES / 5))] }),
        with_call(json!({ "text": "1".repeat(BYTES) })),
        with_tools((0..128).map(|index| (format!("f{index}"), schema.clone())), false),
    ];
    let refusals = bodies.map(|fields| post(&server, MESSAGES, body(fields)));
    for refusal in futures::future::join_all(refusals).await {
        assert!(refusal.unwrap_err().starts_with("prompt is too long"));
    }
    server.stop().await;
}

#[tokio::test]
#[ignore = "waits for two minutes: `make limits-test`"]
async fn a_body_that_stalls_is_given_up() {
    let site = Site::shared().await;
    let server = serve(&site, 4096, &[]).await;
    let whole = body(json!({}));
    let answer = async |rest_after_seconds: u64| {
        let mut socket = TcpStream::connect(&server.http).await.unwrap();
        let head = format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n");
        let head = format!("{head}content-length: {}\r\n\r\n{{", whole.len());
        socket.write_all(head.as_bytes()).await.unwrap();
        let pause = std::time::Duration::from_secs(rest_after_seconds);
        if tokio::time::timeout(pause, socket.peek(&mut [0])).await.is_err() {
            socket.write_all(&whole.as_bytes()[1..]).await.unwrap();
        }
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await.unwrap();
        answer
    };
    let (slow, stalled) = tokio::join!(answer(100), answer(600));
    assert!(slow.starts_with("HTTP/1.1 200"), "{slow}");
    assert!(stalled.starts_with("HTTP/1.1 408") && stalled.contains("120 s"), "{stalled}");
    server.stop().await;
}
