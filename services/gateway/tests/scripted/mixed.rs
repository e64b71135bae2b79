//! Workers that differ in their size or their name.

use hearth_cluster::ServedModel;
use hearth_proto::v1;
use tonic::Code;

use crate::{
    rig::{Rig, WINDOW_TOKENS},
    sessions::{read_to_end, send, start, turn},
};

const SMALL_TOKENS: usize = 10;

/// Adds a worker, which the scheduler then chooses whenever it may.
async fn add_favourite(rig: &Rig, change: fn(&mut ServedModel)) -> String {
    let decode_address = rig.add_worker(0).await;
    rig.members.send_modify(|members| change(members[1].model.as_mut().unwrap()));
    let placed = v1::PlaceResponse { decode_address: decode_address.clone(), ..Default::default() };
    *rig.scheduler.answer.lock() = Some(Ok(placed));
    decode_address
}

#[tokio::test]
async fn a_reply_that_fills_a_small_worker_goes_on_at_a_larger_one() {
    let mut rig = start().await;
    let small = add_favourite(&rig, |model| model.room_tokens = Some(SMALL_TOKENS)).await;
    let events = send(&mut rig, turn("1", "q")).await;
    let first = rig.next_call().await;
    *rig.scheduler.answer.lock() = None;
    assert_eq!(first.address, small);
    first.report_usage(0);
    first.write("12345678");
    first.finish();

    let second = rig.next_call().await;
    assert!(second.address != small && second.job.generated_tokens == 8);
    second.write("9");
    second.finish();
    assert_eq!(read_to_end(events).await.unwrap().0, "123456789");
}

#[tokio::test]
async fn that_reply_stands_if_the_larger_worker_is_away() {
    let mut rig = start().await;
    add_favourite(&rig, |model| model.room_tokens = Some(SMALL_TOKENS)).await;
    rig.members.send_modify(|members| members[0].address = "no port".into());
    let events = send(&mut rig, turn("1", "q")).await;
    let call = rig.next_call().await;
    *rig.scheduler.answer.lock() = None;
    call.report_usage(0);
    call.write("12345678");
    call.finish();
    assert_eq!(read_to_end(events).await.unwrap().0, "12345678");
}

#[tokio::test]
async fn a_prompt_for_a_large_worker_that_is_away_is_worth_a_retry() {
    let mut rig = start().await;
    add_favourite(&rig, |model| model.room_tokens = Some(SMALL_TOKENS)).await;
    rig.members.send_modify(|members| members[0].address = "no port".into());
    *rig.scheduler.answer.lock() = None;
    let events = send(&mut rig, turn("1", &"q".repeat(2 * SMALL_TOKENS))).await;
    assert_ne!(read_to_end(events).await.unwrap_err().code(), Code::OutOfRange);
    assert!(rig.calls.is_empty());
}

#[tokio::test]
async fn a_drained_worker_does_not_set_the_window() {
    let mut rig = start().await;
    add_favourite(&rig, |model| model.window_tokens = WINDOW_TOKENS / 2).await;
    rig.members.send_modify(|members| members[0].draining = true);
    let events = send(&mut rig, turn("1", "q")).await;
    let call = rig.next_call().await;
    call.report_usage(0);
    call.finish();
    let window = read_to_end(events).await.unwrap().1.window.unwrap();
    assert_eq!(window.window_tokens as usize, WINDOW_TOKENS / 2);
}

#[tokio::test]
async fn the_same_weights_under_another_name_get_no_turn() {
    let mut rig = start().await;
    let canary = add_favourite(&rig, |model| model.name = "canary".into()).await;
    let _events = send(&mut rig, turn("1", "q")).await;
    assert_ne!(rig.next_call().await.address, canary);
}
