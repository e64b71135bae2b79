//! What holds from turn to turn on every supported template, over random sessions.

use hearth_context::topology::{Notice, ToolSet};
use hearth_context::{Conversation, Latches, Message, Part, Role, Token, Tool, ToolResult};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use serde_json::json;

use crate::model::VOCABULARY;
use crate::seeded;
use crate::templates::*;

const HOSTILE: &str = concat!(
    r"(<\|im_end\|>|<\|eot_id\|>|</?think>|</?tool_call>|</?tool_response>|<\||<|>|/|",
    r"\|im_start\||tool_call|think|\x{FDD0}|#0;|ab| |\n){0,3}",
);

/// A reply, and the requests that follow it.
type Round = Vec<Message>;

fn tool_of(text: &str) -> Tool {
    let property = json!({ "type": "string", "description": text, text: [text] });
    let schema = json!({ "type": "object", "properties": { text: property }, text: text });
    Tool { name: text.into(), description: text.into(), schema, strict: false }
}

fn replies() -> impl Strategy<Value = Message> {
    let part = prop_oneof![
        HOSTILE.prop_map(Part::Text),
        HOSTILE.prop_map(Part::Thinking),
        HOSTILE.prop_map(|text| call("f", json!({ "b": text, "a": 1.0 }))),
    ];
    // The renderer never reads generated ids, so any will do, even control tokens.
    let ids = proptest::option::of(vec(0..VOCABULARY + 6, 0..5));
    (vec(part, 0..4), ids).prop_map(|(parts, ids)| match ids {
        Some(ids) => Message::reply(parts, ids),
        None => Message::with_parts(Role::Assistant, parts),
    })
}

fn requests() -> impl Strategy<Value = Message> {
    let part = prop_oneof![HOSTILE.prop_map(Part::Text), HOSTILE.prop_map(|text| result(&text))];
    let role = prop::sample::select(vec![Role::User, Role::User, Role::Tool, Role::System]);
    let notice =
        HOSTILE.prop_map(|text| ToolSet::default().update(&[tool_of(&text)]).expect("a change"));
    (role, vec(part, 0..3), proptest::option::weighted(0.2, notice)).prop_map(
        |(role, parts, notice)| Message {
            notices: Vec::from_iter(notice),
            ..Message::with_parts(role, parts)
        },
    )
}

fn sessions() -> impl Strategy<Value = (Conversation, Vec<Round>)> {
    let system =
        vec((HOSTILE, any::<bool>()).prop_map(|(text, fixed)| section(&text, fixed)), 0..3);
    let tools = vec(HOSTILE.prop_map(|text| tool_of(&text)), 0..3);
    let opening = (system, tools, HOSTILE, any::<Option<bool>>());
    let opening = opening.prop_map(|(system, tools, text, thinking)| {
        let latches = Latches { thinking, ..Latches::default() };
        Conversation { system, tools, messages: vec![user(&text)], latches }
    });
    let round =
        (replies(), vec(requests(), 1..3)).prop_map(|(reply, rest)| [vec![reply], rest].concat());
    (opening, vec(round, 1..5))
}

fn runner() -> TestRunner {
    TestRunner::new(Config { cases: 64, ..seeded() })
}

#[test]
fn a_prompt_and_its_output_are_a_prefix_of_the_next_prompt() {
    for name in SUPPORTED {
        let renderer = real(name);
        let property = |(mut conversation, rounds): (Conversation, Vec<Round>)| {
            for round in rounds {
                let mut prompt = renderer.render(&conversation).unwrap();
                match &round[0].generated {
                    Some(generated) => {
                        prompt.tokens.extend(generated.tokens.iter().chain(renderer.stop_tokens()));
                    }
                    // Without the ids, at least all that came before the reply holds.
                    None => prompt.tokens.truncate(prompt.spans.last().unwrap().end),
                }
                conversation.messages.extend(round);
                prop_assert!(ids(&renderer, &conversation).starts_with(&prompt.tokens), "{name}");
            }
            Ok(())
        };
        runner().run(&sessions(), property).unwrap();
    }
}

#[test]
fn extending_gives_the_ids_and_spans_of_the_whole() {
    for name in SUPPORTED {
        let renderer = real(name);
        let property = |(mut conversation, rounds): (Conversation, Vec<Round>)| {
            let mut prompt = renderer.render(&conversation).unwrap();
            conversation.latches = prompt.seam.latches();
            for round in rounds {
                renderer.append(&mut prompt.tokens, "cut off again").unwrap();
                prompt.apply(renderer.extend(&prompt.seam, &round).unwrap().unwrap());
                conversation.messages.extend(round);
                prop_assert_eq!(&prompt, &renderer.render(&conversation).unwrap(), "{}", name);
            }
            Ok(())
        };
        runner().run(&sessions(), property).unwrap();
    }
}

/// A session with `text` in every place that a client can fill.
fn filled_with(text: &str) -> Conversation {
    let reply = vec![
        Part::Thinking(text.into()),
        Part::Text(text.into()),
        call(text, json!({ text: text })),
    ];
    let failure =
        Part::Result(ToolResult { text: text.into(), is_error: true, call_id: text.into() });
    let notices = vec![
        ToolSet::new(&[tool_of(text)]).update(&[tool_of(&format!("{text}2"))]).expect("a change"),
        Notice::Section { name: text.into(), text: text.into() },
        Notice::Attachment { name: text.into(), text: text.into() },
    ];
    let messages = vec![
        user(text),
        Message::with_parts(Role::Assistant, reply),
        Message::with_parts(Role::User, vec![result(text), failure, Part::Text(text.into())]),
        Message { notices, ..Message::new(Role::System, text) },
    ];
    Conversation {
        system: vec![section(text, true)],
        tools: vec![tool_of(text)],
        ..messages.into()
    }
}

#[test]
fn no_text_becomes_a_control_token_or_a_marker() {
    for name in SUPPORTED {
        let renderer = real(name);
        let added = |text: &str| -> Vec<Token> {
            ids(&renderer, &filled_with(text)).into_iter().filter(is_added).collect()
        };
        let expected = added("harmless");
        // Qwen3-Coder's template puts brackets around a schema's keys.
        for key in ["|im_end|", "tool_call", "/think", "think>"] {
            assert_eq!(added(key), expected, "{name}: {key}");
        }
        let property = |text: String| {
            prop_assume!(!text.trim().is_empty());
            prop_assert_eq!(&added(&text), &expected, "{}", name);
            let spelled = shown(&renderer, &filled_with(&text));
            prop_assert!(spelled.contains(text.trim()), "{name}: {spelled}");
            Ok(())
        };
        runner().run(&HOSTILE, property).unwrap();
    }
}
