//! The session API.

use hearth_fuzz::{Fuzz, Protobuf};
use hearth_proto::v1::{self, part::Kind, send_turn_response::Event};
use tonic::{Code, Status};

use super::{MEMORY_BYTES, schema, serve};

/// A session's opening and its turn, so that both are mutated together.
#[derive(Clone, prost::Message)]
struct Visit {
    #[prost(message, required, tag = "1")]
    opening: v1::CreateSessionRequest,
    #[prost(message, required, tag = "2")]
    turn: v1::SendTurnRequest,
}

fn visit() -> Visit {
    let section = v1::Section {
        name: "place".into(),
        text: "On $DATE, use /tmp/ann.".into(),
        lifetime: v1::section::Lifetime::Volatile.into(),
        volatile_reason: "It moves.".into(),
        source: v1::section::Source::Append.into(),
        placeholders: vec![v1::Placeholder { name: "$TMP".into(), value: "/tmp/ann".into() }],
        date: v1::section::Date::Day.into(),
    };
    let tool = |name: &str| v1::Tool {
        name: name.into(),
        description: "Reads.".into(),
        schema_json: schema().to_string(),
        strict: true,
    };
    let compaction = v1::CompactionSettings {
        line_caps: [("read".into(), 2)].into(),
        cold_after_seconds: Some(60),
        auto_tokens: Some(9000),
        snip: Some(true),
        ..Default::default()
    };
    let settings = v1::SessionSettings {
        scope: 1,
        retention: 1,
        thinking: Some(true),
        compaction: Some(compaction),
    };
    let message = |role: v1::Role, kind| v1::ChatMessage {
        role: role.into(),
        text: "Go on.".into(),
        parts: vec![v1::Part { kind: Some(kind) }],
    };
    let call =
        v1::ToolCall { id: "1".into(), name: "read".into(), arguments_json: "{\"a\":[1]}".into() };
    let result = v1::ToolResult { call_id: "1".into(), text: "a\nb\nc\nd".into(), is_error: true };
    let files = vec![v1::Attachment { name: "a.rs".into(), text: "fn a() {}".into() }];
    let entries = vec![v1::ListingEntry { name: "pdf".into(), description: "Reads PDFs.".into() }];
    let sampling = v1::Sampling {
        temperature: 0.5,
        top_p: Some(0.9),
        top_k: 4,
        seed: Some(1),
        top_logprobs: Some(2),
    };
    let prefix = v1::tool_choice::Kind::Prefix("re".into());
    Visit {
        opening: v1::CreateSessionRequest {
            system_prompt: "Be brief.".into(),
            sections: vec![section.clone()],
            tools: vec![tool("grep")],
            settings: Some(settings),
            ..Default::default()
        },
        turn: v1::SendTurnRequest {
            turn_id: "first turn".into(),
            messages: vec![
                message(v1::Role::Assistant, Kind::Call(call)),
                message(v1::Role::User, Kind::Result(result)),
            ],
            sampling: Some(sampling),
            max_tokens: Some(99),
            stop: vec!["STOP".into()],
            hints: Some(v1::TurnHints { expected_gap_seconds: Some(2.0), subagent: true }),
            sections: vec![v1::Section { text: "Elsewhere.".into(), ..section }],
            add_tools: vec![tool("read")],
            remove_tools: vec!["grep".into()],
            attachments: files.clone(),
            restored_files: files,
            agents: entries.clone(),
            skills: entries,
            tool_choice: Some(v1::ToolChoice {
                kind: Some(prefix),
                masked: vec!["a".into()],
                one_call_only: true,
            }),
            json_output: Some(v1::JsonOutput { schema_json: schema().to_string() }),
            diagnose: true,
            ..Default::default()
        },
    }
}

fn refusal(status: Status) -> String {
    assert!(matches!(status.code(), Code::InvalidArgument | Code::OutOfRange), "{status}");
    status.message().to_owned()
}

#[test]
fn a_session_stores_a_turn_whole_or_not_at_all() {
    let (runtime, rig) = serve();
    Fuzz::new(60).with_memory(MEMORY_BYTES).run(&[Protobuf::of(&visit())], |bytes| {
        let (Visit { opening, turn }, mut client) = (bytes.read()?, rig.client.clone());
        runtime.block_on(async {
            let opening =
                v1::CreateSessionRequest { session_id: String::new(), ttl_seconds: 0, ..opening };
            let created = client.create_session(opening).await.map_err(refusal)?;
            let session_id = created.into_inner().session.unwrap().session_id;
            let turn = v1::SendTurnRequest { session_id: session_id.clone(), ..turn };
            let result = async {
                let mut events = client.send_turn(turn.clone()).await?.into_inner();
                loop {
                    if let Some(Event::Result(result)) = events.message().await?.unwrap().event {
                        return Ok(result);
                    }
                }
            };
            let result = result.await.map_err(refusal);

            let request = v1::GetSessionRequest { session_id, ..Default::default() };
            let stored = client.get_session(request).await.unwrap().into_inner().turns;
            let stored: Vec<_> = stored.into_iter().map(|it| (it.messages, it.result)).collect();
            let sent = result.iter().map(|result| (turn.messages.clone(), Some(result.clone())));
            assert_eq!(stored, Vec::from_iter(sent));
            result.map(drop)
        })
    });
}
