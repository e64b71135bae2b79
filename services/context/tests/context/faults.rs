//! Ways in which other servers have lost their cache, each on the real templates.

use hearth_context::topology::{Notice, ToolSet, strip_attribution};
use hearth_context::{Conversation, Day, Latches, Message, Part, Role, Token};
use serde_json::{Value, json};

use crate::templates::*;

fn billing(nonce: &str) -> String {
    format!("x-anthropic-billing-header: cc_version=2.1.0.{nonce}; cc_entrypoint=cli; cch={nonce};")
}

/// One id a byte, which is not how the tokenizer would write it.
fn spelled_out(text: &str) -> Vec<Token> {
    text.bytes().map(Token::from).collect()
}

fn parsed(json: &str) -> Value {
    serde_json::from_str(json).expect("JSON")
}

#[test]
fn a_billing_nonce_changes_neither_the_ids_nor_the_digests() {
    let renderer = real(QWEN2);
    let prompt = |nonce| {
        let system = vec![section(&billing(nonce), true), section("Be brief.", true)];
        renderer.render(&Conversation { system, ..vec![user("Hi")].into() }).unwrap()
    };
    assert_eq!(prompt("1a2b3"), prompt("f00"));
    let clean =
        Conversation { system: vec![section("Be brief.", true)], ..vec![user("Hi")].into() };
    assert_eq!(prompt("f00").tokens, ids(&renderer, &clean));
}

#[test]
fn a_billing_line_is_removed_from_a_system_message_too() {
    let renderer = real(QWEN2);
    let prompt = |system: String| {
        renderer.render(&vec![Message::new(Role::System, system), user("Hi")].into()).unwrap()
    };
    assert_eq!(prompt(billing("f00") + "\nBe brief."), prompt("Be brief.".into()));
}

#[test]
fn text_around_a_billing_line_is_kept() {
    let line = billing("f00");
    let prose = "Never send x-anthropic-billing-header: it is ours.";
    let cases = [
        (format!("{line}You are an agent."), "You are an agent."),
        (format!("Before\r\n{line}\r\nAfter"), "Before\r\nAfter"),
        (format!("Before {line}\nAfter"), "Before \nAfter"),
        (format!("{}\nAfter", line.trim_end_matches(';')), "After"),
        (prose.to_owned(), prose),
    ];
    for (text, kept) in cases {
        assert_eq!(strip_attribution(&text), kept);
    }
}

#[test]
fn shuffled_tools_give_one_prompt_and_later_changes_follow_it() {
    for name in SUPPORTED {
        let renderer = real(name);
        let with = |tools| Conversation { tools, ..vec![user("Hi")].into() };
        let mut conversation = with(vec![tool("write"), tool("read")]);
        let first = renderer.render(&conversation).unwrap();
        assert_eq!(first, renderer.render(&with(vec![tool("read"), tool("write")])).unwrap());

        let mut changed = tool("read");
        changed.schema["properties"]["offset"] = json!({ "type": "integer" });
        let notice = ToolSet::clone(&first.tools).update(&[changed, tool("grep")]).unwrap();
        let request = Message { notices: vec![notice], ..user("More") };
        conversation.messages.extend([Message::reply(Vec::new(), Vec::new()), request]);
        let next = ids(&renderer, &conversation);
        let tail = spell(&renderer, next.strip_prefix(first.tokens.as_slice()).unwrap());
        assert!(
            ["about grep", "offset", "\"write\""].iter().all(|word| tail.contains(word)),
            "{tail}"
        );
    }
}

