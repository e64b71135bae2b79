//! Which worker a turn goes to, and what the next one is told when that one is lost.

use hearth_kvstore::KeyRoot;
use hearth_proto::v1::{self, FinishReason};
use tonic::{Code, Status};

use crate::{
    rig::{AB_TOKEN, END_TOKEN, Rig, WINDOW_TOKENS},
    sessions::{read_to_end, send, start, turn},
};

#[tokio::test]
async fn another_worker_goes_on_from_the_last_token() {
    let mut rig = start().await;
    rig.add_worker(0).await;
    let mut events = send(&mut rig, turn("1", "q")).await;
    let lost = rig.next_call().await;
    // A newer root joins meanwhile, and must not get a reply that the old one began.
    for _ in 0..8 {
        rig.add_worker(1).await;
    }
    lost.report_usage(1);
    lost.write([b'a', "é".as_bytes()[0]]);
    events.message().await.unwrap();
    let (address, first) = (lost.address.clone(), lost.job.clone());
    drop(lost);

    let heir = rig.next_call().await;
    assert_ne!(heir.address, address);
    assert_eq!(heir.prompt().tokens, b"q;a\xC3".map(u32::from));
    assert_eq!((heir.job.sampling, heir.job.max_tokens), (first.sampling, first.max_tokens - 2));
    let asked = rig.scheduler.asked.lock().clone();
    assert_eq!((asked[0].resuming, asked[1].resuming), (false, true));
    assert_eq!((&asked[1].avoid, &asked[1].key_root), (&vec![address], &asked[0].key_root));

    heir.report_usage(3);
    heir.write(["é".as_bytes()[1]]);
    heir.finish();
    let (rest, result) = read_to_end(events).await.unwrap();
    let usage = result.usage.unwrap();
    assert_eq!((rest.as_str(), result.output_tokens), ("é", 3));
    assert_eq!((usage.prompt_tokens, usage.cached_tokens), (2, 1));
}

#[tokio::test]
async fn a_reply_whose_last_token_has_come_needs_no_other_worker() {
    let mut rig = start().await;
    let cases = [("1", END_TOKEN, FinishReason::Stop), ("2", AB_TOKEN, FinishReason::Length)];
    for (turn_id, token, reason) in cases {
        let request = v1::SendTurnRequest { max_tokens: Some(1), ..turn(turn_id, "q") };
        let events = send(&mut rig, request).await;
        rig.next_call().await.write_token(token);
        assert_eq!(read_to_end(events).await.unwrap().1.finish_reason(), reason);
        assert!(rig.calls.is_empty());
    }
}

#[tokio::test]
async fn a_full_worker_is_passed_over() {
    let mut rig = start().await;
    rig.add_worker(0).await;
    let events = send(&mut rig, turn("1", "q")).await;
    let full = rig.next_call().await;
    let address = full.address.clone();
    full.fail(Status::resource_exhausted("full"));
    let other = rig.next_call().await;
    assert_ne!(other.address, address);
    other.finish();
    read_to_end(events).await.unwrap();
}

#[tokio::test]
async fn the_scheduler_hears_everything_and_is_obeyed() {
    let mut rig = start().await;
    let holders = vec![v1::Holder { transfer_address: "holder:1".into(), blocks: 1 }];
    for (turn_id, continuing) in [("1", false), ("2", true)] {
        let decode_address = rig.add_worker(0).await;
        let (address, holders) = (decode_address.clone(), holders.clone());
        let placed = v1::PlaceResponse { decode_address, holders, ..Default::default() };
        *rig.scheduler.answer.lock() = Some(Ok(placed.clone()));
        let events = send(&mut rig, turn(turn_id, &"q".repeat(40))).await;
        let call = rig.next_call().await;
        assert_eq!((&call.address, &call.job.holders), (&address, &placed.holders));
        assert_eq!(call.job.continuing, continuing);
        let prompt_tokens = call.prompt().tokens.len() as u32;
        let expected = v1::PlaceRequest {
            block_ids: call.prompt().block_ids.clone(),
            prompt_tokens,
            key_root: vec![0; 32],
            tenant: "default".into(),
            attempt_id: call.job.attempt_id.clone(),
            max_tokens: WINDOW_TOKENS as u32 - prompt_tokens,
            continuing,
            resuming: false,
            ..Default::default()
        };
        assert_eq!(rig.scheduler.asked.lock().pop(), Some(expected));
        call.finish();
        read_to_end(events).await.unwrap();
    }
}

