//! Sessions and purges that earlier builds stored must still open, and say what they said then.
//!
//! `tests/formats/` has an archive for each format, beside a text of all that its own build read from
//! it. Neither is ever rewritten: a new format gets new ones, from `make fixtures`.

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use hearth_proto::v1::{self, part::Kind, section::Lifetime, send_turn_response::Event};
use prost::Message;
use tempfile::TempDir;

use crate::{
    compaction::{CALL, WINDOW_TOKENS, answer, clear, compact, result, run, without_prewarming},
    rig::{END_TOKEN, Rig},
    sessions::{read_to_end, send, turn},
    topology::{entry, prompt_of, section, tool},
};

fn archives() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats")
}

fn tar(dir: &Path, action: &str, archive: &Path, members: &[&str]) {
    let mut command = Command::new("tar");
    command.current_dir(dir).args(["--owner=0", "--group=0", action]).arg(archive).args(members);
    assert!(command.status().unwrap().success());
}

fn in_session(session_id: &str, request: v1::SendTurnRequest) -> v1::SendTurnRequest {
    v1::SendTurnRequest { session_id: session_id.to_owned(), ..request }
}

async fn fork(rig: &mut Rig, session_id: &str, ttl_seconds: Option<u32>) {
    let (parent_id, session_id) = ("s".to_owned(), session_id.to_owned());
    let request = v1::ForkSessionRequest { parent_id, session_id, ttl_seconds };
    rig.client.fork_session(request).await.unwrap();
}

/// A gateway that has stored one of everything.
async fn filled() -> Rig {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), WINDOW_TOKENS).await;
    rig.purge(None).await;
    let settings = v1::SessionSettings {
        retention: v1::session_settings::Retention::OneHour.into(),
        compaction: Some(without_prewarming()),
        ..Default::default()
    };
    let request = v1::CreateSessionRequest {
        session_id: "s".into(),
        sections: vec![
            section("rules", "RULES", Lifetime::Static),
            section("mode", "PLAN", Lifetime::Volatile),
        ],
        tools: vec![tool("read"), tool("old")],
        settings: Some(settings),
        ..Default::default()
    };
    rig.client.create_session(request).await.unwrap();
    let call_id = run(&mut rig, turn("1", "Read ä.c"), CALL).await.call_id().unwrap();
    prompt_of(&mut rig, result("2", call_id, "int x;".repeat(400))).await;
    fork(&mut rig, "purged", None).await;
    // It moves what is stored so far from RocksDB's log to its tables, so that both are covered.
    rig.purge(Some("purged")).await;

    let changing = v1::SendTurnRequest {
        sections: vec![section("mode", "ACT", Lifetime::Volatile)],
        add_tools: vec![tool("new")],
        remove_tools: vec!["old".into()],
        attachments: vec![v1::Attachment { name: "note".into(), text: "NOTE".into() }],
        skills: vec![entry("pdf")],
        ..turn("3", "Go on")
    };
    prompt_of(&mut rig, changing).await;
    fork(&mut rig, "expiring", Some(u32::MAX)).await;
    fork(&mut rig, "closed", None).await;
    prompt_of(&mut rig, in_session("closed", turn("4", "Goodbye"))).await;
    let request = v1::CloseSessionRequest { session_id: "closed".into() };
    rig.client.close_session(request).await.unwrap();
    fork(&mut rig, "summarized", None).await;
    compact(&mut rig, "summarized").await.unwrap();
    prompt_of(&mut rig, in_session("summarized", turn("4", "And then?"))).await;
    fork(&mut rig, "cleared", None).await;
    clear(&mut rig, "cleared", vec![section("later", "LATER", Lifetime::Static)]).await;
    rig
}

/// Names the formats in the gateway's folder.
fn format_of(rig: &Rig) -> String {
    let dir = rig.sessions_dir.path();
    let store = rocksdb::DB::open_for_read_only(&Default::default(), dir.join("log"), false);
    let sessions = u32::decode(&*store.unwrap().get("version").unwrap().unwrap()).unwrap();
    let purges = fs::read(dir.join("purges.json")).unwrap();
    let purges: serde_json::Value = serde_json::from_slice(&purges).unwrap();
    format!("sessions-v{sessions}-purges-v{}", purges["version"])
}

