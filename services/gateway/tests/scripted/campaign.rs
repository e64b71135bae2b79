//! Seeded runs of worker faults. Each seed is one turn, on as many failing workers as it takes.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;
use hearth_proto::v1;
use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::time::timeout;
use tonic::Status;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    rig::Rig,
    seeds::seeds,
    sessions::{read_to_end, send, turn},
    worker::Call,
};

const REPLY_TOKENS: u32 = 24;
/// After one more worker in a row that writes nothing, a turn rightly fails.
const MOST_FRUITLESS: usize = 1;
/// Turns a stuck stream into a failure.
const PATIENCE: Duration = Duration::from_secs(300);

/// A model whose every token depends on the seed and on all tokens before it.
fn continuation(job: &v1::Job) -> Vec<u8> {
    let prompt = &job.prompt.as_ref().unwrap().tokens;
    let mut text: Vec<u8> = prompt.iter().map(|&token| token as u8).collect();
    for _ in 0..job.max_tokens {
        text.push(b'a' + (xxh3_64_with_seed(&text, job.sampling.unwrap().seed()) % 26) as u8);
    }
    text.split_off(prompt.len())
}

/// Plays one worker, which writes `written` tokens and usually fails.
fn play(call: Call, written: usize, random: &mut StdRng) {
    let rest = continuation(&call.job);
    if written > 0 || random.random() {
        call.report_usage(0);
    }
    call.write(&rest[..written]);
    match random.random_range(0..3) {
        0 if written == rest.len() => call.finish(),
        1 => call.fail(Status::unavailable("draining")),
        2 => call.fail(Status::resource_exhausted("full")),
        _ => drop(call),
    }
}

async fn run(rig: &mut Rig, seed: u64) {
    let (mut random, session_id) = (StdRng::seed_from_u64(seed), seed.to_string());
    let session = v1::CreateSessionRequest { session_id: session_id.clone(), ..Default::default() };
    rig.client.create_session(session).await.unwrap();
    let request = v1::SendTurnRequest { max_tokens: Some(REPLY_TOKENS), ..turn("1", &session_id) };
    let events = send(rig, v1::SendTurnRequest { session_id, ..request }).await;

    let mut call = rig.next_call().await;
    let (expected, prompt_tokens) = (continuation(&call.job), call.prompt().tokens.len());
    let mut fruitless = 0;
    loop {
        let missing = call.job.max_tokens as usize;
        let is_fruitless = fruitless < MOST_FRUITLESS && random.random_ratio(1, 4);
        fruitless = if is_fruitless { fruitless + 1 } else { 0 };
        let written = if is_fruitless { 0 } else { random.random_range(1..=missing) };
        play(call, written, &mut random);
        if written == missing {
            break;
        }
        call = rig.next_call().await;
    }
    let (text, result) = read_to_end(events).await.unwrap();
    assert_eq!(text.as_bytes(), expected);
    assert_eq!(result.usage.unwrap().prompt_tokens as usize, prompt_tokens);
    assert!(rig.calls.is_empty(), "a whole reply was sent to another worker");
}

#[tokio::test]
async fn whichever_workers_fail_a_reply_is_the_one_that_the_first_began() {
    let mut rig = Rig::start().await;
    for _ in 0..8 {
        rig.add_worker(0).await;
    }
    for seed in seeds(30) {
        let outcome = timeout(PATIENCE, AssertUnwindSafe(run(&mut rig, seed)).catch_unwind()).await;
        let ending = outcome.unwrap_or_else(|_| panic!("HEARTH_FAULT_SEED={seed}: it is stuck"));
        assert!(ending.is_ok(), "HEARTH_FAULT_SEED={seed}");
    }
}
