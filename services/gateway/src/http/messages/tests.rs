//! Requests as clients write them, and the events that steps become.

use axum::body::to_bytes;
use futures::stream;
use hearth_context::{Message, Part, Place, Role, topology::Notice};
use hearth_proto::v1::{self, MissCause};
use serde_json::Value;

use super::{response::Shape, *};
use crate::{
    error::Error,
    turn::{Caching, Diagnosis, Outcome, ResponseId, Start, Step, StopReason, Ttl},
};

/// Parses a one-message request with `fields` added to it, or replacing its own.
fn parse(fields: Value) -> Result<MessagesRequest, Error> {
    let mut body = json!({ "max_tokens": 8, "messages": [{ "role": "user", "content": "Hi" }] });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let request = MessagesRequest::parse(body.to_string().as_bytes(), Caching::default())?;
    request.check_limit().map(|()| request)
}

fn said(role: &str, content: Value) -> Value {
    json!({ "role": role, "content": content })
}

fn marked(text: &str, marker: Value) -> Value {
    json!({ "type": "text", "text": text, "cache_control": marker })
}

fn tool(name: &str, is_deferred: bool) -> Value {
    json!({ "name": name, "input_schema": { "type": "object" }, "defer_loading": is_deferred })
}

fn change(kind: &str, name: &str) -> Value {
    json!({ "type": kind, "tool": { "type": "tool_reference", "name": name } })
}

fn envelope(shape: Shape) -> Envelope {
    Envelope { id: ResponseId::random(), model: "m".into(), shape, report: Report::default() }
}

fn text(text: &str) -> Step {
    Step::Text(v1::TextDelta { text: text.to_owned(), ..Default::default() })
}

fn call(name: &str) -> [Step; 3] {
    let started = Step::CallStarted { id: name.to_owned(), name: name.to_owned() };
    [started, Step::CallArguments("{}".to_owned()), Step::CallEnded]
}

fn outcome(parts: Vec<Part>) -> Outcome {
    Outcome {
        id: ResponseId::random(),
        message: Message::with_parts(Role::Assistant, parts),
        stop: StopReason::EndTurn,
        usage: v1::PromptUsage::default(),
        diagnosis: Diagnosis::None,
        output_tokens: 1,
        thinking_tokens: 0,
        ttft_ms: 1.0,
        logprobs: Vec::new(),
    }
}

/// The events between `message_start` and `message_delta`.
async fn streamed(shape: Shape, steps: Vec<Step>) -> Vec<Value> {
    let (first, last) = (Step::Started(Start::default()), Step::Ended(outcome(Vec::new())));
    let steps = stream::iter([first].into_iter().chain(steps).chain([last]));
    let mut events = Events::new(envelope(shape));
    let response = sse::respond(steps, move |step, frames| events.write(Ok(step), frames));
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    let frames = str::from_utf8(&body).unwrap().split_terminator("\n\n").map(|frame| {
        let (name, data) = frame.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let event: Value = serde_json::from_str(data).unwrap();
        assert_eq!(event["type"], name);
        event
    });
    let events: Vec<_> = frames.collect();
    events[1..events.len() - 2].to_vec()
}

#[test]
fn a_late_system_message_stays_in_place_until_it_is_cleared() {
    let fleeting =
        |text| json!({ "role": "system", "content": text, "clear_at": "next_user_message" });
    let messages = json!([
        said("system", json!("first")),
        said("user", json!("a")),
        said("user", json!("b")),
        said("system", json!("late")),
        said("assistant", json!("c")),
        said("user", json!("d")),
        fleeting("gone"),
        said("assistant", json!("e")),
        said("user", json!("f")),
        fleeting("shown"),
    ]);
    let conversation = parse(json!({ "messages": messages })).unwrap().conversation;
    assert_eq!(conversation.system[0].text, "first");
    let read = conversation.messages.iter().map(|it| format!("{} {}", it.role.name(), it.text()));
    let expected = "user ab,system late,assistant c,user d,assistant e,user f,system shown";
    assert_eq!(read.collect::<Vec<_>>().join(","), expected);
}

