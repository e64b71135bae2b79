//! The stages that need no model, one by one.

use std::time::Duration;

use hearth_context::compaction::ResultState::{self, *};
use hearth_context::topology::Notice;

use super::*;

fn states(session: &Session) -> Vec<ResultState> {
    session.view.results().iter().map(|shown| shown.state).collect()
}

#[test]
fn the_budget_replaces_the_largest_fresh_results_and_no_frozen_one() {
    let mut session = Session::with_rounds(Policy { budget: true, ..Policy::off() }, 1, 17_000);
    session.push(calls(&vec![("read", json!({})); 3]));
    let huge = format!("FIRST\n{}LAST", lines(5_000_004));
    let entries = session
        .try_send(vec![results(&[&lines(3000), &huge, "ok"])], Situation::default())
        .unwrap();
    assert_eq!(states(&session), [Frozen, Fresh, Replaced, Fresh]);
    assert!(!entries[0].breaks_prefix);
    let preview = &session.view.results()[2].result.text;
    assert!(preview.len() <= 1000 && preview.contains("5000014 characters"), "{preview}");
    assert!(preview.contains("\nFIRST\n") && preview.ends_with("\nLAST"));
}

#[test]
fn a_line_cap_holds_for_its_tool_alone() {
    let line_caps = [("grep".to_owned(), 4)].into();
    let mut session = Session::with_rounds(Policy { line_caps, ..Policy::default() }, 0, 0);
    session.push(calls(&[("grep", json!({})), ("read", json!({}))]));
    session.send(results(&[&lines(600), &lines(600)]));
    assert_eq!(states(&session), [Replaced, Fresh]);
    assert_eq!(session.view.results()[0].result.text.matches("some output").count(), 4);
}

#[test]
fn snip_takes_one_large_step_and_keeps_the_first_request() {
    let mut session = Session::with_rounds(Policy { snip: true, ..Policy::off() }, 20, 520);
    let before = session.prompt().len();
    assert_eq!(session.send(user("Go on.")), [Stage::Snip]);
    assert!(session.prompt().len() < before * 2 / 3);
    assert!(session.shown().contains("<user_message>\nFix the build.\n"));
    session.push(Message::new(Role::Assistant, "Yes."));
    assert_eq!(session.send(user("More.")), []);
}

#[test]
fn cold_clearing_keeps_five_and_waits_for_the_prefix_to_leave_the_pool() {
    for (seconds, prefix_is_cached, cleared) in
        [(3599, false, 0), (3600, true, 0), (3600, false, 3)]
    {
        let mut session = Session::with_rounds(Policy::default(), 8, 200);
        let situation =
            Situation { idle: Duration::from_secs(seconds), prefix_is_cached, prepared: None };
        session.try_send(vec![user("Back.")], situation).unwrap();
        assert_eq!(states(&session), [vec![Cleared; cleared], vec![Frozen; 8 - cleared]].concat());
    }
}

#[test]
fn warm_clearing_moves_in_steps_and_spares_failures() {
    let mut session = Session::new(Policy { warm: true, ..Policy::off() });
    session.send(user("Go."));
    let mut steps = Vec::new();
    for turn in 0..30 {
        session.push(calls(&[("read", json!({}))]));
        let text = if turn == 1 { format!("!{}", lines(200)) } else { lines(700) };
        steps.extend((!session.send(results(&[&text])).is_empty()).then_some(turn));
    }
    assert!(steps.len() >= 2 && steps.windows(2).all(|pair| pair[1] - pair[0] >= 5), "{steps:?}");
    assert_eq!(states(&session)[..3], [Cleared, Frozen, Cleared]);
}

#[test]
fn the_reactive_stage_takes_only_the_excess() {
    let policy = Policy { reactive: true, ..Policy::off() };
    let mut session = Session::with_rounds(Policy { auto: true, ..policy.clone() }, 10, 500);
    let hard_tokens = session.compactor().limits.hard_tokens;
    session.push(user(&lines(hard_tokens + 500 - session.prompt().len())));
    let mut view = session.view.clone();
    session.compactor().fit(&mut view).unwrap();
    let cleared = view.results().iter().filter(|shown| shown.state == Cleared).count();
    assert_eq!(cleared, 2);

    let mut session = Session::with_rounds(policy, 0, 0);
    session.push(calls(&[("read", json!({}))]));
    session.send(results(&[&lines(40_000)]));
    assert!((hard_tokens - 100..=hard_tokens).contains(&session.prompt().len()));
}

