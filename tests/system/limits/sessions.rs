//! The limits of the session API, met by a client that keeps gRPC's own default of 4 MiB.

use std::cell::Cell;

use hearth_proto::v1::{self, part::Kind, read_result_request};
use prost::Message;
use tonic::{Code, Status};

use super::{both_sides, nested, serve};
use crate::{
    grpc::{Client, turn},
    server::Site,
};

type Opening = v1::CreateSessionRequest;
type Turn = v1::SendTurnRequest;
/// Gives a request so much of what is limited.
type Change<Request> = fn(&mut Request, usize);

fn refusal(status: Status) -> String {
    assert!(matches!(status.code(), Code::InvalidArgument | Code::OutOfRange), "{status}");
    status.message().to_owned()
}

async fn count_sessions(client: &Client) -> usize {
    let (mut count, mut page_token) = (0, String::new());
    loop {
        let request = v1::ListSessionsRequest { page_token, page_size: u32::MAX };
        let page = client.service().list_sessions(request).await.unwrap().into_inner();
        (count, page_token) = (count + page.sessions.len(), page.next_page_token);
        if page_token.is_empty() {
            return count;
        }
    }
}

/// Only the session that is accepted exists afterwards.
async fn try_opening(client: &Client, words: &str, most: usize, change: Change<Opening>) {
    let before = count_sessions(client).await;
    both_sides(words, most, async |count| {
        let mut request = Opening::default();
        change(&mut request, count);
        client.service().create_session(request).await.map(drop).map_err(refusal)
    })
    .await;
    assert_eq!(count_sessions(client).await, before + 1);
}

/// Only the turn that is accepted is stored, and it can be read back.
async fn try_turn(client: &Client, words: &str, most: usize, change: Change<Turn>) {
    both_sides(words, most, async |count| {
        let session = client.service().create_session(Opening::default()).await.unwrap();
        let session_id = session.into_inner().session.unwrap().session_id;
        let mut request = turn(&session_id, "1", "Hello.", 1);
        change(&mut request, count);
        let outcome = client.send(request).await.map(drop).map_err(refusal);
        assert_eq!(client.read(&session_id).await.unwrap().1.len(), usize::from(outcome.is_ok()));
        outcome
    })
    .await;
}

fn placeholders(request: &mut Opening, text: String, count: usize, value_bytes: usize) {
    let placeholder = v1::Placeholder { name: "$AB".into(), value: "a".repeat(value_bytes) };
    let placeholders = vec![placeholder; count];
    request.sections.push(v1::Section {
        name: "a".into(),
        text,
        placeholders,
        ..Default::default()
    });
}

fn add_part(request: &mut Turn, role: v1::Role, kind: Kind) {
    let parts = vec![v1::Part { kind: Some(kind) }];
    request.messages.insert(0, v1::ChatMessage { role: role.into(), parts, text: String::new() });
}

fn add_call(request: &mut Turn, arguments_json: String) {
    let call = v1::ToolCall { id: "1".into(), name: "f".into(), arguments_json };
    add_part(request, v1::Role::Assistant, Kind::Call(call));
}

/// Settings of exactly this size, which must take three bytes to write.
fn settings(bytes: usize) -> Option<v1::SessionSettings> {
    let kept_tools = vec!["f".repeat(bytes - 8)];
    let compaction = Some(v1::CompactionSettings { kept_tools, ..Default::default() });
    Some(v1::SessionSettings { compaction, ..Default::default() })
}

pub async fn try_small_limits(client: &Client) {
    let openings: [(_, _, Change<Opening>); _] = [
        ("1 to 256 bytes", 256, |it, bytes| it.session_id = "a".repeat(bytes)),
        ("at most 3145728 bytes", 3 << 20, |it, bytes| it.system_prompt = "a".repeat(bytes)),
        ("at most 65536 bytes", 64 << 10, |it, bytes| it.settings = settings(bytes)),
        ("256 placeholders", 256, |it, count| placeholders(it, "a".into(), count, 1)),
        ("values of 4096 bytes", 4096, |it, bytes| placeholders(it, "a".into(), 1, bytes)),
        ("its length and 4096 bytes", 4096, |it, bytes| placeholders(it, "a".repeat(bytes), 1, 1)),
    ];
    for (words, most, change) in openings {
        try_opening(client, words, most, change).await;
    }
    try_turn(client, "1 to 256 bytes", 256, |it, bytes| it.turn_id = "a".repeat(bytes)).await;
    try_turn(client, "more than 64 deep", 64, |it, depth| add_call(it, nested(depth))).await;
    let control = client.create("a\x1b[2J", "").await.unwrap_err();
    assert!(refusal(control).contains("no control characters"));

    // Together their settings are more than a client would accept in one page.
    let root =
        Opening { session_id: "0".into(), settings: settings(64 << 10), ..Default::default() };
    client.service().create_session(root).await.unwrap();
    let (before, forks) = (count_sessions(client).await, Cell::new(0));
    both_sides("nested 64 deep", 64, async |depth| {
        while forks.get() < depth {
            let [parent_id, session_id] = [0, 1].map(|step| (forks.get() + step).to_string());
            let request = v1::ForkSessionRequest { parent_id, session_id, ttl_seconds: None };
            client.service().fork_session(request).await.map_err(refusal)?;
            forks.set(forks.get() + 1);
        }
        Ok(())
    })
    .await;
    assert_eq!(count_sessions(client).await, before + 64);
}

