//! The three HTTP dialects.

use base64::{Engine, prelude::BASE64_STANDARD};
use hearth_fuzz::Fuzz;
use serde_json::{Value, json};

use super::{MEMORY_BYTES, schema, serve};
use crate::http::client;

/// Tries the mutants of `samples` on `paths`. A stream must end with one of `last_events`.
fn fuzz_dialect(paths: &[&str], samples: &[Value], last_events: &[&str]) {
    let ((runtime, rig), client) = (serve(), client());
    Fuzz::new(60).with_memory(MEMORY_BYTES).run(samples, |body| {
        let mut verdict = Ok(());
        for path in paths {
            let request = client.post(format!("{}/v1/{path}", rig.url)).body(body.to_string());
            let response = runtime.block_on(async { request.send().await.unwrap() });
            let status = response.status().as_u16();
            let text = runtime.block_on(response.text()).unwrap();
            let answer = serde_json::from_str::<Value>(&text);
            match (status, answer) {
                (200, Ok(answer)) => assert!(answer["error"].is_null(), "{text}"),
                (200, Err(_)) => {
                    let events: Vec<_> =
                        text.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
                    let (last, others) = events.split_last().unwrap();
                    assert!(others.iter().all(|data| serde_json::from_str::<Value>(data).is_ok()));
                    assert!(last_events.iter().any(|end| last.contains(end)), "it ends in {last}");
                }
                (400 | 404, Ok(answer)) => {
                    verdict = Err(answer["error"]["message"].as_str().unwrap().to_owned());
                }
                // This worker writes no summaries.
                (500, Ok(_)) if text.contains("the summary is") => {}
                _ => panic!("status {status}: {text}"),
            }
        }
        verdict
    });
}

#[test]
fn chat_completions() {
    let function =
        json!({ "name": "read", "description": "Reads.", "parameters": schema(), "strict": true });
    let call =
        json!({ "id": "1", "function": { "name": "read", "arguments": "{\"path\":\"a\"}" } });
    let part = json!({ "type": "text", "text": "Be brief.", "prompt_cache_breakpoint": {} });
    let samples = [
        json!({
            "model": "bytes", "max_tokens": 99, "stream": true, "stop": ["é\"", "."],
            "stream_options": { "include_usage": true }, "parallel_tool_calls": false,
            "tools": [{ "type": "function", "function": function }],
            "tool_choice": { "type": "function", "function": { "name": "read" } },
            "messages": [
                { "role": "system", "content": [part] },
                { "role": "user", "content": "Read a." },
                { "role": "assistant", "content": null, "reasoning_content": "Hm.", "tool_calls": [call] },
                { "role": "tool", "tool_call_id": "1", "content": "A." },
            ],
        }),
        json!({
            "messages": [{ "role": "developer", "content": "A" }, { "role": "user", "content": "B" }],
            "temperature": 0.5, "top_p": 0.9, "top_k": 4, "seed": -3, "n": 1, "logprobs": true,
            "top_logprobs": 2, "max_completion_tokens": 9, "reasoning_effort": "none",
            "response_format": { "type": "json_schema", "json_schema": { "schema": schema() } },
            "prompt_cache_key": "k", "prompt_cache_retention": "24h",
            "prompt_cache_options": { "mode": "explicit", "comparison_response_id": "chatcmpl-1" },
            "chat_template_kwargs": { "enable_thinking": false },
        }),
    ];
    fuzz_dialect(&["chat/completions"], &samples, &["[DONE]"]);
}

/// What a client is handed in place of a history, and sends back.
fn handover() -> String {
    let message = json!({ "role": "user", "parts": [{ "Text": "Earlier." }], "notices": [] });
    let packed = json!({ "text_digest": 0, "messages": [message] });
    format!("hearth1:{}", BASE64_STANDARD.encode(packed.to_string()))
}