#[test]
fn markers_set_leases_and_the_boundary_whatever_scope_they_claim() {
    let hour = json!({ "type": "ephemeral", "ttl": "1h", "scope": "global" });
    let short = json!({ "type": "ephemeral" });
    let request = parse(json!({
        "system": [marked("a", Value::Null), marked("b", hour), marked("c", Value::Null)],
        "messages": [said("user", json!([marked("d", short.clone())]))],
        "cache_control": short,
    }));
    let MessagesRequest { conversation, cache, .. } = request.unwrap();
    let are_static: Vec<_> = conversation.system.iter().map(|section| section.is_static).collect();
    assert_eq!(are_static, [true, true, false]);
    let marks: Vec<_> = cache.breakpoints.iter().map(|mark| (mark.after, mark.ttl)).collect();
    assert_eq!(marks, [(Place::Section(1), Ttl::OneHour), (Place::Message(0), Ttl::FiveMinutes)]);
    assert_eq!((cache.automatic, cache.scope), (None, Caching::default().scope));
}

#[test]
fn tool_changes_are_announced_where_they_stand() {
    let found = json!([{ "type": "tool_reference", "tool_name": "found" }]);
    let request = parse(json!({
        "tools": [tool("old", false), tool("new", true), tool("found", true), tool("idle", true)],
        "messages": [
            said("user", json!([{ "type": "tool_result", "tool_use_id": "1", "content": found }])),
            said("assistant", json!("a")),
            said("user", json!("b")),
            said("system", json!([change("tool_addition", "new"), change("tool_removal", "old")])),
        ],
    }));
    let MessagesRequest { conversation, options, .. } = request.unwrap();
    let names = |tools: &[hearth_context::Tool]| -> Vec<_> {
        tools.iter().map(|tool| tool.name.clone()).collect()
    };
    assert_eq!(names(&conversation.tools), ["old"]);
    assert_eq!(names(&options.tools.unwrap()), ["found", "new"]);
    assert_eq!(options.masked_tools, ["old"]);
    let counts: Vec<_> = conversation.messages.iter().map(|it| it.notices.len()).collect();
    assert_eq!(counts, [1, 0, 1]);
    let Notice::Tools { added, removed, .. } = &conversation.messages[2].notices[0] else {
        panic!()
    };
    assert_eq!((names(added), removed), (vec!["new".to_owned()], &options.masked_tools));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let from =
        |role, block| json!({ "messages": [said("user", json!("")), said(role, json!([block]))] });
    let result =
        json!({ "type": "tool_result", "tool_use_id": "1", "content": [{ "type": "image" }] });
    let hosted = json!([{ "type": "web_search_20250305", "name": "web_search" }]);
    let ran = json!({ "type": "code_execution_tool_result", "content": { "type": "x" } });
    let used = json!({ "type": "tool_use", "id": "1", "name": "f" });
    let mut prefilled = from("assistant", marked("{", Value::Null));
    prefilled["output_config"] = json!({ "format": { "type": "json_schema", "schema": {} } });
    let large = json!([{ "name": "f", "description": "x".repeat(1 << 20), "input_schema": {} }]);
    let flips = ["tool_removal", "tool_addition"].repeat(9).into_iter();
    let flips = flips.map(|kind| said("system", json!([change(kind, "f")])));
    let flips: Value = [said("user", json!("a"))].into_iter().chain(flips).collect();
    const THINKING: &str = "clear_thinking_20251015";
    let edits = |edits: Value| json!({ "context_management": { "edits": edits } });
    let cases = [
        (
            "`messages[1].content[0]`: content of type `image`",
            from("user", json!({ "type": "image" })),
        ),
        ("`document`", from("user", json!({ "type": "document", "source": {} }))),
        ("`image`", from("user", result)),
        ("`code_execution_tool_result`", from("assistant", ran)),
        ("must not be empty", from("assistant", json!({ "type": "compaction", "content": "" }))),
        ("an output format", prefilled),
        ("role `user`", from("user", used.clone())),
        ("needs its `tool_result`", from("assistant", used)),
        ("`text` is required", from("user", json!({ "type": "text" }))),
        ("no tool is named `f`", from("system", change("tool_addition", "f"))),
        ("8 MiB of tools", json!({ "tools": large, "messages": flips })),
        ("`tools[0]`: `name`", json!({ "tools": [{ "type": "function", "function": {} }] })),
        (
            "hosted",
            json!({ "tools": hosted, "tool_choice": { "type": "tool", "name": "web_search" } }),
        ),
        ("messages[0].role", json!({ "messages": [said("robot", json!("a"))] })),
        ("`messages` must", json!({ "messages": [] })),
        ("cache_control.ttl", json!({ "cache_control": { "ttl": "1d" } })),
        (
            "cannot go with",
            json!({ "compaction": { "type": "summarize" }, "context_management": {} }),
        ),
        ("`clear_all`", edits(json!([{ "type": "clear_all" }]))),
        (
            "above 0",
            edits(json!([{ "type": THINKING, "keep": { "type": "thinking_turns", "value": 0 } }])),
        ),
        ("the first edit", edits(json!([{ "type": "compact_20260112" }, { "type": THINKING }]))),
        ("`max_tokens` is required", json!({ "max_tokens": null })),
        ("`stream`", json!({ "max_tokens": 0, "stream": true })),
        ("`tool_choice`", json!({ "max_tokens": 0, "tool_choice": { "type": "any" } })),
    ];
    for (name, fields) in cases {
        let Err(Error::Invalid(message)) = parse(fields) else { panic!("{name} was accepted") };
        assert!(message.contains(name), "{message}");
    }
}