#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn requests_and_lists() {
    let site = Site::shared().await;
    let server = serve(&site, 1 << 20, &[]).await;
    let client = Client::new(&server);
    try_opening(&client, "at most 100000 `sections`", 100_000, |it, count| {
        let section = |index: usize| v1::Section { name: index.to_string(), ..Default::default() };
        it.sections = (0..count).map(section).collect();
    })
    .await;
    try_opening(&client, "at most 1024 tools", 1024, |it, count| {
        let tool = |index: usize| v1::Tool { name: index.to_string(), ..Default::default() };
        it.tools = (0..count).map(tool).collect();
    })
    .await;

    let turns: [(_, _, Change<Turn>); _] = [
        ("33554432", 32 << 20, |it, bytes| {
            let result = |text| Kind::Result(v1::ToolResult { text, ..Default::default() });
            let mut trial = it.clone();
            add_part(&mut trial, v1::Role::Tool, result("a".repeat(bytes)));
            let length = 2 * bytes - trial.encoded_len();
            add_part(it, v1::Role::Tool, result("a".repeat(length)));
        }),
        ("at most 100000 messages", 100_000, |it, count| {
            it.messages[0].text = "a".into();
            it.messages = vec![it.messages[0].clone(); count];
        }),
        ("at most 100000 `restored_files`", 100_000, |it, count| {
            it.restored_files = vec![Default::default(); count];
        }),
        ("at most 100000 `skills`", 100_000, |it, count| {
            it.skills = vec![Default::default(); count]
        }),
        ("at most 100000 `agents`", 100_000, |it, count| {
            it.agents = vec![Default::default(); count]
        }),
        ("at most 100000 `masked`", 100_000, |it, count| {
            let masked = (0..count).map(|index| index.to_string()).collect();
            it.tool_choice = Some(v1::ToolChoice { masked, ..Default::default() });
        }),
        // A key that is given again replaces itself, so the prompt stays short.
        ("at most 2000000 parts and JSON values", 2_000_000, |it, count| {
            add_call(it, format!(r#"{{{}"a":0}}"#, r#""a":0,"#.repeat(count - 2)));
        }),
    ];
    for (words, most, change) in turns {
        try_turn(&client, words, most, change).await;
    }

    // Arguments that are too long for a page are read by their place.
    let session_id = client.create("", "").await.unwrap();
    let mut request = turn(&session_id, "1", "Hello.", 1);
    add_call(&mut request, format!("{{{}}}", " ".repeat(5 << 20)));
    client.send(request).await.unwrap();
    let place = client.read(&session_id).await.unwrap().1[0].omitted[0].clone();
    let result = Some(read_result_request::Result::Part(place));
    let piece =
        client.service().read_result(v1::ReadResultRequest { session_id, result, offset: 0 }).await;
    assert_eq!(piece.unwrap().into_inner().total_bytes, (5 << 20) + 2);
    server.stop().await;
}

/// Decoded, the message would pass the cap on memory.
#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn a_caller_with_no_key_gets_nothing_decoded() {
    /// Encodes as a `CreateSessionRequest` with so many empty sections.
    #[derive(Clone, Message)]
    struct Sections {
        #[prost(message, repeated, tag = "3")]
        sections: Vec<()>,
    }
    let site = Site::shared().await;
    let config = site.path("hearth.toml");
    std::fs::write(&config, "[[tenant]]\nname = 'red'\napi_keys = ['red-key']").unwrap();
    let server = serve(&site, 4096, &["--config", config.to_str().unwrap()]).await;

    let mut grpc = tonic::client::Grpc::new(crate::grpc::channel(&server));
    grpc.ready().await.unwrap();
    let request = tonic::Request::new(Sections { sections: vec![(); 15 << 20] });
    let path = "/hearth.v1.SessionService/CreateSession".parse().unwrap();
    let answer = grpc.unary(request, path, tonic_prost::ProstCodec::<_, ()>::default()).await;
    assert_eq!(answer.unwrap_err().code(), Code::Unauthenticated);
    server.stop().await;
}