/// Everything that a client or a worker can learn of the sessions in `archive`.
async fn contents(archive: &Path) -> String {
    let dir = TempDir::new().unwrap();
    tar(dir.path(), "-xzf", archive, &[]);
    let mut rig = Rig::start_on(dir, WINDOW_TOKENS).await;
    let listed = rig.client.list_sessions(v1::ListSessionsRequest::default()).await.unwrap();
    let mut text = String::new();
    for v1::Session { session_id, .. } in listed.into_inner().sessions {
        let request = v1::GetSessionRequest { session_id, ..Default::default() };
        let page = rig.client.get_session(request).await.unwrap().into_inner();
        let session = page.session.unwrap();
        let v1::Session { session_id, system_prompt, parent_id, closed, .. } = &session;
        let retention = session.settings.as_ref().map(|settings| settings.retention);
        let times = (session.created_unix_ms, session.active_unix_ms, session.ttl_seconds);
        writeln!(text, "session {session_id:?} from {parent_id:?}, closed {closed}").unwrap();
        writeln!(text, "  system {system_prompt:?}, retention {retention:?}, {times:?}").unwrap();
        for (index, turn) in (0..).zip(page.turns) {
            text += &describe(&turn);
            if index >= session.inherited_turns {
                text += &replay(&mut rig, session_id, turn.turn_id).await;
            }
        }
        if !closed {
            text += &next_job(&mut rig, session_id).await;
        }
    }
    text
}

fn describe(turn: &v1::Turn) -> String {
    let parts = |parts: &[v1::Part]| -> Vec<_> {
        let describe = |part: &v1::Part| match part.kind.clone().unwrap() {
            Kind::Text(text) | Kind::Thinking(text) => text,
            Kind::Call(call) => format!("{} {}({})", call.id, call.name, call.arguments_json),
            Kind::Result(result) => format!("{} gave {}", result.call_id, result.text),
        };
        parts.iter().map(describe).collect()
    };
    let mut text = format!("  turn {:?}\n", turn.turn_id);
    for message in &turn.messages {
        let (role, parts) = (message.role().as_str_name(), parts(&message.parts));
        writeln!(text, "    {role} {:?} {parts:?}", message.text).unwrap();
    }
    let result = turn.result.as_ref().unwrap();
    let (finish, parts) = (result.finish_reason().as_str_name(), parts(&result.parts));
    let tokens = (result.usage.as_ref().unwrap().prompt_tokens, result.output_tokens);
    writeln!(text, "    {finish} {:?} {parts:?}, tokens {tokens:?}", turn.reply).unwrap();
    text
}

async fn replay(rig: &mut Rig, session_id: &str, turn_id: String) -> String {
    let request = v1::ResumeTurnRequest { session_id: session_id.into(), turn_id, after_event: 0 };
    let mut events = rig.client.resume_turn(request).await.unwrap().into_inner();
    let mut pieces = Vec::new();
    while let Some(response) = events.message().await.unwrap() {
        pieces.push(match response.event.unwrap() {
            Event::Delta(delta) => delta.text,
            Event::Thinking(text) | Event::CallArguments(text) => text,
            Event::CallStarted(call) => call.name,
            Event::CallEnded(_) => ")".to_owned(),
            Event::Result(result) => result.response_id,
        });
    }
    format!("    events {}\n", pieces.join("|"))
}

/// What a worker is sent for one more turn. A token that is no single byte is spelled `@`.
async fn next_job(rig: &mut Rig, session_id: &str) -> String {
    let events = send(rig, in_session(session_id, turn("next", "Next"))).await;
    let mut call = rig.next_call().await;
    while call.job.idle {
        answer(call, "");
        call = rig.next_call().await;
    }
    let v1::Prompt { tokens, purge_epoch, .. } = call.prompt();
    let spell = |&token: &u32| u8::try_from(token).map_or('@', char::from);
    let prompt: String = tokens.iter().map(spell).collect();
    let text = format!("  next, in purge epoch {purge_epoch}: {prompt:?}\n");
    call.report_usage(0);
    call.write_token(END_TOKEN);
    call.finish();
    read_to_end(events).await.unwrap();
    text
}

#[tokio::test]
async fn every_stored_format_reads_as_it_did_when_it_was_written() {
    for file in fs::read_dir(archives()).unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().is_some_and(|extension| extension == "txt") {
            let read = contents(&file.with_extension("tar.gz")).await;
            assert_eq!(read, fs::read_to_string(&file).unwrap(), "{file:?}");
        }
    }
}

#[tokio::test]
async fn the_current_formats_have_a_fixture() {
    let text = archives().join(format_of(&filled().await)).with_extension("txt");
    assert!(text.exists(), "run `make fixtures`");
}

#[tokio::test]
#[ignore = "`make fixtures` runs it"]
async fn write_a_missing_fixture() {
    let rig = filled().await;
    let stem = archives().join(format_of(&rig));
    let archive = stem.with_extension("tar.gz");
    if !archive.exists() {
        tar(rig.sessions_dir.path(), "-czf", &archive, &["--exclude=LOG*", "."]);
        fs::write(stem.with_extension("txt"), contents(&archive).await).unwrap();
    }
}
