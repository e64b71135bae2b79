//! The life of a gRPC session.

use futures::stream;
use hearth_proto::v1::{self, FinishReason};
use serde_json::json;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::{
    grpc::{self, Client, Reply, STORY, SYSTEM_PROMPT, turn},
    http::{body_of, completion, metric},
    server::Site,
};

/// The last token of a reply was sampled but never computed. All before it have KV.
fn computed_tokens(reply: &Reply) -> u32 {
    reply.usage().prompt_tokens + reply.result.output_tokens - 1
}

#[tokio::test]
async fn each_turn_resumes_at_the_token_where_the_last_one_ended() {
    let site = Site::new().await;
    let server = site.up(&["--disaggregate", "always"]).await;
    let client = Client::new(&server);
    client.create("s", SYSTEM_PROMPT).await.unwrap();

    let ended =
        client.send(turn("s", "1", "Say the capital of France in one word.", 40)).await.unwrap();
    assert!(ended.text.contains("Paris"), "{}", ended.text);
    assert_eq!(ended.result.finish_reason(), FinishReason::Stop);
    assert_eq!(ended.tokens.len(), ended.result.output_tokens as usize);

    // So hot a reply is a jumble of word pieces, which its text would not be tokenized back into.
    let sampling = Some(v1::Sampling { temperature: 5.0, seed: Some(1), ..Default::default() });
    let cut = v1::SendTurnRequest { sampling, ..turn("s", "2", STORY, 100) };
    let cut = client.send(cut).await.unwrap();
    assert_eq!(cut.result.finish_reason(), FinishReason::Length);
    assert_eq!(cut.usage().cached_tokens, computed_tokens(&ended));

    let last = client.send(turn("s", "3", "Thank you.", 1)).await.unwrap();
    assert_eq!(last.usage().cached_tokens, computed_tokens(&cut));

    // The same history, known only by its text, misses from there on.
    let (_, turns) = client.read("s").await.unwrap();
    let mut messages = vec![json!({ "role": "system", "content": SYSTEM_PROMPT })];
    for turn in turns {
        messages.push(json!({ "role": "user", "content": turn.messages[0].text }));
        messages.push(json!({ "role": "assistant", "content": turn.reply }));
    }
    messages.pop();
    let request = completion(&server, "", json!({ "messages": messages, "max_tokens": 1 }));
    let from_text = body_of(request, 200).await["usage"]["prompt_tokens_details"].take();
    assert!(from_text["cached_tokens"].as_u64().unwrap() < computed_tokens(&cut).into());
    assert!(!server.kill().await.contains("lighthouse"), "a prompt is in the log");
}

#[tokio::test]
async fn acknowledged_turns_survive_kill_9_and_never_run_twice() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let client = Client::new(&server);
    for session_id in ["killed", "spared"] {
        client.create(session_id, SYSTEM_PROMPT).await.unwrap();
    }
    client.send(turn("spared", "1", "Name a colour.", 6)).await.unwrap();
    let expected = client.send(turn("spared", "2", STORY, 6)).await.unwrap();

    let first = client.send(turn("killed", "1", "Name a colour.", 6)).await.unwrap();
    let mut unfinished = client.start(turn("killed", "2", STORY, 500)).await.unwrap();
    unfinished.message().await.unwrap();
    server.kill().await;

    let server = site.up(&[]).await;
    let client = Client::new(&server);
    let (session, turns) = client.read("killed").await.unwrap();
    assert_eq!((session.turn_count, &*session.system_prompt), (1, SYSTEM_PROMPT));
    assert_eq!((&*turns[0].messages[0].text, &turns[0].reply), ("Name a colour.", &first.text));
    assert_eq!(client.create("killed", "").await.unwrap_err().code(), Code::AlreadyExists);

    assert_eq!(client.send(turn("killed", "1", "Name a colour.", 6)).await.unwrap(), first);
    assert_eq!(metric(&server, "hearth_output_tokens_total").await, 0);
    let changed = client.send(turn("killed", "1", "Name a fruit.", 6)).await.unwrap_err();
    assert_eq!(changed.code(), Code::AlreadyExists);

    let second = client.send(turn("killed", "2", STORY, 6)).await.unwrap();
    assert_eq!(second.bits(), expected.bits());
    server.kill().await;
}

#[tokio::test]
async fn a_turn_outlives_its_stream_until_it_is_cancelled_or_closed() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let client = Client::new(&server);
    client.create("s", SYSTEM_PROMPT).await.unwrap();

    let request = turn("s", "joined", STORY, 24);
    client.start(request.clone()).await.unwrap().message().await.unwrap();
    let (one, other) = tokio::join!(client.send(request.clone()), client.send(request));
    let joined = one.unwrap();
    assert_eq!((joined.tokens.len(), &joined), (24, &other.unwrap()));
    assert_eq!(metric(&server, "hearth_output_tokens_total").await, 24);

    let request = turn("s", "cancelled", STORY, 2000);
    client.start(request.clone()).await.unwrap().message().await.unwrap();
    assert_eq!(client.read("s").await.unwrap().0.running_turn_id, "cancelled");
    assert_eq!(client.send(turn("s", "early", "Hi", 1)).await.unwrap_err().code(), Code::Aborted);
    let result = client.cancel("s", "cancelled").await.unwrap();
    assert_eq!(result.finish_reason(), FinishReason::Cancelled);
    let cancelled = client.send(request).await.unwrap();
    assert_eq!(cancelled.result, result);
    assert_eq!(client.cancel("s", "joined").await.unwrap(), joined.result);
    assert_eq!(client.cancel("s", "early").await.unwrap_err().code(), Code::NotFound);

    client.start(turn("s", "closed", STORY, 2000)).await.unwrap().message().await.unwrap();
    let session = client.close("s").await.unwrap();
    assert!(session.closed && session.running_turn_id.is_empty());
    let late = client.send(turn("s", "late", "Hi", 1)).await.unwrap_err();
    assert_eq!(late.code(), Code::FailedPrecondition);

    let (_, turns) = client.read("s").await.unwrap();
    let turn_ids: Vec<_> = turns.iter().map(|turn| &turn.turn_id).collect();
    assert_eq!(turn_ids, ["joined", "cancelled", "closed"]);
    assert!(!cancelled.text.is_empty() && turns[1].reply == cancelled.text);
    assert_eq!(turns[2].result.as_ref().unwrap().finish_reason(), FinishReason::Cancelled);
    server.stop().await;
}

#[tokio::test]
async fn the_port_is_healthy_and_describes_itself() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let health =
        HealthClient::new(grpc::channel(&server)).check(HealthCheckRequest::default()).await;
    assert_eq!(health.unwrap().get_ref().status(), health_check_response::ServingStatus::Serving);

    let symbol = MessageRequest::FileContainingSymbol("hearth.v1.SessionService".to_owned());
    let request = ServerReflectionRequest { host: String::new(), message_request: Some(symbol) };
    let mut reflection = ServerReflectionClient::new(grpc::channel(&server));
    let answers = reflection.server_reflection_info(stream::iter([request])).await.unwrap();
    let answer = answers.into_inner().message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::FileDescriptorResponse(files)) = answer else {
        panic!("expected a file, got {answer:?}");
    };
    assert!(String::from_utf8_lossy(&files.file_descriptor_proto[0]).contains("SendTurn"));
    server.kill().await;
}
