//! Clearing that the model chooses while a call is pending.

use super::*;

#[tokio::test]
async fn the_model_names_old_results_at_idle_priority_and_never_a_recent_or_failed_one() {
    let (chosen, warm) = (Some(true), Some(false));
    let mut rig = start(v1::CompactionSettings { chosen, warm, ..Default::default() }).await;
    let mut seen = run(&mut rig, turn("first", "q"), CALL).await;
    for letter in ["a", "b", "c", "d", "e", "f", "g", "h"] {
        let mut request = result(letter, seen.call_id().unwrap(), letter.repeat(1100));
        if let Some(Kind::Result(result)) = &mut request.messages[0].parts[0].kind {
            result.is_error = letter == "a";
        }
        seen = run(&mut rig, request, CALL).await;
        assert!(seen.stages().is_empty());
    }

    // `a` failed and the last five are recent, so `b` and `c` are on offer.
    let choice = rig.next_call().await;
    let asked = spelling(&choice);
    assert!(choice.job.idle && choice.job.grammar.contains("[1,2]"), "{}", choice.job.grammar);
    assert!(asked.starts_with(&seen.prompt) && asked.contains("\n2. read"), "{asked}");
    answer(choice, r#"{"done_with":[2,2,7]}"#);
    let prewarming = rig.next_call().await;
    assert!(prewarming.job.idle && !spelling(&prewarming).contains("cccc"));
    answer(prewarming, "");

    // The gateway hears that the KV is there a moment after the worker says so.
    for number in 0..4 {
        let request = result(&number.to_string(), seen.call_id().unwrap(), "z".into());
        seen = run(&mut rig, request, CALL).await;
        if !seen.stages().is_empty() {
            break;
        }
    }
    assert_eq!(seen.stages(), ["chosen"]);
    let shown = ["aaaa", "bbbb", "cccc", "dddd", "done_with"].map(|it| seen.prompt.contains(it));
    assert_eq!(shown, [true, true, false, true, false]);
}
