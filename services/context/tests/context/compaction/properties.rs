//! What holds for every session, whatever its messages, its policy and its model's summaries.

use std::time::Duration;

use hearth_context::compaction::{Decision, LogError};
use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
struct Turn {
    request_bytes: usize,
    reply_bytes: usize,
    /// One for each call in the reply.
    result_bytes: Vec<usize>,
    is_idle: bool,
    is_cold: bool,
    summary_fails: bool,
    is_compacted: bool,
}

fn turn() -> impl Strategy<Value = Turn> {
    let size = || prop_oneof![12 => 0..900_usize, 3 => 900..6000_usize, 1 => 6000..20_000_usize];
    let result = prop_oneof![8 => size(), 1 => Just(300_000)];
    let rarely = prop::bool::weighted;
    let flags = (any::<bool>(), rarely(0.1), rarely(0.4), rarely(0.03));
    (size(), size(), prop::collection::vec(result, 0..4), flags).prop_map(|(a, b, c, flags)| Turn {
        request_bytes: a,
        reply_bytes: b,
        result_bytes: c,
        is_idle: flags.0,
        is_cold: flags.1,
        summary_fails: flags.2,
        is_compacted: flags.3,
    })
}

fn policy() -> impl Strategy<Value = Policy> {
    any::<[bool; 4]>().prop_map(|[budget, snip, warm, auto]| Policy {
        budget,
        snip,
        warm,
        auto,
        ..Policy::default()
    })
}

fn assert_paired(messages: &[Message]) {
    let mut awaited = Vec::new();
    for part in messages.iter().flat_map(|message| &message.parts) {
        match part {
            Part::Call(call) => awaited.push(&call.id),
            Part::Result(result) => assert_eq!(awaited.remove(0), &result.call_id),
            Part::Text(_) | Part::Thinking(_) => {}
        }
    }
    assert!(awaited.is_empty());
}

fn assert_replayable(session: &Session) {
    let stored = session.log.iter().map(|entry| Entry::from_json(&entry.to_json()).expect("JSON"));
    let log: Vec<_> = stored.collect();
    let last_start = log.iter().rev().find_map(Entry::start).unwrap_or(0);
    for start in [0, last_start] {
        let mut log = &log[log.partition_point(|entry| entry.at < start)..];
        let mut view = View::starting_at(opening(), start);
        view.replay(session.history[start..].to_vec(), &mut log);
        assert!(view.conversation() == session.view.conversation());
        assert_eq!((view.len(), view.failures()), (session.history.len(), session.view.failures()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..crate::seeded() })]

    #[test]
    fn a_session_fits_stays_paired_replays_and_reports_each_break(
        policy in policy(),
        turns in prop::collection::vec(turn(), 10..25),
    ) {
        let mut session = Session::new(policy);
        let (mut answers, mut last_prompt, mut logged) = (Vec::new(), Vec::new(), 0);
        for turn in turns {
            let garbled = |_: &_| Message::new(Role::Assistant, "{");
            session.summarizer = if turn.summary_fails { garbled } else { good_summary };
            let situation = Situation {
                idle: Duration::from_secs(if turn.is_cold { 7200 } else { 1 }),
                ..Situation::default()
            };
            if answers.is_empty() {
                answers.push(user(&lines(turn.request_bytes)));
            }
            let before = session.view.conversation();
            if session.try_send(std::mem::take(&mut answers), situation).is_err() {
                prop_assert!(turn.request_bytes > WINDOW_TOKENS * 9 / 10);
                prop_assert!(session.view.conversation() == before);
                continue;
            }

            let prompt = session.prompt();
            prop_assert!(prompt.len() < WINDOW_TOKENS);
            let estimate = session.compactor().tokens(&session.view);
            prop_assert!(estimate.abs_diff(prompt.len()) < WINDOW_TOKENS / 20);
            assert_paired(&session.view.conversation().messages);
            let is_reported = session.log[logged..].iter().any(|entry| entry.breaks_prefix);
            prop_assert_eq!(prompt.starts_with(&last_prompt), !is_reported || last_prompt.is_empty());
            logged = session.log.len();

            let texts: Vec<_> = turn.result_bytes.iter().map(|&bytes| lines(bytes)).collect();
            let mut reply = calls(&vec![("read", json!({ "path": "a.txt" })); texts.len()]);
            reply.parts.insert(0, Part::Text(lines(turn.reply_bytes)));
            session.push(reply);
            // All up to the end of the reply, without the cue for another.
            last_prompt = session.prompt();
            last_prompt.truncate(last_prompt.len() - "assistant\n".len() - 2);
            if !texts.is_empty() {
                answers.push(results(&texts.iter().map(String::as_str).collect::<Vec<_>>()));
            }
            if turn.is_idle {
                session.idle();
            }
            if turn.is_compacted {
                session.compact();
            }
        }
        assert_replayable(&session);
    }
}

#[test]
fn the_view_stays_small_however_long_the_session() {
    let mut session = Session::new(Policy::default());
    for turn in 0..400 {
        session.send(user(&format!("Step {turn}.")));
        session.push(calls(&[("read", json!({ "path": format!("f{turn}.rs") }))]));
        session.send(results(&[&lines(300)]));
        session.push(Message::new(Role::Assistant, "Read."));
        assert!(session.view.len() - session.view.start() < 400);
    }
    assert!(session.shown().contains("Step 0.") && session.shown().contains("Step 399."));
    assert_replayable(&session);
}

#[test]
fn the_stored_form_is_pinned_and_a_newer_one_is_refused() {
    let stored = r#"{"version":1,"entry":{"at":3,"stage":"cold","decision":{"clear":[{"message":2,"part":0}]},"tokens_before":9,"tokens_after":5,"breaks_prefix":true,"failures":0}}"#;
    let entry = Entry::from_json(stored).unwrap();
    assert!(matches!(entry.decision, Decision::Clear(_)));
    assert_eq!(entry.to_json(), stored);

    let mut session = Session::with_rounds(Policy::off(), 1, 100);
    session.view.apply(&entry);
    let placeholder = "[Result cleared to save room. Call the tool again if needed.]";
    assert_eq!(session.view.results()[0].result.text, placeholder);
    assert!(matches!(Entry::from_json(r#"{"version":2,"entry":[]}"#), Err(LogError::Version(2))));
}