#[tokio::test]
async fn text_between_two_calls_gets_a_block_of_its_own() {
    let steps = call("f").into_iter().chain([text(""), text("\n")]).chain(call("g"));
    let events = streamed(Shape::default(), steps.collect()).await;
    let kinds = [("tool_use", "input_json"), ("text", "text"), ("tool_use", "input_json")];
    assert_eq!(events.len(), 3 * kinds.len());
    for (index, (events, (block, delta))) in events.chunks(3).zip(kinds).enumerate() {
        assert!(events.iter().all(|event| event["index"] == index));
        assert_eq!(events[0]["content_block"]["type"], block);
        assert_eq!(events[1]["delta"]["type"], format!("{delta}_delta"));
        assert_eq!(events[2]["type"], "content_block_stop");
    }
}

#[tokio::test]
async fn thinking_is_streamed_and_signed_and_comes_back_even_if_omitted() {
    for (omits_thinking, expected) in [(false, "Hm, é"), (true, "")] {
        let shape = Shape { omits_thinking, ..Shape::default() };
        let thoughts = ["Hm, ", "é"].map(|text| Step::Thinking(text.to_owned()));
        let events = streamed(shape, thoughts.into_iter().chain([text("a")]).collect()).await;
        let shown: String =
            events.iter().filter_map(|it| it["delta"]["thinking"].as_str()).collect();
        assert_eq!((shown.as_str(), &events[4]["type"]), (expected, &json!("content_block_stop")));
        let signature = events[3]["delta"]["signature"].as_str().unwrap();

        let parts = vec![Part::Thinking("Hm, é".to_owned())];
        let content = envelope(shape).whole(outcome(parts.clone()))["content"].take();
        assert_eq!(
            content,
            json!([{ "type": "thinking", "thinking": shown, "signature": signature }])
        );
        let echo = [said("user", json!("a")), said("assistant", content), said("user", json!("b"))];
        assert_eq!(
            parse(json!({ "messages": echo })).unwrap().conversation.messages[1].parts,
            parts
        );
    }
}

#[test]
fn a_cause_that_the_vendor_has_no_word_for_is_named_beside_a_type_that_it_has() {
    let miss = v1::CacheMiss { cause: MissCause::Evicted.into(), ..Default::default() };
    let message = envelope(Shape::default()).opening(&Default::default(), &Diagnosis::Miss(miss));
    let reason = &message["diagnostics"]["cache_miss_reason"];
    assert_eq!([&reason["type"], &reason["cause"]], ["unavailable", "evicted"]);
}
