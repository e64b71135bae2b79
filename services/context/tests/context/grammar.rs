//! What grammars admit and refuse.

use std::collections::HashSet;

use hearth_context::{
    GrammarError, Matcher, OutputFormat, Part, Renderer, ReplyRules, Token, Tool, ToolChoice,
    ToolFormat,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use serde_json::{Value, json};

use crate::formats::*;
use crate::model::END;
use crate::seeded;

fn start(model: &Renderer, rules: &ReplyRules) -> Matcher {
    let grammar = model.grammar(rules).expect("valid rules").expect("a grammar");
    model.matcher(&grammar, &[]).expect("a valid grammar")
}

fn admits(model: &Renderer, rules: &ReplyRules, reply: &str) -> bool {
    let (mut matcher, tokens) = (start(model, rules), bytes(reply));
    matcher.try_consume_tokens(&tokens).is_ok_and(|taken| taken == tokens.len())
        && matcher.compute_mask_or_eos().is_ok_and(|mask| mask.is_allowed(END))
}

fn strict(schema: Value) -> [Tool; 1] {
    [Tool { strict: true, ..tool("f", schema) }]
}

#[test]
fn a_reply_with_no_rules_has_no_grammar() {
    assert_eq!(model(ToolFormat::Hermes).grammar(&ReplyRules::default()), Ok(None));
}

#[test]
fn a_remembered_grammar_serves_only_the_same_rules() {
    let (a, b) = (json!({ "type": "null" }), json!({ "type": "boolean" }));
    let schemas = [json!({ "a": a, "b": b }), json!({ "b": b, "a": a }), json!({ "a": b, "b": b })]
        .map(|properties| json!({ "type": "object", "properties": properties }));
    let grammars = |model: &Renderer, schema: &Value| {
        let (loose, strict) = ([tool("f", schema.clone())], strict(schema.clone()));
        let (plain, output) = (ReplyRules::default(), &OutputFormat::Schema(schema.clone()));
        let rules = [
            ReplyRules { tools: &loose, ..plain },
            ReplyRules { tools: &loose, choice: &ToolChoice::Required, ..plain },
            ReplyRules { tools: &strict, choice: &ToolChoice::Required, ..plain },
            ReplyRules { tools: &strict, ..plain },
            ReplyRules { tools: &strict, one_call_only: true, ..plain },
            ReplyRules { tools: &strict, in_thinking: true, ..plain },
            ReplyRules { output, ..plain },
        ];
        rules.map(|rules| model.grammar(&rules).unwrap().unwrap())
    };
    let model = model(ToolFormat::Hermes);
    let all: HashSet<_> = schemas.iter().flat_map(|schema| grammars(&model, schema)).collect();
    // Only the first rules ignore the schema.
    assert_eq!(all.len(), 1 + 6 * schemas.len());
}

#[test]
fn each_choice_admits_its_own_replies() {
    let (tools, masked) = (tools(), ["fs_write".to_owned()]);
    let arguments =
        json!({ "text": "é\n", "line": -3, "force": true, "owner": null, "tags": ["b"] });
    for format in FORMATS {
        let model = model(format);
        let (write, now) =
            (written(format, "fs_write", &arguments), written(format, "now", &json!({})));
        let (both, unknown) = (format!("{write}\n{now}"), written(format, "gone", &json!({})));
        let replies = ["Some {text}.", &write, &now, &both, &unknown];
        let several = matches!(format, ToolFormat::Hermes | ToolFormat::Qwen3Coder);
        let auto = ReplyRules { tools: &tools, ..ReplyRules::default() };
        let (named, prefixed) =
            (ToolChoice::Named("now".into()), ToolChoice::Prefixed("fs_".into()));
        let cases = [
            (auto, [true, true, true, several, false]),
            (ReplyRules { one_call_only: true, ..auto }, [true, true, true, false, false]),
            (ReplyRules { masked: &masked, ..auto }, [true, false, true, false, false]),
            (
                ReplyRules { masked: &masked, tools: &[], ..auto },
                [true, false, false, false, false],
            ),
            (ReplyRules { choice: &ToolChoice::None, ..auto }, [true, false, false, false, false]),
            (
                ReplyRules { choice: &ToolChoice::Required, ..auto },
                [false, true, true, several, false],
            ),
            (ReplyRules { choice: &named, ..auto }, [false, false, true, false, false]),
            (ReplyRules { choice: &prefixed, ..auto }, [false, true, false, false, false]),
            (
                ReplyRules { output: &OutputFormat::Json, ..auto },
                [false, true, true, several, format == ToolFormat::Llama3],
            ),
        ];
        for (index, (rules, expected)) in cases.into_iter().enumerate() {
            let admitted = |rules: &ReplyRules, thought: &str| {
                replies.map(|reply| admits(&model, rules, &format!("{thought}{reply}")))
            };
            assert_eq!(admitted(&rules, ""), expected, "{format:?} {index}");
            if thinks(format) {
                let opened = ReplyRules { in_thinking: true, ..rules };
                assert_eq!(admitted(&rules, "<think>\n<tool_call>?</think>\n\n"), expected);
                assert_eq!(admitted(&opened, "Hm.\n</think>\n\n"), expected, "{format:?} {index}");
            }
        }
    }
}

#[test]
fn output_is_held_to_its_schema_with_bounded_white_space() {
    let schema = json!({ "properties": { "n": { "type": "integer" } }, "required": ["n"], "type": "object" });
    let (model, output) = (model(ToolFormat::Plain), OutputFormat::Schema(schema));
    let rules = ReplyRules { output: &output, ..ReplyRules::default() };
    for good in ["{\"n\":1}", "{\n  \"n\": -20\n}"] {
        assert!(admits(&model, &rules, good), "{good}");
    }
    let long = format!("{{\"n\": {}}}", "1".repeat(30));
    for bad in
        ["{}", "{\"n\": 1.5}", "{\"n\": 1, \"m\": 2}", "{\n\n\"n\": 1}", "{\"n\": 1} ok", &long]
    {
        assert!(!admits(&model, &rules, bad), "{bad}");
    }
}

#[test]
fn an_answer_in_json_may_start_like_a_call() {
    let (model, tools) = (model(ToolFormat::Llama3), tools());
    let rules = ReplyRules { tools: &tools, output: &OutputFormat::Json, ..ReplyRules::default() };
    for answer in [r#"{"name": "no", "age": 3}"#, "{\n  \"city\": \"Oslo\"\n}"] {
        assert!(admits(&model, &rules, answer), "{answer}");
    }
}

/// The parser and the grammar agree, and so do a mask and the check of one token.
#[test]
fn any_walk_through_a_strict_grammar_ends_in_valid_calls() {
    let tools = strict(json!({
        "type": "object",
        "properties": {
            "word": { "type": "string", "minLength": 1, "maxLength": 3 },
            "unit": { "enum": ["1", "two", null] },
            "size": { "type": "integer", "minimum": 5, "maximum": 40 },
            "flags": { "type": "array", "items": { "type": "boolean" }, "maxItems": 2 },
        },
        "required": ["word", "size"],
    }));
    let rules =
        ReplyRules { tools: &tools, choice: &ToolChoice::Required, ..ReplyRules::default() };
    for format in FORMATS {
        let model = model(format);
        let property = |mut choices: u64| {
            let (mut matcher, mut reply) = (start(&model, &rules), Vec::new());
            // A thought has no bound, so the walk starts after one.
            if thinks(format) {
                reply = bytes("<think></think>");
                matcher.consume_tokens(&reply).unwrap();
            }
            while !matcher.is_stopped() {
                choices = choices.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let (mask, random) = (matcher.compute_mask().unwrap(), (choices >> 33) as usize);
                let other = random as Token % (END + 2);
                prop_assert_eq!(
                    matcher.validate_tokens(&[other]).unwrap() == 1,
                    mask.is_allowed(other)
                );
                let token = mask.to_list()[random % mask.num_set()];
                matcher.consume_token(token).unwrap();
                reply.push(token);
            }
            let (_, parts) = parse(&model, &rules, &[], &reply);
            prop_assert!(!parts.is_empty());
            for part in parts {
                let Part::Call(call) = part else { panic!("{part:?} is no call") };
                let Value::Object(mut arguments) = call.arguments else { panic!("no object") };
                let mut take = |key| arguments.remove(key).unwrap_or_default();
                prop_assert!((1..=3).contains(&take("word").as_str().unwrap().chars().count()));
                prop_assert!((5..=40).contains(&take("size").as_u64().unwrap()));
                prop_assert!([json!("1"), json!("two"), Value::Null].contains(&take("unit")));
                let flags: Option<Vec<bool>> = serde_json::from_value(take("flags")).unwrap();
                prop_assert!(flags.unwrap_or_default().len() <= 2 && arguments.is_empty());
            }
            Ok(())
        };
        TestRunner::new(Config { cases: 24, ..seeded() }).run(&any::<u64>(), property).unwrap();
    }
}

#[test]
fn an_odd_schema_is_refused_only_where_it_is_strict() {
    let of = |property: Value| json!({ "properties": { "k": property }, "required": ["k"] });
    let odd = [
        of(json!({ "type": "array", "uniqueItems": true })),
        of(json!({ "type": "string", "pattern": "(?=a)b" })),
        of(json!({ "$ref": "https://example.com/schema" })),
        of(json!({ "type": "integer", "minimum": 2, "maximum": 1 })),
        of(json!({ "type": "integer", "minimum": "é".repeat(99) })),
        json!({ "type": "array" }),
        json!("nonsense"),
    ];
    for (format, schema) in [ToolFormat::Plain, ToolFormat::Qwen3Coder]
        .into_iter()
        .flat_map(|format| odd.clone().map(|odd| (format, odd)))
    {
        let (model, mut tools) = (model(format), [tools(), strict(schema.clone()).into()].concat());
        let required = ReplyRules { choice: &ToolChoice::Required, ..ReplyRules::default() };
        let refusal = model.grammar(&ReplyRules { tools: &tools, ..required });
        assert!(
            matches!(refusal, Err(GrammarError::StrictTool { name, .. }) if name == "f"),
            "{schema}"
        );

        tools[2].strict = false;
        let rules = ReplyRules { tools: &tools, ..required };
        assert!(admits(&model, &rules, &written(format, "f", &json!({ "k": [1] }))), "{schema}");
        assert!(!admits(&model, &rules, &written(format, "fs_write", &json!({}))));
    }
}

#[test]
fn schemas_as_zod_and_pydantic_write_them_are_enforced() {
    let properties = json!({
        "path": { "type": "string", "format": "path" },
        "map": { "type": "object", "propertyNames": { "type": "string" } },
        "place": { "enum": [38.448624110701644] },
    });
    let object = json!({ "type": "object", "properties": properties, "required": ["map"] });
    let schema = json!({ "type": "object", "$ref": "#/$defs/A", "$defs": { "A": object } });
    for format in [ToolFormat::Hermes, ToolFormat::Qwen3Coder] {
        let (model, tools) = (model(format), strict(schema.to_string().parse().unwrap()));
        let rules =
            ReplyRules { tools: &tools, choice: &ToolChoice::Required, ..Default::default() };
        let admits = |arguments| admits(&model, &rules, &written(format, "f", &arguments));
        assert!(admits(json!({ "path": "a", "map": { "k": 1 }, "place": 38.448624110701644 })));
        assert!(!admits(json!({})));
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let (model, tools) = (model(ToolFormat::Hermes), tools());
    let refusal = |rules| model.grammar(&rules).unwrap_err().to_string();
    let (auto, choice) =
        (ReplyRules { tools: &tools, ..Default::default() }, ToolChoice::Named("x".into()));
    assert!(refusal(ReplyRules { choice: &choice, ..auto }).contains("the tool \"x\""));
    let output = OutputFormat::Schema(json!({ "not": { "type": "null" } }));
    assert_eq!(
        refusal(ReplyRules { output: &output, ..auto }),
        "the output schema cannot be enforced: Unimplemented keys: [\"not\"]"
    );
}

#[test]
fn a_schema_that_is_wide_or_long_is_enforced_or_refused() {
    let wide =
        |keys| json!({ "required": (0..keys).map(|key| format!("k{key}")).collect::<Vec<_>>() });
    let chain = |links: usize| {
        let link =
            |index| json!({ "items": { "$ref": format!("#/$defs/{}", (index + 1) % links) } });
        let links: Value = (0..links).map(|index| (index.to_string(), link(index))).collect();
        json!({ "$defs": links, "properties": { "k": { "$ref": "#/$defs/0" } } })
    };
    let model = model(ToolFormat::Hermes);
    let grammar =
        |schema| model.grammar(&ReplyRules { tools: &strict(schema), ..Default::default() });
    for (within, past) in [(wide(4990), wide(20_000)), (chain(1600), chain(5000))] {
        grammar(within).unwrap();
        assert!(grammar(past).unwrap_err().to_string().contains("more than 5000"));
    }
    let optional: Value = (0..501).map(|key| (key.to_string(), json!({}))).collect();
    let refusal = grammar(json!({ "properties": optional })).unwrap_err();
    assert!(refusal.to_string().contains("more than 500 properties"));
}

#[test]
fn a_thousand_tools_fit_in_one_grammar() {
    let schema = &tools()[0].schema;
    let tools: Vec<Tool> =
        (0..1024).map(|index| tool(&format!("t{index}"), schema.clone())).collect();
    let rules = ReplyRules { tools: &tools, ..ReplyRules::default() };
    let reply = written(ToolFormat::Plain, "t1023", &json!({ "text": "" }));
    assert!(admits(&model(ToolFormat::Plain), &rules, &reply));
}