#[test]
fn a_schema_keeps_its_key_order_and_another_order_is_no_change() {
    let (mut first, mut second) = (tool("read"), tool("read"));
    first.schema = parsed(r#"{"type": "object", "properties": {"z": {}, "a": {}}}"#);
    second.schema = parsed(r#"{"properties": {"a": {}, "z": {}}, "type": "object"}"#);
    let conversation = Conversation { tools: vec![first], ..vec![user("Hi")].into() };
    assert!(shown(&real(QWEN2), &conversation).contains(r#"{"z": {}, "a": {}}"#));
    assert_eq!(ToolSet::new(&conversation.tools).update(&[second]), None);
}

#[test]
fn echoed_arguments_keep_the_models_spelling_unless_they_mean_something_else() {
    let renderer = real(QWEN3);
    let written = r#"{"z":5000.0,  "a":"\u00e9"}"#;
    let parts =
        vec![Part::Thinking("Hm".into()), Part::Text("So\n".into()), call("f", parsed(written))];
    let generated = Message::reply(parts, spelled_out(written)).generated;
    let echo = |thinking: &str, arguments| {
        let parts = vec![
            Part::Text("So".into()),
            call("f", parsed(arguments)),
            Part::Thinking(thinking.into()),
        ];
        let reply =
            Message { generated: generated.clone(), ..Message::with_parts(Role::Assistant, parts) };
        shown(&renderer, &vec![user("Hi"), reply, user("Go on")].into())
    };
    assert!(echo("Hm", r#"{"a": "é", "z": 5000}"#).contains(written));
    assert!(echo("Hm", r#"{"z": 5001, "a": "é"}"#).contains(r#"{"z": 5001, "a": "é"}"#));
    assert!(!echo("Hm", r#"{"z": "5000", "a": "é"}"#).contains(written));
    assert!(!echo("", r#"{"z": 5000, "a": "é"}"#).contains(written));
}

#[test]
fn thinking_outlives_the_users_next_message() {
    let renderer = real(QWEN3);
    let reply = Message::with_parts(
        Role::Assistant,
        vec![Part::Thinking("Hm".into()), call("f", json!({}))],
    );
    let mut conversation =
        Conversation::from(vec![user("Hi"), reply, Message::new(Role::Tool, "42")]);
    let in_the_loop = ids(&renderer, &conversation);
    assert!(spell(&renderer, &in_the_loop).contains("<think>\nHm\n</think>\n\n<tool_call>"));
    conversation.messages.extend([Message::new(Role::Assistant, "Done"), user("Why?")]);
    assert!(ids(&renderer, &conversation).starts_with(&in_the_loop));
}

#[test]
fn the_empty_think_block_stays_before_the_reply_that_followed_it() {
    let latches = Latches { thinking: Some(false), ..Latches::default() };
    let reply = Message::reply(vec![Part::Text("Yes".into())], spelled_out("Yes"));
    let conversation = Conversation { latches, ..vec![user("Hi"), reply, user("Why?")].into() };
    let text = shown(&real(QWEN3), &conversation);
    assert!(text.contains("assistant\n<think>\n\n</think>\n\nYes<|im_end|>"), "{text}");
}

#[test]
fn the_templates_date_is_latched_and_a_new_one_is_appended() {
    let renderer = real(LLAMA_3_2);
    let latches = Latches { day: Some(Day { year: 2025, month: 12, day: 31 }), thinking: None };
    let mut prompt = renderer.render(&Conversation { latches, ..vec![user("Hi")].into() }).unwrap();
    let request = Message {
        notices: vec![Notice::Date(Day { year: 2026, month: 1, day: 1 })],
        ..user("Now?")
    };
    let round = [Message::new(Role::Assistant, "Hello"), request];
    prompt.apply(renderer.extend(&prompt.seam, &round).unwrap().unwrap());
    let text = spell(&renderer, &prompt.tokens);
    let (before, after) = text.split_once("Now?").unwrap();
    assert!(before.contains("31 Dec 2025") && after.contains("2026-01-01"), "{text}");
    assert_eq!(prompt.seam.latches(), latches);
}

#[test]
fn only_the_new_tail_is_tokenized_and_the_seam_holds() {
    let renderer = real(QWEN2);
    // The reply's line feed joins the cue's in one token, across the seam.
    let round = [Message::new(Role::Assistant, "\nab"), user("More")];
    let tails = [1, 10_000].map(|repeats| {
        let mut conversation = Conversation::from(vec![user(&"history ".repeat(repeats))]);
        let extension = renderer.extend(&renderer.render(&conversation).unwrap().seam, &round);
        let extension = extension.unwrap().unwrap();
        conversation.messages.extend(round.clone());
        assert_eq!(ids(&renderer, &conversation)[extension.keep..], extension.tokens);
        extension.tokens
    });
    assert_eq!(tails[0], tails[1]);
}
