//! Random sessions of turns, results, forks, summaries and clears.

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;

const STEPS: usize = 60;

/// Background work makes a gateway's decisions depend on timing, so only without it can two gateways
/// be compared on a turn that they both run.
async fn play(seed: u64, settings: v1::CompactionSettings) {
    let is_compared = settings.prewarm == Some(false);
    let (mut rig, mut random) = (start(settings).await, StdRng::seed_from_u64(seed));
    let mut last = run(&mut rig, turn("first", "q"), CALL).await;
    let (mut session_id, mut call_id, mut breaks) = ("s".to_owned(), last.call_id(), 0);
    for step in 0..STEPS {
        let id = step.to_string();
        match random.random_range(0..24) {
            0 => drop(compact(&mut rig, &session_id).await),
            1 if call_id.is_none() => clear(&mut rig, &session_id, Vec::new()).await,
            2 | 3 => {
                let parent_id = std::mem::replace(&mut session_id, id.clone());
                let (session_id, ttl_seconds) = (id.clone(), None);
                let fork = v1::ForkSessionRequest {
                    parent_id: parent_id.clone(),
                    session_id,
                    ttl_seconds,
                };
                rig.client.fork_session(fork).await.unwrap();
                let parent = v1::DeleteSessionRequest { session_id: parent_id };
                rig.client.delete_session(parent).await.unwrap();
            }
            _ => {}
        }
        let request = match call_id {
            Some(call_id) => result(&id, call_id, "r".repeat(1 << random.random_range(7..16))),
            None => turn(&id, &format!("{id}{}", "u".repeat(random.random_range(0..5000)))),
        };
        let request = v1::SendTurnRequest { session_id: session_id.clone(), ..request };
        let reply = if random.random_bool(0.7) { CALL } else { "ok" };
        let twin = match is_compared && step % 12 == 11 {
            true => Some(run(&mut after_a_crash(&rig).await, request.clone(), reply).await),
            false => None,
        };
        let seen = run(&mut rig, request, reply).await;

        assert!(twin.is_none_or(|twin| twin.prompt == seen.prompt), "seed {seed}, step {step}");
        let is_reported = seen.result.compactions.iter().any(|step| step.breaks_prefix);
        assert!(is_reported || seen.prompt.starts_with(&last.prompt), "seed {seed}, step {step}");
        assert!(seen.prompt.len() < WINDOW_TOKENS);
        let count = |text| seen.prompt.matches(text).count();
        assert_eq!(count(CALL), count("<tool_response>"), "seed {seed}, step {step}");
        breaks += usize::from(is_reported);
        (call_id, last) = (seen.call_id(), seen);
    }
    assert!(breaks >= 5, "seed {seed} compacted {breaks} times");
}

#[tokio::test]
async fn any_gateway_makes_the_same_view_of_the_same_files() {
    play(1, without_prewarming()).await;
    play(2, v1::CompactionSettings { snip: Some(true), ..without_prewarming() }).await;
}

#[tokio::test]
async fn with_work_between_turns_a_prefix_still_changes_only_where_that_is_reported() {
    for seed in 3..5 {
        play(seed, v1::CompactionSettings::default()).await;
    }
}
