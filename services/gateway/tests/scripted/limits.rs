//! The limit that takes more workers to reach than a test can start.

use std::time::Duration;

use hearth_proto::v1;
use tokio::time::timeout;
use tonic::Code;

use crate::rig::Rig;

const PATIENCE: Duration = Duration::from_secs(90);

#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn a_gateway_runs_4096_turns_and_has_room_again_when_one_ends() {
    let mut rig = Rig::start().await;
    let send = |session_id: usize| {
        let (mut client, session_id) = (rig.client.clone(), session_id.to_string());
        let message =
            v1::ChatMessage { role: v1::Role::User.into(), text: "q".into(), parts: Vec::new() };
        let opening =
            v1::CreateSessionRequest { session_id: session_id.clone(), ..Default::default() };
        let turn = v1::SendTurnRequest {
            session_id,
            turn_id: "1".into(),
            messages: vec![message],
            ..Default::default()
        };
        tokio::spawn(async move {
            client.create_session(opening).await?;
            let mut events = client.send_turn(turn).await?.into_inner();
            while events.message().await?.is_some() {}
            Ok::<_, tonic::Status>(())
        })
    };
    let mut running = Vec::new();
    for index in 0..4096 {
        let turn = send(index);
        let call = timeout(PATIENCE, rig.calls.recv()).await.unwrap().unwrap();
        // With no scheduler, only a few turns may wait for their prompts at once.
        call.report_usage(0);
        call.write("a");
        running.push((turn, call));
    }
    let refusal = send(4096).await.unwrap().unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.message().contains("4096"), "{refusal}");

    let (turn, call) = running.pop().unwrap();
    call.finish();
    turn.await.unwrap().unwrap();
    let _next = send(4097);
    timeout(PATIENCE, rig.calls.recv()).await.unwrap().unwrap();
}
