//! What a client can ask for: a summary, a clear, its files back in view, and its results whole.

use hearth_proto::v1::read_result_request::Result as Wanted;
use tonic::Code;

use super::*;

#[tokio::test]
async fn a_summary_asks_for_the_files_in_use_and_the_next_turn_brings_them() {
    let mut rig = start(without_prewarming()).await;
    assert_eq!(compact(&mut rig, "s").await, None);
    let call_id = run(&mut rig, turn("1", "q"), CALL).await.call_id().unwrap();
    run(&mut rig, result("2", call_id, "old ".repeat(1000)), "done").await;
    let step = compact(&mut rig, "s").await.unwrap();
    assert!(step.summary.contains("NOTES") && step.wanted_files == ["a.c"], "{step:?}");

    let file = v1::Attachment { name: "a.c".into(), text: "fresh\n".repeat(1000) };
    let request = v1::SendTurnRequest { restored_files: vec![file], ..turn("3", "q") };
    let seen = run(&mut rig, request, "ok").await;
    assert_eq!(seen.stages(), ["manual"]);
    assert!((10..100).contains(&seen.prompt.matches("fresh\n").count()), "{}", seen.prompt);
    assert!(!seen.prompt.contains("old old"));
    let next = run(&mut after_a_crash(&rig).await, turn("4", "q"), "ok").await;
    assert_eq!((&next.prompt, next.stages()), (&format!("{}ok;q;", seen.prompt), vec![]));
}

#[tokio::test]
async fn a_clear_empties_the_view_may_replace_the_system_prompt_and_keeps_the_history() {
    let mut rig = start(without_prewarming()).await;
    let first = run(&mut rig, turn("1", "q"), "ok").await;
    clear(&mut rig, "s", Vec::new()).await;
    let seen = run(&mut rig, turn("2", "q"), "ok").await;
    assert_eq!((&seen.prompt, seen.stages()), (&first.prompt, vec!["clear"]));

    let section =
        v1::Section { name: "new".into(), text: "LATER RULES".into(), ..Default::default() };
    clear(&mut rig, "s", vec![section]).await;
    let seen = run(&mut rig, turn("3", "q"), "ok").await;
    assert_eq!(seen.prompt, first.prompt.replace("FIRST", "LATER"));
    let request = v1::GetSessionRequest { session_id: "s".into(), ..Default::default() };
    assert_eq!(rig.client.get_session(request).await.unwrap().into_inner().turns.len(), 3);
}

#[tokio::test]
async fn a_summary_of_too_little_is_no_failure() {
    let mut rig = start(without_prewarming()).await;
    run(&mut rig, turn("1", "q"), "ok").await;
    assert_eq!(compact(&mut rig, "s").await, None);
}

#[tokio::test]
async fn a_summary_may_replace_the_system_prompt() {
    let mut rig = start(without_prewarming()).await;
    let call_id = run(&mut rig, turn("1", "q"), CALL).await.call_id().unwrap();
    run(&mut rig, result("2", call_id, "old ".repeat(1000)), "done").await;
    let section =
        v1::Section { name: "new".into(), text: "LATER RULES".into(), ..Default::default() };
    let request = v1::CompactSessionRequest {
        session_id: "s".into(),
        sections: vec![section],
        ..Default::default()
    };
    compact_as(&mut rig, request).await.unwrap();
    let seen = run(&mut after_a_crash(&rig).await, turn("3", "q"), "ok").await;
    let has = |text| seen.prompt.contains(text);
    assert!(has("LATER RULES") && has("NOTES") && !has("FIRST"), "{}", seen.prompt);
    assert_eq!(seen.stages(), ["manual"]);
}

