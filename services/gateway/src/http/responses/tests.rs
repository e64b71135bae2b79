//! Requests as Codex writes them, and the items that steps become.

use axum::{body::to_bytes, http::HeaderMap};
use futures::{StreamExt, stream};
use hearth_context::{Conversation, Message, Part, Place, Role, ToolCall};
use hearth_proto::v1::{self, MissCause};

use super::*;
use crate::{
    auth::TenantName,
    error::Error,
    turn::{Diagnosis, KEEP_ALIVE, Outcome, ResponseId, Start, StopReason, ToolChoice, Ttl},
};

/// Parses a one-message request with `fields` added to it, or replacing its own.
fn parse(fields: Value) -> Result<ResponsesRequest, Error> {
    parse_beside(&nothing_stored(), fields)
}

fn nothing_stored() -> Stored {
    Stored { store: Arc::new(Store::new(Default::default())), tenant: TenantName::unchecked("red") }
}

/// Stores the request with the reply "Hello".
fn keep(stored: &Stored, fields: Value) -> ResponseId {
    let (request, outcome) = (parse_beside(stored, fields).unwrap(), outcome(StopReason::EndTurn));
    let (id, exchange) = (outcome.id, request.to_store.unwrap().with_reply(&outcome));
    let mut writer = Writer::new(id, "m".into(), request.origins, request.echo);
    for step in [text("Hello"), Step::Ended(outcome)] {
        writer.write(Ok(step), None);
    }
    stored.store.keep(&stored.tenant, Default::default(), id, exchange, writer.items());
    id
}

fn parse_beside(stored: &Stored, fields: Value) -> Result<ResponsesRequest, Error> {
    let mut body = json!({ "input": "Hi" });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    ResponsesRequest::parse(body.to_string().as_bytes(), stored)
}

fn conversation(fields: Value) -> Conversation {
    parse(fields).unwrap().take_conversation().unwrap().0
}

fn said(role: &str, text: &str) -> Value {
    json!({ "role": role, "content": text })
}

fn tools() -> Value {
    let open = json!({ "type": "function", "name": "open" });
    json!([
        open,
        { "type": "web_search", "external_web_access": false },
        { "type": "namespace", "name": "files", "description": "Of this project.", "tools": [
            { "type": "custom", "name": "patch" },
            open,
        ] },
    ])
}

fn text(text: &str) -> Step {
    Step::Text(v1::TextDelta { text: text.to_owned(), ..Default::default() })
}

fn call(name: &str, arguments: &str) -> [Step; 3] {
    let started = Step::CallStarted { id: name.to_owned(), name: name.to_owned() };
    [started, Step::CallArguments(arguments.to_owned()), Step::CallEnded]
}

fn called(name: &str, arguments: Value) -> Part {
    Part::Call(ToolCall { id: name.to_owned(), name: name.to_owned(), arguments })
}

fn outcome(stop: StopReason) -> Outcome {
    Outcome {
        id: ResponseId::random(),
        message: Message::new(Role::Assistant, "Hello"),
        stop,
        usage: v1::PromptUsage::default(),
        diagnosis: Diagnosis::None,
        output_tokens: 1,
        thinking_tokens: 0,
        ttft_ms: 1.0,
        logprobs: Vec::new(),
    }
}

async fn events(steps: impl IntoIterator<Item = Step>, last: Result<Step, Error>) -> Vec<Value> {
    let request = parse(json!({ "tools": tools() })).unwrap();
    let mut writer = Writer::new(ResponseId::random(), "m".into(), request.origins, request.echo);
    let steps: Vec<_> = steps.into_iter().map(Ok).chain([last]).collect();
    let write = move |step, frames: &mut _| writer.write(step, Some(frames));
    let body = sse::respond(stream::iter(steps), write).into_body();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    let frames = str::from_utf8(&body).unwrap().split_terminator("\n\n").enumerate();
    let events = frames.map(|(number, frame)| {
        let (name, data) = frame.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let event: Value = serde_json::from_str(data).unwrap();
        assert_eq!((&event["type"], &event["sequence_number"]), (&json!(name), &json!(number)));
        event
    });
    events.collect()
}

async fn response(steps: impl IntoIterator<Item = Step>, outcome: Outcome) -> Value {
    events(steps, Ok(Step::Ended(outcome))).await.pop().unwrap()["response"].take()
}