#[tokio::test]
async fn a_schedulers_refusal_says_when_to_retry() {
    let mut rig = start().await;
    let mut refusal = Status::resource_exhausted("too slow");
    refusal.metadata_mut().insert("retry-after-ms", 2500.into());
    *rig.scheduler.answer.lock() = Some(Err(refusal));

    let status = read_to_end(send(&mut rig, turn("1", "q")).await).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::ResourceExhausted, "too slow"));
    assert_eq!(status.metadata().get("retry-after-ms").unwrap(), "2500");
    let response = crate::http::ask(&rig, "q", true).await.unwrap();
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["retry-after"], "3");
    assert!(rig.calls.is_empty());
}

#[tokio::test]
async fn a_session_keeps_its_own_tokens_when_another_root_takes_over() {
    let mut rig = start().await;
    let events = send(&mut rig, turn("1", "q")).await;
    let call = rig.next_call().await;
    call.write_token(AB_TOKEN);
    call.finish();
    read_to_end(events).await.unwrap();

    rig.members.send_modify(|members| members[0].draining = true);
    rig.add_worker(1).await;
    let _events = send(&mut rig, turn("2", &"q".repeat(40))).await;
    let prompt = rig.next_call().await.job.prompt.unwrap();
    assert_eq!(prompt.tokens[2], AB_TOKEN);
    let root = KeyRoot::from_bytes([1; 32]);
    assert_eq!(prompt, v1::Prompt::new(root, &prompt.scope(), prompt.tokens.clone()));
}

#[tokio::test]
async fn a_worker_is_sent_the_history_only_if_it_has_not_seen_it() {
    // A control token leads into each reply, so a prompt can be extended there.
    let template = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}\
                    {% if add_generation_prompt %}<|turn|>{% endif %}";
    let mut rig = Rig::start_with(tempfile::TempDir::new().unwrap(), 10_000, template).await;
    let session = v1::CreateSessionRequest { session_id: "s".into(), ..Default::default() };
    rig.client.create_session(session).await.unwrap();
    let sent = async |rig: &mut Rig, turn_id, text: &str| {
        let events = send(rig, turn(turn_id, text)).await;
        let call = rig.next_call().await;
        let (prompt, sent_tokens) = (call.prompt().clone(), call.sent_tokens);
        let root = KeyRoot::from_bytes([0; 32]);
        assert!(prompt == v1::Prompt::new(root, &prompt.scope(), prompt.tokens.clone()));
        call.report_usage(0);
        call.write("x");
        call.finish();
        read_to_end(events).await.unwrap();
        let placed_blocks = rig.scheduler.asked.lock().pop().unwrap().block_ids.len() / 32;
        (prompt.tokens.len(), sent_tokens, placed_blocks)
    };
    assert_eq!(sent(&mut rig, "1", &"q".repeat(4198)).await, (4200, 4200, 131));
    assert_eq!(sent(&mut rig, "2", "r").await, (4204, 108, 3));

    rig.members.send_modify(|members| members[0].draining = true);
    rig.add_worker(0).await;
    assert_eq!(sent(&mut rig, "3", "s").await, (4208, 4208, 3));
    assert_eq!(sent(&mut rig, "4", "t").await, (4212, 116, 3));
}

#[tokio::test]
async fn with_no_scheduler_only_a_handful_of_prompts_wait_on_a_worker() {
    let mut rig = Rig::start().await;
    let in_session =
        |id: usize| v1::SendTurnRequest { session_id: id.to_string(), ..turn("1", "q") };
    for id in 0..9 {
        let session = v1::CreateSessionRequest { session_id: id.to_string(), ..Default::default() };
        rig.client.create_session(session).await.unwrap();
    }
    let mut waiting = Vec::new();
    for id in 0..8 {
        waiting.push((send(&mut rig, in_session(id)).await, rig.next_call().await));
    }
    let refused = read_to_end(send(&mut rig, in_session(8)).await);
    tokio::select! {
        ending = refused => assert_eq!(ending.unwrap_err().code(), Code::ResourceExhausted),
        _ = rig.next_call() => panic!("the worker was sent one more"),
    }

    // A reply that is being written makes room, and needs none if it loses its worker.
    let (mut events, call) = waiting.pop().unwrap();
    call.write("a");
    events.message().await.unwrap();
    waiting.push((send(&mut rig, in_session(8)).await, rig.next_call().await));
    drop(call);
    assert_eq!(rig.next_call().await.job.generated_tokens, 1);
}