#[tokio::test]
async fn attachments_and_restored_files_are_read_back_whatever_their_size() {
    let mut rig = start(without_prewarming()).await;
    let note = v1::Attachment { name: "note".into(), text: "NOTE".into() };
    let file = v1::Attachment { name: "a.c".into(), text: "fresh\n".repeat(800_000) };
    let (attachments, restored_files) = (vec![note.clone()], vec![file.clone()]);
    run(&mut rig, v1::SendTurnRequest { attachments, restored_files, ..turn("1", "q") }, "ok")
        .await;
    clear(&mut rig, "s", Vec::new()).await;

    let request = v1::GetSessionRequest { session_id: "s".into(), ..Default::default() };
    let mut turn = rig.client.get_session(request).await.unwrap().into_inner().turns.remove(0);
    assert_eq!(turn.attachments, [note, v1::Attachment { text: String::new(), ..file.clone() }]);
    let result = turn.omitted.pop().map(Wanted::Part);
    let request = v1::ReadResultRequest { session_id: "s".into(), result, offset: 0 };
    let piece = rig.client.read_result(request).await.unwrap().into_inner();
    assert!(piece.total_bytes == file.text.len() as u64 && file.text.starts_with(&piece.text));
}

#[tokio::test]
async fn a_result_too_large_for_any_page_is_previewed_and_read_back_whole() {
    let mut rig = start(without_prewarming()).await;
    let call_id = run(&mut rig, turn("1", "q"), CALL).await.call_id().unwrap();
    let text = "twö\n".repeat(1_000_000);
    let seen = run(&mut rig, result("2", call_id.clone(), text.clone()), "ok").await;
    assert_eq!(seen.stages(), ["budget"]);
    let places = &seen.result.compactions[0].results;
    assert_eq!(
        *places,
        [v1::PartRef { turn_index: 1, call_id: call_id.clone(), ..Default::default() }]
    );

    let request = v1::GetSessionRequest { session_id: "s".into(), ..Default::default() };
    let page = rig.client.get_session(request).await.unwrap().into_inner();
    assert_eq!(page.turns[1].omitted, *places);

    let wanted = Some(Wanted::CallId(call_id));
    let mut request = v1::ReadResultRequest { session_id: "s".into(), result: wanted, offset: 0 };
    let mut read = String::new();
    while read.is_empty() || request.offset > 0 {
        let piece = rig.client.read_result(request.clone()).await.unwrap().into_inner();
        read += &piece.text;
        (request.offset, request.result) = (piece.next_offset, piece.part.map(Wanted::Part));
    }
    assert!(read == text);

    let unknown = Some(Wanted::Part(v1::PartRef { turn_index: u32::MAX, ..Default::default() }));
    for (result, offset, code) in [
        (request.result.clone(), 3, Code::InvalidArgument),
        (request.result.clone(), u64::MAX, Code::InvalidArgument),
        (unknown, 0, Code::NotFound),
        (None, 0, Code::InvalidArgument),
    ] {
        let request = v1::ReadResultRequest { result, offset, ..request.clone() };
        assert_eq!(rig.client.read_result(request).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn a_call_id_gives_its_latest_result_however_far_back_and_whatever_was_read_before() {
    let mut rig = start(without_prewarming()).await;
    let read = async |rig: &mut Rig, wanted: Wanted, offset| {
        let request =
            v1::ReadResultRequest { session_id: "s".into(), result: Some(wanted), offset };
        rig.client.read_result(request).await.map(|piece| piece.into_inner())
    };
    let by_id = || Wanted::CallId("call".into());
    run(&mut rig, result("1", "call".into(), "old\n".repeat(300_000)), "ok").await;
    let old = read(&mut rig, by_id(), 0).await.unwrap();
    run(&mut rig, result("2", "call".into(), "new\n".repeat(300_000)), "ok").await;
    // More than one taking of the lock searches.
    for number in 3..70 {
        run(&mut rig, turn(&number.to_string(), "q"), "ok").await;
    }

    let by_place = || Wanted::Part(old.part.clone().unwrap());
    let rest = old.next_offset;
    for (wanted, offset, word) in [
        (by_id(), 0, "new"),
        (by_place(), rest, "old"),
        (by_place(), 0, "old"),
        (by_id(), rest, "new"),
    ] {
        assert!(read(&mut rig, wanted, offset).await.unwrap().text.starts_with(word));
    }
    let unknown = read(&mut rig, Wanted::CallId("other".into()), 0).await;
    assert_eq!(unknown.unwrap_err().code(), Code::NotFound);
}