fn each<'a>(items: &'a Value, field: &str) -> Vec<&'a str> {
    items.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap_or("-")).collect()
}

#[tokio::test]
async fn log_probabilities_come_with_their_text_and_in_every_event_that_repeats_it() {
    let delta = |text: &str, piece: &[u8], logprob| {
        let token = v1::TokenLogprob { token: 7, piece: piece.to_vec(), logprob };
        let logprobs = vec![v1::TokenLogprobs { chosen: Some(token.clone()), top: vec![token] }];
        Step::Text(v1::TextDelta { text: text.to_owned(), logprobs })
    };
    let steps = [delta("", &[0xC3], -0.5), delta("é", &[0xA9], f32::NEG_INFINITY)];
    let events = events(steps, Ok(Step::Ended(outcome(StopReason::EndTurn)))).await;

    let entries = [(0xC3, -0.5), (0xA9, -9999.0)].map(|(byte, logprob)| {
        let mut entry = json!({ "token": "\u{fffd}", "logprob": logprob, "bytes": [byte] });
        entry["top_logprobs"] = json!([entry]);
        entry
    });
    let places = ["", "", "/part", "/item/content/0", "/response/output/0/content/0"];
    for (event, place) in events[events.len() - places.len()..].iter().zip(places) {
        assert_eq!(event.pointer(place).unwrap()["logprobs"], json!(entries), "{event}");
    }
}

