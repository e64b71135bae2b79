//! Clearing as a client declares it.

use hearth_context::compaction::{Edit, ToolUses, Trigger};

use super::*;

fn rule() -> ToolUses {
    let (trigger, with_inputs) = (Some(Trigger::Uses(4)), Some(Vec::new()));
    ToolUses { trigger, kept: 2, least_tokens: 0, excluded: Vec::new(), with_inputs }
}

/// How many uses each of nine turns clears, and the last view. Every third call is to `grep`.
fn run(rule: ToolUses) -> (Vec<usize>, String) {
    let (policy, edit) = (Policy::off(), Edit::ToolUses(rule));
    let compactor = Compactor::new(&RENDERER, &policy, WINDOW_TOKENS);
    let mut session = Session::with_rounds(Policy::off(), 0, 0);
    let turn = |turn| {
        let tool = if turn % 3 == 0 { "grep" } else { "read" };
        session.push(calls(&[(tool, json!({ "path": format!("input{turn}") }))]));
        session.push(results(&[&format!("output{turn} {}", lines(1000))]));
        compactor.edit(&mut session.view, &edit).map_or(0, |(_, uses)| uses)
    };
    ((0..9).map(turn).collect(), session.shown())
}

#[test]
fn each_parameter_of_clearing_tool_uses_holds() {
    let (steps, shown) = run(rule());
    assert_eq!(steps, [0, 0, 0, 0, 3, 0, 0, 3, 0]);
    assert!(shown.contains("input5") && !shown.contains("output5") && shown.contains("output6"));

    assert_eq!(run(ToolUses { least_tokens: 4500, ..rule() }).0, [0, 0, 0, 0, 0, 0, 5, 0, 0]);
    assert_eq!(run(ToolUses { trigger: None, ..rule() }).0, [0, 0, 0, 0, 0, 0, 5, 0, 0]);
    assert_eq!(run(ToolUses { kept: 0, ..rule() }).0, [0, 0, 0, 0, 4, 0, 0, 0, 4]);
    let (_, shown) = run(ToolUses { excluded: vec!["grep".into()], ..rule() });
    assert!(shown.contains("output0") && !shown.contains("output1"));
    let (_, shown) = run(ToolUses { with_inputs: Some(vec!["grep".into()]), ..rule() });
    assert!(!shown.contains("input0") && shown.contains("input1"));
    assert!(!run(ToolUses { with_inputs: None, ..rule() }).1.contains("input1"));
}

#[test]
fn a_loop_of_tool_calls_is_one_thinking_turn() {
    let mut session = Session::new(Policy::off());
    for turn in ["a", "b", "c"] {
        session.push(user("Go."));
        for _ in 0..2 {
            let mut reply = calls(&[("read", json!({}))]);
            reply.parts.insert(0, Part::Thinking(turn.to_owned()));
            session.push(reply);
            session.push(results(&["ok"]));
        }
    }
    let (mut view, edit) = (session.view.clone(), Edit::Thinking { kept_turns: 2 });
    assert_eq!(session.compactor().edit(&mut view, &edit).unwrap().1, 1);
    let messages = view.conversation().messages;
    assert_eq!(messages.iter().map(Message::thinking).collect::<String>(), "bbcc");
    assert!(session.compactor().edit(&mut view, &edit).is_none());
}