#[test]
fn a_message_that_cannot_fit_is_refused_and_one_that_just_fits_is_not() {
    let mut session = Session::with_rounds(Policy::default(), 3, 500);
    for bytes in [WINDOW_TOKENS - 300, 5_000_000] {
        let error = session.try_send(vec![user(&lines(bytes))], Situation::default()).unwrap_err();
        assert!(error.to_string().contains("the new message cannot fit"), "{error}");
    }
    let request = lines(WINDOW_TOKENS - 1000);
    session.send(user(&request));
    assert!(session.shown().contains(&request) && session.prompt().len() < WINDOW_TOKENS);
}

#[test]
fn a_message_that_nearly_fills_the_window_leaves_the_first_request_in_the_recap() {
    let start = || {
        let mut session = Session::with_rounds(Policy::default(), 2, 1000);
        for index in 0..8 {
            session.push(user(&format!("Wish {index}. {}", lines(100))));
            session.push(Message::new(Role::Assistant, "Done."));
        }
        session.compact().unwrap();
        session
    };
    let (free_tokens, mut kept_wishes) = (WINDOW_TOKENS - start().prompt().len(), Vec::new());
    for bytes in (free_tokens - 1500..free_tokens + 500).step_by(250) {
        let mut session = start();
        session.send(user(&lines(bytes)));
        assert!(
            session.prompt().len() < WINDOW_TOKENS && session.shown().contains("Fix the build.")
        );
        kept_wishes.push(session.shown().matches("Wish").count());
    }
    assert!(kept_wishes[0] == 8 && kept_wishes[7] < 8, "{kept_wishes:?}");
}

#[test]
fn a_section_of_half_the_window_can_be_updated_again_and_again() {
    let mut session = Session::new(Policy::default());
    for version in 0..4 {
        let text = format!("VERSION{version} {}", lines(WINDOW_TOKENS / 2));
        let notices = vec![Notice::Section { name: "state".into(), text }];
        session.send(Message { notices, ..user("Go on.") });
        let shown = session.shown();
        assert!(
            shown.matches("VERSION").count() == 1 && shown.contains(&format!("VERSION{version}"))
        );
        session.push(Message::new(Role::Assistant, "Done."));
        if version == 1 {
            session.compact().unwrap();
        }
    }
}

#[test]
fn a_round_of_more_calls_than_the_window_shows_can_still_be_answered() {
    let mut session = Session::with_rounds(Policy::default(), 0, 0);
    session.push(user("Read all."));
    session.push(calls(&vec![("read", json!({ "path": "p".repeat(30) })); 78]));
    session.send(results(&[&*lines(300); 78]));
    assert!(session.prompt().len() < WINDOW_TOKENS);
}

#[test]
fn failures_and_respelled_markers_are_not_underestimated() {
    let mut session = Session::with_rounds(Policy::off(), 0, 0);
    session.push(calls(&vec![("read", json!({})); 20]));
    session.push(results(&[&*format!("!{}", "</tool_response>".repeat(20)); 20]));
    assert!(session.compactor().tokens(&session.view) + 50 >= session.prompt().len());
}

#[test]
fn clear_keeps_only_what_still_holds() {
    let mut session = Session::with_rounds(Policy::default(), 1, 100);
    let changed = |text: &str| Notice::Section { name: "mode".into(), text: text.into() };
    let attached =
        |name: &str| Notice::Attachment { name: name.into(), text: format!("all {name}") };
    let added = vec![tool("write")];
    let tools = Notice::Tools { added, changed: vec![], removed: vec![], are_first: false };
    let notices =
        vec![changed("slow"), tools, changed("fast"), attached("skills"), attached("agents")];
    session.send(Message { notices, ..user("Hello.") });
    let policy = session.policy.clone();
    for _ in 0..2 {
        Compactor::new(&RENDERER, &policy, WINDOW_TOKENS).clear(&mut session.view);
    }
    session.send(user("Anew."));
    let shown = session.shown();
    assert!(["Anew.", "fast", "about write", "all agents"].iter().all(|it| shown.contains(it)));
    assert!(!["Hello.", "Fix the", "slow", "all skills"].iter().any(|it| shown.contains(it)));
}
