//! The work between turns.

use super::*;

/// Fills the session until the gateway starts on a summary. Returns the last prompt, and that job.
async fn nearly_full() -> (Rig, String, Call) {
    let mut rig = start(v1::CompactionSettings::default()).await;
    let mut prompt = String::new();
    for letter in ["a", "b", "c"] {
        let seen = run(&mut rig, turn(letter, &letter.repeat(4500)), "ok").await;
        assert_eq!((seen.summaries, seen.stages()), (0, vec![]));
        prompt = seen.prompt;
    }
    let summary = rig.next_call().await;
    assert!(summary.job.idle && is_summary(&summary));
    (rig, prompt, summary)
}

#[tokio::test]
async fn the_turn_that_compacts_finds_its_summary_written_and_its_prefix_computed() {
    let (mut rig, last_prompt, summary) = nearly_full().await;
    assert!(spelling(&summary).starts_with(&last_prompt));
    answer(summary, NOTES);
    let prewarming = rig.next_call().await;
    assert!(prewarming.job.idle && prewarming.job.max_tokens == 0);
    answer(prewarming, "");

    // Below the threshold the view holds, and the prepared one is extended.
    let seen = run(&mut rig, turn("d", "short"), "fine").await;
    assert!(seen.prompt.starts_with(&last_prompt) && seen.stages().is_empty());
    let prewarmed = spelling(&rig.next_call().await);

    let seen = run(&mut rig, turn("e", &"e".repeat(4500)), "ok").await;
    assert_eq!((seen.summaries, seen.stages()), (0, vec!["memory"]));
    assert_eq!(
        seen.prompt,
        format!("{}{};", prewarmed.strip_suffix(".;").unwrap(), "e".repeat(4500))
    );
    assert!(seen.prompt.contains("NOTES") && seen.prompt.contains("short;fine;"));
    assert_eq!(seen.result.cache_miss.unwrap().cause(), v1::MissCause::Compaction);
    let window = seen.result.window.unwrap();
    assert_eq!(window.used_tokens as usize, seen.prompt.len() + 2);
    assert_eq!((window.window_tokens, window.compact_at_tokens), (20_000, 16_700));
}

#[tokio::test]
async fn a_summary_that_a_turn_must_wait_for_goes_on_from_where_it_is() {
    let (mut rig, _, summary) = nearly_full().await;
    let (written, rest) = NOTES.split_at(100);
    summary.report_usage(0);
    summary.write(written);
    // A whole turn later, the gateway has read those tokens.
    run(&mut rig, turn("d", "short"), "fine").await;
    let resume = |call: Call| {
        assert!(!call.job.idle && spelling(&call).ends_with(written));
        assert_eq!(call.job.generated_tokens as usize, written.len());
        answer(call, rest);
    };
    let seen = run_with(&mut rig, turn("e", &"e".repeat(4500)), "ok", resume).await.unwrap();
    assert_eq!((seen.summaries, seen.stages()), (1, vec!["memory"]));
    summary.cancelled().await;
}

#[tokio::test]
async fn a_summary_that_no_worker_can_take_over_is_finished_where_it_is() {
    let (mut rig, _, summary) = nearly_full().await;
    rig.keeps_replies_in_place.store(true, std::sync::atomic::Ordering::Relaxed);
    let (written, rest) = NOTES.split_at(100);
    summary.report_usage(0);
    summary.write(written);
    run(&mut rig, turn("d", "short"), "fine").await;
    let (asked, placed) = (rig.scheduler.asked.clone(), rig.scheduler.asked.lock().len());
    let finish = async {
        while asked.lock().len() == placed {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        answer(summary, rest);
    };
    let (seen, ()) = tokio::join!(run(&mut rig, turn("e", &"e".repeat(4500)), "ok"), finish);
    assert_eq!((seen.summaries, seen.stages()), (0, vec!["memory"]));
}

#[tokio::test]
async fn work_is_dropped_when_the_session_moves_another_way() {
    let (mut rig, _, summary) = nearly_full().await;
    clear(&mut rig, "s", Vec::new()).await;
    summary.cancelled().await;

    let (mut rig, _, summary) = nearly_full().await;
    rig.client.delete_session(v1::DeleteSessionRequest { session_id: "s".into() }).await.unwrap();
    summary.cancelled().await;
}

#[tokio::test]
async fn old_results_are_cleared_after_a_pause_only_if_the_pool_has_lost_the_prefix() {
    let settings = v1::CompactionSettings { cold_after_seconds: Some(0), ..without_prewarming() };
    let mut rig = start(settings).await;
    let address = rig.members.borrow()[0].address.clone();
    let holding = |matched_blocks| {
        let (decode_address, predicted_ttft_seconds) = (address.clone(), 0.1);
        Some(Ok(v1::PlaceResponse {
            decode_address,
            matched_blocks,
            predicted_ttft_seconds,
            ..Default::default()
        }))
    };
    *rig.scheduler.answer.lock() = holding(1000);
    let mut seen = run(&mut rig, turn("first", "q"), CALL).await;
    for number in 0..9 {
        if number == 8 {
            *rig.scheduler.answer.lock() = holding(1);
        }
        let request = result(&number.to_string(), seen.call_id().unwrap(), "r".repeat(200));
        seen = run(&mut rig, request, CALL).await;
        assert_eq!(seen.stages(), if number == 8 { vec!["cold"] } else { vec![] });
    }
    assert_eq!(seen.prompt.matches(&"r".repeat(200)).count(), 5);
    let turns = seen.result.compactions[0].results.iter().map(|part| part.turn_index);
    assert!(turns.eq(1..=4));
}
