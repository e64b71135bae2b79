//! Sessions that the gateway compacts, seen in the jobs that its workers get.

mod ahead;
mod chosen;
mod failures;
mod purge;
mod replay;
mod requests;

use hearth_proto::v1::{self, part::Kind};
use tempfile::TempDir;
use tonic::Status;

use crate::{
    rig::Rig,
    sessions::{read_to_end, send, turn},
    worker::Call,
};

/// A summary is due at 16,700 tokens, and the hard stop is at 17,700.
pub const WINDOW_TOKENS: usize = 20_000;
const NOTES: &str = r#"{"request":"NOTES","concepts":"","files":"","errors":"","reasoning":"","pending":"","current":"c","next":""}"#;
pub const CALL: &str =
    "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a.c\"}}\n</tool_call>";

/// What the model was shown for a turn, and what the client was told.
#[derive(Debug)]
pub struct Seen {
    prompt: String,
    summaries: usize,
    result: v1::TurnResult,
}

impl Seen {
    fn stages(&self) -> Vec<&str> {
        self.result.compactions.iter().map(|step| step.stage.as_str()).collect()
    }

    pub fn call_id(&self) -> Option<String> {
        self.result.parts.iter().find_map(|part| match &part.kind {
            Some(Kind::Call(call)) => Some(call.id.clone()),
            _ => None,
        })
    }
}

pub fn without_prewarming() -> v1::CompactionSettings {
    v1::CompactionSettings { prewarm: Some(false), ..Default::default() }
}

async fn start(compaction: v1::CompactionSettings) -> Rig {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), WINDOW_TOKENS).await;
    let request = v1::CreateSessionRequest {
        session_id: "s".into(),
        system_prompt: "FIRST RULES".into(),
        tools: vec![v1::Tool { name: "read".into(), ..Default::default() }],
        settings: Some(v1::SessionSettings { compaction: Some(compaction), ..Default::default() }),
        ..Default::default()
    };
    rig.client.create_session(request).await.unwrap();
    rig
}

/// Another gateway, on the files as `kill -9` would leave them now.
async fn after_a_crash(rig: &Rig) -> Rig {
    let copy = TempDir::new().unwrap();
    let mut command = std::process::Command::new("cp");
    command.arg("-RT").args([rig.sessions_dir.path(), copy.path()]);
    assert!(command.status().unwrap().success());
    Rig::start_on(copy, WINDOW_TOKENS).await
}

pub fn result(turn_id: &str, call_id: String, text: String) -> v1::SendTurnRequest {
    let kind = Some(Kind::Result(v1::ToolResult { call_id, text, is_error: false }));
    let (role, parts) = (v1::Role::Tool.into(), vec![v1::Part { kind }]);
    let messages = vec![v1::ChatMessage { role, text: String::new(), parts }];
    v1::SendTurnRequest { messages, ..turn(turn_id, "") }
}

fn spelling(call: &Call) -> String {
    call.prompt().tokens.iter().map(|&token| char::from(token as u8)).collect()
}

fn is_summary(call: &Call) -> bool {
    call.job.grammar.contains("concepts")
}

pub fn answer(call: Call, text: &str) {
    call.report_usage(0);
    call.write(text);
    call.finish();
}

/// Runs a turn whose reply is `reply`. The gateway's own jobs are answered as they come.
pub async fn run(rig: &mut Rig, request: v1::SendTurnRequest, reply: &str) -> Seen {
    run_with(rig, request, reply, |call| answer(call, NOTES)).await.unwrap()
}

async fn run_with(
    rig: &mut Rig,
    request: v1::SendTurnRequest,
    reply: &str,
    mut summarize: impl FnMut(Call),
) -> Result<Seen, Status> {
    let mut ending = Box::pin(read_to_end(send(rig, request).await));
    let mut summaries = 0;
    loop {
        let call = tokio::select! {
            call = rig.next_call() => call,
            ended = &mut ending => return Err(ended.unwrap_err()),
        };
        if is_summary(&call) {
            summaries += 1;
            summarize(call);
        } else if call.job.idle {
            answer(call, "");
        } else {
            let prompt = spelling(&call);
            answer(call, reply);
            return Ok(Seen { prompt, summaries, result: ending.await?.1 });
        }
    }
}

pub async fn compact(rig: &mut Rig, session_id: &str) -> Option<v1::Compaction> {
    let request = v1::CompactSessionRequest { session_id: session_id.into(), ..Default::default() };
    compact_as(rig, request).await
}

async fn compact_as(rig: &mut Rig, request: v1::CompactSessionRequest) -> Option<v1::Compaction> {
    let mut client = rig.client.clone();
    let mut response = Box::pin(client.compact_session(request));
    loop {
        let call = tokio::select! {
            call = rig.next_call() => call,
            response = &mut response => return response.unwrap().into_inner().compaction,
        };
        let text = if is_summary(&call) { NOTES } else { "" };
        answer(call, text);
    }
}

pub async fn clear(rig: &mut Rig, session_id: &str, sections: Vec<v1::Section>) {
    let request = v1::ClearSessionRequest { session_id: session_id.into(), sections };
    rig.client.clear_session(request).await.unwrap();
}