#[test]
fn messages() {
    let mark = json!({ "type": "ephemeral", "ttl": "1h" });
    let tool =
        json!({ "name": "read", "input_schema": schema(), "input_examples": [{ "path": "a" }] });
    let later = json!({ "name": "grep", "input_schema": {}, "defer_loading": true });
    let round = |id: &str| {
        let thinking = json!({ "type": "thinking", "thinking": "", "signature": "hearth1tSG0u" });
        let call =
            json!({ "type": "tool_use", "id": id, "name": "read", "input": { "path": "a" } });
        let texts = json!([
            { "type": "text", "text": "A line. ".repeat(20) },
            { "type": "tool_reference", "tool_name": "grep" },
        ]);
        let result = json!({ "type": "tool_result", "tool_use_id": id, "content": texts, "is_error": false });
        [
            json!({ "role": "assistant", "content": [thinking, call] }),
            json!({ "role": "user", "content": [result] }),
        ]
    };
    let first = json!({ "role": "user", "content": [{ "type": "text", "text": "Go.", "cache_control": mark }] });
    let history = [&[first][..], &round("1"), &round("2")].concat();
    let compaction =
        json!({ "type": "compaction", "content": "Notes.", "encrypted_content": handover() });
    let removal =
        json!({ "type": "tool_removal", "tool": { "type": "tool_reference", "name": "read" } });
    let samples = [
        json!({
            "max_tokens": 99, "stream": true, "messages": history, "tools": [tool, later],
            "system": [{ "type": "text", "text": "Be brief.", "cache_control": mark }],
            "tool_choice": { "type": "auto", "disable_parallel_tool_use": true },
            "thinking": { "type": "adaptive", "display": "omitted" },
            "context_management": { "edits": [
                { "type": "clear_thinking_20251015", "keep": { "type": "thinking_turns", "value": 1 } },
                {
                    "type": "clear_tool_uses_20250919", "trigger": { "type": "tool_uses", "value": 1 },
                    "keep": { "type": "tool_uses", "value": 0 }, "clear_tool_inputs": true,
                    "clear_at_least": { "type": "input_tokens", "value": 1 }, "exclude_tools": ["grep"],
                },
                { "type": "compact_20260112", "trigger": { "type": "input_tokens", "value": 5000 } },
            ] },
        }),
        json!({
            "model": "claude", "max_tokens": 9, "system": "A", "top_k": 3, "stop_sequences": ["."],
            "tools": [tool, { "type": "web_search_20250305", "name": "web" }],
            "cache_control": { "type": "ephemeral" }, "diagnostics": { "previous_message_id": "msg_1" },
            "messages": [
                { "role": "assistant", "content": [compaction] },
                { "role": "user", "content": "More." },
                { "role": "system", "content": [removal], "clear_at": "next_user_message" },
                { "role": "user", "content": "And?" },
                { "role": "assistant", "content": "Well," },
            ],
        }),
    ];
    fuzz_dialect(&["messages", "messages/count_tokens"], &samples, &["message_stop"]);
}

#[test]
fn responses() {
    let function = json!({ "type": "function", "name": "read", "parameters": schema() });
    let custom =
        json!({ "type": "custom", "name": "patch", "format": { "definition": "start: /.+/" } });
    let samples = [
        json!({
            "instructions": "Be brief.", "stream": true, "max_output_tokens": 99, "store": false,
            "tools": [function, { "type": "namespace", "name": "fs", "description": "Files.", "tools": [custom] }],
            "tool_choice": { "type": "allowed_tools", "mode": "required", "tools": [{ "name": "read" }] },
            "include": ["message.output_text.logprobs"], "top_logprobs": 1, "metadata": { "a": "b" },
            "input": [
                { "role": "user", "content": [{ "type": "input_text", "text": "Go." }] },
                { "type": "reasoning", "content": [{ "type": "reasoning_text", "text": "Hm." }] },
                { "type": "function_call", "call_id": "1", "name": "read", "arguments": "{\"path\":1}" },
                { "type": "custom_tool_call", "call_id": "2", "namespace": "fs", "name": "patch", "input": "+" },
                { "type": "custom_tool_call_output", "call_id": "2", "output": "Done." },
                { "type": "function_call_output", "call_id": "1", "output": "A." },
            ],
        }),
        json!({
            "model": "bytes", "truncation": "auto", "reasoning": { "effort": "low" },
            "context_management": [{ "type": "compaction", "compact_threshold": 9000 }],
            "text": { "format": { "type": "json_object" } }, "prompt_cache_options": { "prewarm": false },
            "previous_response_id": "resp_1",
            "input": [
                { "role": "developer", "content": "A" },
                { "type": "compaction", "encrypted_content": handover() },
                { "type": "additional_tools", "tools": [function, { "type": "web_search" }] },
                { "role": "assistant", "content": "B" },
                { "role": "user", "content": "C" },
            ],
        }),
    ];
    let paths = ["responses", "responses/input_tokens", "responses/compact"];
    fuzz_dialect(&paths, &samples, &["response.completed", "response.incomplete"]);
}