#[tokio::test]
async fn interleaved_thinking_and_calls_come_back_in_their_order() {
    let think = |text: &str| Step::Thinking(text.to_owned());
    let steps = [think("One"), think(" é"), text("So")].into_iter().chain(call("open", "{}"));
    let steps = steps.chain([think("Two")]).chain(call("open", r#"{"b": 1, "a": 2}"#));
    let mut output = response(steps, outcome(StopReason::ToolUse)).await["output"].take();
    let kinds = ["reasoning", "message", "function_call", "reasoning", "function_call"];
    assert_eq!(each(&output, "type"), kinds);

    // Only `encrypted_content` is left of this one.
    output[0]["content"].take();
    let parts = vec![
        Part::Thinking("One é".into()),
        Part::Text("So".into()),
        called("open", json!({})),
        Part::Thinking("Two".into()),
        called("open", json!({ "b": 1, "a": 2 })),
    ];
    let read = conversation(json!({ "input": output })).messages;
    assert_eq!(read, [Message::with_parts(Role::Assistant, parts)]);
}

#[tokio::test]
async fn namespaces_and_custom_tools_are_flattened_and_restored() {
    let shown = conversation(json!({ "tools": tools() })).tools;
    let names: Vec<_> = shown.iter().map(|tool| &tool.name).collect();
    assert_eq!(names, ["open", "files.patch", "files.open"]);
    assert!(shown[2].description.contains("Of this project."));

    let calls = [("files.open", "{}"), ("open", "{}"), ("files.patch", r#"{"input": "a\nb"}"#)];
    let steps = calls.into_iter().flat_map(|(name, arguments)| call(name, arguments));
    let output = response(steps, outcome(StopReason::ToolUse)).await["output"].take();
    assert_eq!(each(&output, "name"), ["open", "open", "patch"]);
    assert_eq!(each(&output, "namespace"), ["files", "-", "files"]);
    assert_eq!(each(&output, "input"), ["-", "-", "a\nb"]);
    let echoed = conversation(json!({ "input": output })).messages.remove(0).parts;
    assert_eq!(echoed, calls.map(|(name, json)| called(name, json.parse().unwrap())));
}

#[test]
fn allowed_tools_mask_the_others() {
    let allowed = json!([{ "type": "namespace", "name": "files" }, { "type": "web_search" }]);
    let choice = json!({ "type": "allowed_tools", "mode": "required", "tools": allowed });
    let options = parse(json!({ "tools": tools(), "tool_choice": choice })).unwrap().options;
    assert_eq!(options.tool_choice, ToolChoice::Required);
    assert_eq!(options.masked_tools, ["open"]);
}

#[test]
fn only_opening_system_messages_are_hoisted_and_item_ids_are_not_read() {
    let with_id = |id: &str| {
        let user = json!({ "type": "message", "id": id, "role": "user", "content": "Hi" });
        let foreign = json!({ "type": "reasoning", "id": id, "encrypted_content": "gAAAAB" });
        let input = [said("developer", "Two"), user, foreign, said("developer", "Late")];
        conversation(json!({ "instructions": "One", "input": input }))
    };
    let read = with_id("msg_1");
    assert_eq!(read.system.iter().map(|section| &section.text).collect::<Vec<_>>(), ["One", "Two"]);
    assert_eq!(read.messages, [Message::new(Role::User, "Hi"), Message::new(Role::System, "Late")]);
    assert_eq!(read, with_id("msg_2"));
}

#[test]
fn the_latest_breakpoints_that_fit_are_written() {
    let mark = json!({ "mode": "explicit" });
    let part = json!({ "type": "input_text", "text": "x", "prompt_cache_breakpoint": mark });
    let input = ["developer", "developer", "user", "user", "user"]
        .map(|role| json!({ "role": role, "content": [part] }));
    let all = [Place::Section(2), Place::Message(0), Place::Message(1), Place::Message(2)];
    for (mode, places, automatic) in
        [("explicit", &all[..], None), ("implicit", &all[1..], Some(Ttl::OneHour))]
    {
        let options = json!({ "mode": mode });
        let fields =
            json!({ "instructions": "x", "input": input, "prompt_cache_options": options });
        let mut request = parse(fields).unwrap();
        let (read, marked) = request.take_conversation().unwrap();
        let are_static: Vec<_> = read.system.iter().map(|section| section.is_static).collect();
        assert_eq!(are_static, [true, true, false]);
        let caching = request.cache.resolve(&marked, &HeaderMap::new());
        let written: Vec<_> = caching.breakpoints.iter().map(|mark| mark.after).collect();
        assert_eq!((&written[..], caching.automatic), (places, automatic));
        caching.check().unwrap();
    }
}

#[tokio::test]
async fn silence_is_filled_with_events_and_a_failure_finishes_no_item() {
    let steps = [Step::KeepAlive, Step::Started(Start::default()), text("a")];
    let events = json!(events(steps, Err(Error::Unavailable("lost".into()))).await);
    let names = "created in_progress in_progress output_item.added content_part.added \
                 output_text.delta failed";
    assert_eq!(each(&events, "type").join(" ").replace("response.", ""), names);
    let error = json!({ "code": "server_error", "message": "lost" });
    assert_eq!(events[6]["response"]["error"], error);
}

#[tokio::test(start_paused = true)]
async fn steps_that_send_nothing_do_not_hold_back_a_keep_alive() {
    let request = parse(json!({})).unwrap();
    let mut writer = Writer::new(ResponseId::random(), "m".into(), request.origins, request.echo);
    let steps = stream::iter(0..10).then(async |_| {
        tokio::time::sleep(KEEP_ALIVE / 2).await;
        Ok(text(""))
    });
    let body = sse::respond(steps, move |step, frames| writer.write(step, Some(frames)));
    let body = to_bytes(body.into_body(), usize::MAX).await.unwrap();
    assert_eq!(str::from_utf8(&body).unwrap().matches("event: response.in_progress").count(), 4);
}

#[tokio::test]
async fn a_cut_call_is_incomplete_and_an_eviction_is_named() {
    let miss = v1::CacheMiss { cause: MissCause::Evicted.into(), ..Default::default() };
    let outcome = Outcome { diagnosis: Diagnosis::Miss(miss), ..outcome(StopReason::MaxTokens) };
    let response = response(call("open", r#"{"a"#), outcome).await;
    assert_eq!([&response["status"], &response["output"][0]["status"]], ["incomplete"; 2]);
    let diagnostics = &response["prompt_cache_diagnostics"];
    assert_eq!([&diagnostics["type"], &diagnostics["cause"]], ["unavailable", "evicted"]);
}

#[test]
fn a_stored_chain_is_whole_or_absent_and_is_its_tenants_alone() {
    let red = nothing_stored();
    let after =
        |id: ResponseId| keep(&red, json!({ "previous_response_id": format!("resp_{id}") }));
    let second = after(keep(&red, json!({})));
    let history = red.history(second).unwrap();
    let texts: Vec<_> = history.iter().map(Message::text).collect();
    assert_eq!(texts, ["Hi", "Hello", "Hi", "Hello"]);
    assert_eq!(red.history(after(ResponseId::random())), None);
    assert_eq!(Stored { tenant: TenantName::unchecked("blue"), ..red }.history(second), None);
}

#[test]
fn a_reference_stands_for_its_item_if_the_tenant_has_that() {
    let red = nothing_stored();
    let id = keep(&red, json!({}));
    let refer = |stored, item: String| {
        let request =
            parse_beside(stored, json!({ "input": [{ "type": "item_reference", "id": item }] }));
        request.map(|request| request.history.messages)
    };
    assert_eq!(refer(&red, format!("msg_{id}0")), Ok(vec![Message::new(Role::Assistant, "Hello")]));
    let blue = Stored { tenant: TenantName::unchecked("blue"), ..red.clone() };
    for (stored, item) in
        [(&red, format!("msg_{id}1")), (&red, format!("rs_{id}0")), (&blue, format!("msg_{id}0"))]
    {
        assert!(refer(stored, item).unwrap_err().to_string().contains("`store: false`"));
    }
}

#[test]
fn an_item_outlasts_the_histories_that_were_sent_after_it() {
    let red = nothing_stored();
    let first = keep(&red, json!({}));
    for _ in 0..5 {
        keep(&red, json!({ "input": "a".repeat(16 << 20) }));
    }
    assert!(red.history(first).is_none() && red.item(&format!("msg_{first}0")).is_some());
}

#[test]
fn additional_tools_last_along_a_chain_and_replace_their_namesakes() {
    let (red, tool) = (
        nothing_stored(),
        |about| json!([{ "type": "function", "name": "f", "description": about }]),
    );
    let mut id =
        keep(&red, json!({ "input": [{ "type": "additional_tools", "tools": tool("new") }] }));
    let input = json!([{ "type": "additional_tools", "tools": tool("new") }]);
    id = keep(&red, json!({ "previous_response_id": format!("resp_{id}"), "input": input }));
    id = keep(&red, json!({ "previous_response_id": format!("resp_{id}") }));
    assert_eq!(red.tools(id).unwrap().len(), 1);
    let fields = json!({ "previous_response_id": format!("resp_{id}"), "tools": tool("old") });
    let (conversation, _) = parse_beside(&red, fields).unwrap().take_conversation().unwrap();
    assert!(conversation.tools.iter().map(|tool| &tool.description).eq(["new"]));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let holding = |kind| json!({ "input": [{ "role": "user", "content": [{ "type": kind }] }] });
    let result = json!({ "type": "function_call_output", "output": [{ "type": "input_image" }] });
    let namespace = |name: String, count| {
        let members = vec![json!({ "type": "custom", "name": "f" }); count];
        json!({ "tools": [{ "type": "namespace", "name": name, "tools": members }] })
    };
    let crowded = json!({ "type": "function_call", "name": "f", "arguments": ",".repeat(1 << 20) });
    let cases = [
        ("bytes in a namespace", namespace("n".repeat(1 << 10), 1)),
        ("1025", namespace("n".into(), 1025)),
        ("JSON values", json!({ "input": [crowded, crowded] })),
        ("`input_image`", holding("input_image")),
        ("`input_file`", holding("input_file")),
        ("`input_audio`", holding("input_audio")),
        ("`input[0]`: content of type `input_image`", json!({ "input": [result] })),
        ("`mcp_call`", json!({ "input": [{ "type": "mcp_call", "id": "mcp_1" }] })),
        ("`background`", json!({ "background": true })),
        ("`conversation`", json!({ "conversation": "conv_1" })),
        ("`web_search`", json!({ "tool_choice": { "type": "web_search" } })),
        ("`name`", json!({ "tools": [{ "type": "function" }] })),
        ("`max_output_tokens`", json!({ "max_output_tokens": 0 })),
        ("`input` is empty", json!({ "input": [] })),
    ];
    for (name, fields) in cases {
        let read = parse(fields).and_then(|mut request| request.take_conversation());
        let Err(Error::Invalid(message)) = read else { panic!("{name} was accepted") };
        assert!(message.contains(name), "{message}");
    }
}
