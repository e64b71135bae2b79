//! What a session's sections, tools and forks do to the prompts that its workers get.

use std::{fs, path::Path};

use hearth_proto::v1::{
    self, part::Kind, section, send_turn_response::Event, session_settings::Scope,
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use tonic::Code;

use crate::{
    rig::{AB_TOKEN, END_TOKEN, Rig},
    sessions::{read_to_end, send, turn},
};

const WINDOW_TOKENS: usize = 100_000;

async fn start(request: v1::CreateSessionRequest) -> Rig {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), WINDOW_TOKENS).await;
    let request = v1::CreateSessionRequest { session_id: "s".into(), ..request };
    rig.client.create_session(request).await.unwrap();
    rig
}

/// A gateway with the same sessions, and nothing in its memory.
async fn restarted(rig: &Rig) -> Rig {
    let copy = TempDir::new().unwrap();
    let log = |dir: &Path| dir.join("log");
    fs::create_dir(log(copy.path())).unwrap();
    for file in fs::read_dir(log(rig.sessions_dir.path())).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), log(copy.path()).join(file.file_name())).unwrap();
    }
    Rig::start_on(copy, WINDOW_TOKENS).await
}

/// The model answers "ab" in one token, which the prompt that this returns spells as `@`.
pub async fn prompt_of(rig: &mut Rig, request: v1::SendTurnRequest) -> String {
    let events = send(rig, request).await;
    let call = rig.next_call().await;
    let spell = |&token: &u32| u8::try_from(token).map_or('@', char::from);
    let prompt = call.prompt().tokens.iter().map(spell).collect();
    call.report_usage(0);
    [AB_TOKEN, END_TOKEN].into_iter().for_each(|token| call.write_token(token));
    call.finish();
    read_to_end(events).await.unwrap();
    prompt
}

pub fn section(name: &str, text: &str, lifetime: section::Lifetime) -> v1::Section {
    v1::Section {
        name: name.into(),
        text: text.into(),
        lifetime: lifetime.into(),
        volatile_reason: "it changes".into(),
        ..Default::default()
    }
}

pub fn tool(name: &str) -> v1::Tool {
    v1::Tool { name: name.into(), ..Default::default() }
}

pub fn entry(name: &str) -> v1::ListingEntry {
    v1::ListingEntry { name: name.into(), description: String::new() }
}

#[tokio::test]
async fn sections_are_chosen_ordered_and_then_only_announced() {
    use section::{Lifetime::*, Source};
    let agent = |section| v1::Section { source: Source::Agent.into(), ..section };
    let placeholders = vec![v1::Placeholder { name: "$HOME".into(), value: "/home/a".into() }];
    let sections = vec![
        v1::Section { source: Source::Append.into(), ..section("last", "LAST", Static) },
        agent(section("mode", "PLAN", Volatile)),
        agent(v1::Section { placeholders, ..section("place", "/home/a/x", Unspecified) }),
        agent(section("rules", "RULES", Static)),
        section("built in", "OUTRANKED", Static),
    ];
    let mut rig = start(v1::CreateSessionRequest { sections, ..Default::default() }).await;
    let first = prompt_of(&mut rig, turn("1", "q")).await;
    assert_eq!(first, "RULES\n\n$HOME/x\n\nPLAN\n\nLAST;q;");

    let sections = [("mode", Volatile), ("place", Unspecified)];
    let sections = sections.map(|(name, lifetime)| agent(section(name, "NEW", lifetime))).to_vec();
    let changing = v1::SendTurnRequest { sections, skills: vec![entry("pdf")], ..turn("2", "r") };
    let second = prompt_of(&mut rig, changing.clone()).await;
    let tail = second.strip_prefix(&format!("{first}@;r;")).unwrap();
    assert!(tail.contains("mode") && tail.contains("pdf") && !tail.contains("place"), "{tail}");
    let same_again = v1::SendTurnRequest { turn_id: "3".into(), ..changing };
    assert_eq!(prompt_of(&mut rig, same_again).await, format!("{second}@;r;"));
}

