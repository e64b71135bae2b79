//! `hearth bench grammar`: what constraining and parsing a reply cost, on a model's vocabulary.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hearth_context::{OutputFormat, Renderer, ReplyRules, Token, Tool};
use serde_json::{Value, json};

use super::stopwatch::median;

const REPEATS: usize = 9;
const TOOLS: usize = 20;
const SENTENCE: &str = "The parser reads one line at a time, and stops at the first \"error\". ";

/// Times prose among tools, and a JSON value under a schema.
pub fn run(renderer: &Renderer) -> anyhow::Result<()> {
    let started = Instant::now();
    renderer.grammar(&ReplyRules { output: &OutputFormat::Json, ..ReplyRules::default() })?;
    println!(
        "{:<44} {:>9.1} ms",
        "first grammar, with the vocabulary's trie",
        started.elapsed().as_secs_f64() * 1e3
    );

    let mut versions = 0..;
    let cold = median(REPEATS, || time_grammar(renderer, &tools(versions.next().unwrap_or(0))))?;
    let tools = tools(0);
    let cached = median(REPEATS, || time_grammar(renderer, &tools))?;
    for (case, seconds) in [("new", cold), ("seen before", cached)] {
        println!(
            "{:<44} {:>9.2} ms",
            format!("grammar of {TOOLS} strict tools, {case}"),
            seconds * 1e3
        );
    }

    let rules = ReplyRules { tools: &tools, ..ReplyRules::default() };
    time_reply(renderer, "prose among tools", &rules, &SENTENCE.repeat(20))?;
    let edit = json!({ "path": "src/parser.rs", "text": SENTENCE, "line": 120, "mode": "append" });
    let output = OutputFormat::Schema(json!({ "type": "array", "items": schema() }));
    let rules = ReplyRules { output: &output, ..ReplyRules::default() };
    time_reply(renderer, "JSON under a schema", &rules, &Value::from(vec![edit; 10]).to_string())
}

fn schema() -> Value {
    let properties = json!({
        "path": { "type": "string" },
        "text": { "type": "string" },
        "line": { "type": "integer" },
        "mode": { "enum": ["append", "replace"] },
    });
    json!({ "type": "object", "properties": properties, "required": ["path", "text"] })
}

fn tools(version: usize) -> Vec<Tool> {
    let name = |index| format!("edit_{version}_{index}");
    let tool =
        |index| Tool { name: name(index), schema: schema(), strict: true, ..Tool::default() };
    (0..TOOLS).map(tool).collect()
}

/// A gateway's part and a worker's, in a process that is both.
fn time_grammar(renderer: &Renderer, tools: &[Tool]) -> anyhow::Result<Duration> {
    let started = Instant::now();
    let grammar = renderer.grammar(&ReplyRules { tools, ..ReplyRules::default() })?;
    renderer.matcher(&grammar.context("tools have a grammar")?, &[])?;
    Ok(started.elapsed())
}

fn time_reply(
    renderer: &Renderer,
    case: &str,
    rules: &ReplyRules,
    reply: &str,
) -> anyhow::Result<()> {
    let mut tokens = Vec::new();
    renderer.append(&mut tokens, reply)?;
    let grammar = renderer.grammar(rules)?.context("the case has a grammar")?;
    let follow = |is_masked| time_matcher(renderer, &grammar, &tokens, is_masked);
    let parse = || {
        let started = Instant::now();
        let mut parser = renderer.parser(rules, Vec::new(), String::new());
        let steps: usize = tokens.iter().map(|&token| parser.push(token).len()).sum();
        ensure!(steps > 0, "the reply gave no steps");
        Ok(started.elapsed())
    };
    let times = [
        ("check", median(REPEATS, || follow(false))?),
        ("whole mask", median(REPEATS, || follow(true))?),
        ("parse", median(REPEATS, parse)?),
    ];
    for (work, seconds) in times {
        let microseconds = seconds * 1e6 / tokens.len() as f64;
        println!("{:<44} {microseconds:>9.2} µs a token", format!("{case}: {work}"));
    }
    Ok(())
}

/// Checks each token, alone or by a mask of all tokens, and moves past it.
fn time_matcher(
    renderer: &Renderer,
    grammar: &str,
    tokens: &[Token],
    is_masked: bool,
) -> anyhow::Result<Duration> {
    let (mut matcher, started) = (renderer.matcher(grammar, &[])?, Instant::now());
    for &token in tokens {
        let is_allowed = if is_masked {
            matcher.compute_mask()?.is_allowed(token)
        } else {
            matcher.validate_tokens(&[token])? == 1
        };
        ensure!(is_allowed, "the grammar refused token {token}");
        matcher.consume_token(token)?;
    }
    Ok(started.elapsed())
}
