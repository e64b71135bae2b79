//! Summaries that fail, turns that fail after one, and messages that nothing can fit.

use tonic::Code;

use super::*;

async fn due(auto_tokens: u32, first_bytes: usize) -> (Rig, Seen) {
    let auto_tokens = Some(auto_tokens);
    let mut rig = start(v1::CompactionSettings { auto_tokens, ..without_prewarming() }).await;
    let seen = run(&mut rig, turn("first", &"a".repeat(first_bytes)), "ok").await;
    (rig, seen)
}

#[tokio::test]
async fn a_bad_summary_changes_nothing_and_three_stop_the_attempts_until_one_is_asked_for() {
    let cases: [(fn(Call), _, _); 5] = [
        (|call| call.fail(Status::invalid_argument("no")), 5000, "request failed"),
        (|call| answer(call, ""), 5000, "empty"),
        (|call| answer(call, r#"{"request": "cut of"#), 5000, "malformed"),
        (|call| answer(call, CALL), 5000, "summary"),
        (|call| answer(call, NOTES), 300, "frees nothing"),
    ];
    for (summarize, first_bytes, words) in cases {
        let (mut rig, mut last) = due(400, first_bytes).await;
        for number in 1..=4 {
            let seen = run_with(&mut rig, turn(&number.to_string(), "q"), "ok", summarize).await;
            let seen = seen.unwrap();
            assert_eq!(seen.prompt, format!("{}ok;q;", last.prompt), "{words}");
            assert_eq!(seen.summaries, usize::from(number <= 3), "{words}");
            assert_eq!(seen.result.compactions.len(), seen.summaries);
            for step in &seen.result.compactions {
                assert!(step.failure.contains(words) && !step.breaks_prefix, "{step:?}");
                assert_eq!(step.failures_in_a_row, number);
            }
            assert_eq!(seen.result.window.unwrap().compact_at_tokens == 0, number >= 3);
            last = seen;
        }
        if words == "empty" {
            let mut rig = after_a_crash(&rig).await;
            assert_eq!(run(&mut rig, turn("5", "q"), "ok").await.summaries, 0);
            let step = compact(&mut rig, "s").await.unwrap();
            assert_eq!((&*step.stage, &*step.failure, step.failures_in_a_row), ("manual", "", 0));
        }
    }
}

#[tokio::test]
async fn a_summary_is_on_disk_before_it_is_used_and_counts_only_with_its_turn() {
    let (mut rig, first) = due(8000, 6000).await;
    let request = turn("2", &"b".repeat(3000));
    let events = send(&mut rig, request.clone()).await;
    answer(rig.next_call().await, NOTES);
    let call = rig.next_call().await;
    let compacted = spelling(&call);
    assert!(compacted.contains("NOTES"));

    let again = run(&mut after_a_crash(&rig).await, request, "ok").await;
    assert_eq!((&again.prompt, again.summaries, again.stages()), (&compacted, 0, vec!["auto"]));

    call.fail(Status::invalid_argument("no"));
    read_to_end(events).await.unwrap_err();
    let other = run(&mut rig, turn("2", "q"), "ok").await;
    assert_eq!((&other.prompt, other.stages()), (&format!("{}ok;q;", first.prompt), vec![]));
}

#[tokio::test]
async fn a_cancel_does_not_wait_for_a_summary() {
    let (mut rig, _) = due(8000, 6000).await;
    let events = send(&mut rig, turn("2", &"b".repeat(3000))).await;
    let summary = rig.next_call().await;
    let request = v1::CancelTurnRequest { session_id: "s".into(), turn_id: "2".into() };
    assert_eq!(rig.client.cancel_turn(request).await.unwrap_err().code(), Code::NotFound);
    read_to_end(events).await.unwrap_err();
    summary.cancelled().await;
}

#[tokio::test]
async fn a_message_that_cannot_fit_is_refused_as_that_and_costs_no_summary() {
    let (mut rig, first) = due(16_000, 6000).await;
    let request = turn("2", &"b".repeat(WINDOW_TOKENS));
    let error = run_with(&mut rig, request, "", |_| panic!("a summary")).await.unwrap_err();
    assert_eq!(error.code(), Code::OutOfRange);
    assert!(error.message().contains("the new message cannot fit"), "{error}");
    assert_eq!(run(&mut rig, turn("2", "q"), "ok").await.prompt, format!("{}ok;q;", first.prompt));
}

#[tokio::test]
async fn a_session_stays_within_a_pool_that_is_smaller_than_the_window() {
    let mut rig = start(without_prewarming()).await;
    rig.members
        .send_modify(|members| members[0].model.as_mut().unwrap().room_tokens = Some(10_000));
    for number in 0..6 {
        let seen = run(&mut rig, turn(&number.to_string(), &"a".repeat(3000)), "ok").await;
        assert!(seen.prompt.len() < 10_000);
    }
}

#[tokio::test]
async fn a_drain_finishes_a_turn_that_was_accepted_but_has_no_worker_yet() {
    let (mut rig, _) = due(8000, 6000).await;
    let gateway = rig.gateway.clone();
    let mut drained = Box::pin(gateway.drain());
    let begin_draining = |call| {
        assert!(futures::FutureExt::now_or_never(&mut drained).is_none());
        answer(call, NOTES);
    };
    let seen = run_with(&mut rig, turn("2", &"b".repeat(3000)), "ok", begin_draining).await;
    assert_eq!(seen.unwrap().summaries, 1);
    drained.await;
}