#[tokio::test]
async fn every_prompt_extends_the_last_and_the_store_alone_gives_the_same() {
    let request = v1::CreateSessionRequest { tools: vec![tool("first")], ..Default::default() };
    let mut rig = start(request).await;
    let mut random = StdRng::seed_from_u64(1);
    // Each session's id, its last prompt with the reply, and the tools that turns have added.
    let mut sessions = vec![("s".to_owned(), String::new(), Vec::new())];
    for step in 0..60 {
        let (name, chosen) = (format!("n{step}"), random.random_range(0..sessions.len()));
        let (session_id, seen, tools) = &mut sessions[chosen];
        let mut request =
            v1::SendTurnRequest { session_id: session_id.clone(), ..turn(&name, "q") };
        match random.random_range(0..7) {
            0 => request.sections = vec![section("v", &name, section::Lifetime::Volatile)],
            1 => {
                request.attachments = vec![v1::Attachment { name: "a".into(), text: name.clone() }]
            }
            2 => request.agents = vec![entry(&name)],
            3 if !tools.is_empty() => request.remove_tools.extend(tools.pop()),
            3 | 4 => {
                request.add_tools = vec![tool(&name)];
                tools.push(name.clone());
            }
            _ => {
                let (parent_id, child) =
                    (session_id.clone(), (name.clone(), seen.clone(), tools.clone()));
                let fork =
                    v1::ForkSessionRequest { parent_id, session_id: name, ttl_seconds: None };
                rig.client.fork_session(fork).await.unwrap();
                sessions.push(child);
                continue;
            }
        }
        let told = request.remove_tools.first().unwrap_or(&name).clone();
        let prompt = prompt_of(&mut rig, request).await;
        assert!(prompt.strip_prefix(seen.as_str()).unwrap().contains(&told), "{prompt}");
        *seen = prompt + "@;";
    }
    let root = v1::DeleteSessionRequest { session_id: sessions.remove(0).0 };
    rig.client.delete_session(root).await.unwrap();

    let mut cold = restarted(&rig).await;
    assert!(sessions.len() > 5);
    for (session_id, seen, _) in sessions {
        let request = v1::SendTurnRequest { session_id, ..turn("last", "z") };
        let prompt = prompt_of(&mut cold, request.clone()).await;
        assert!(prompt.starts_with(&seen), "{prompt}");
        assert_eq!(prompt, prompt_of(&mut rig, request).await);
    }
}

#[tokio::test]
async fn a_call_streams_in_parts_and_resumes_from_any_event() {
    let request = v1::CreateSessionRequest { tools: vec![tool("f")], ..Default::default() };
    let mut rig = start(request).await;
    let mut broken = send(&mut rig, turn("1", "q")).await;
    let call = rig.next_call().await;
    call.write("So\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\"");
    let mut all = vec![broken.message().await.unwrap().unwrap()];
    drop(broken);

    let resume = |after_event| v1::ResumeTurnRequest {
        session_id: "s".into(),
        turn_id: "1".into(),
        after_event,
    };
    let rest = rig.client.resume_turn(resume(1)).await.unwrap().into_inner();
    call.write(": 1}}\n</tool_call>");
    call.write_token(END_TOKEN);
    call.finish();
    let collect = futures::TryStreamExt::try_collect::<Vec<_>>;
    all.extend(collect(rest).await.unwrap());
    for seen in 0..=all.len() {
        let rest = rig.client.resume_turn(resume(seen as u32)).await.unwrap().into_inner();
        assert_eq!(collect(rest).await.unwrap(), all[seen..]);
    }

    let (mut streamed, mut whole) = (v1::ToolCall::default(), Vec::new());
    for response in all {
        match response.event.unwrap() {
            Event::CallStarted(started) => streamed = started,
            Event::CallArguments(fragment) => streamed.arguments_json += &fragment,
            Event::Result(result) => whole = result.parts,
            _ => {}
        }
    }
    assert_eq!((streamed.name.as_str(), streamed.arguments_json.as_str()), ("f", "{\"n\": 1}"));
    let call = v1::ToolCall { arguments_json: "{\"n\":1}".into(), ..streamed };
    assert_eq!(whole[1].kind, Some(Kind::Call(call)));
    let unknown = v1::ResumeTurnRequest { turn_id: "2".into(), ..resume(1) };
    assert_eq!(rig.client.resume_turn(unknown).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_bad_turn_is_refused_by_name_and_changes_nothing() {
    let settings = v1::SessionSettings { scope: Scope::None.into(), ..Default::default() };
    let request = v1::CreateSessionRequest { settings: Some(settings), ..Default::default() };
    let mut rig = start(request).await;
    type Fault = fn(&mut v1::SendTurnRequest);
    let faults: [(&str, Fault); 7] = [
        ("reason", |turn| turn.sections[0].volatile_reason.clear()),
        ("lifetime", |turn| turn.sections[0].lifetime = 9),
        ("schema_json", |turn| turn.add_tools[0].schema_json = "{".into()),
        ("two tools", |turn| turn.add_tools.push(tool("f"))),
        ("no tool \"g", |turn| turn.remove_tools.push("g".repeat(1 << 20))),
        ("messages[0]", |turn| turn.messages[0].parts.push(v1::Part::default())),
        ("\"h\"", |turn| {
            let kind = Some(v1::tool_choice::Kind::Name("h".into()));
            turn.tool_choice = Some(v1::ToolChoice { kind, ..Default::default() });
        }),
    ];
    for (words, fault) in faults {
        let sections = vec![section("v", "text", section::Lifetime::Volatile)];
        let mut request =
            v1::SendTurnRequest { sections, add_tools: vec![tool("f")], ..turn("1", "q") };
        fault(&mut request);
        let sent = async { read_to_end(rig.client.send_turn(request).await?.into_inner()).await };
        let status = sent.await.unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(words),
            "{status}"
        );
    }
    assert_eq!(prompt_of(&mut rig, turn("1", "q")).await, "q;");
}
