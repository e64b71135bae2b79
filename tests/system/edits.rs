//! Cache edits over gRPC. A simulated reply follows from every byte of its KV.

use hearth_proto::v1::{self, part::Kind};
use tonic::Code;

use crate::{
    grpc::{Client, Reply, SYSTEM_PROMPT, turn},
    server::Site,
};

const SIM: [&str; 2] = ["--engine=sim", "--sim=cost=0,window=8192"];

/// A call and its result, as a client's own history.
fn round(number: usize) -> [v1::ChatMessage; 2] {
    let (id, name, arguments_json) = (format!("call{number}"), "read".into(), "{}".into());
    let text = (0..40).map(|line| format!("Shelf {number}.{line} holds nails. ")).collect();
    let result = Kind::Result(v1::ToolResult { call_id: id.clone(), text, is_error: false });
    let call = Kind::Call(v1::ToolCall { id, name, arguments_json });
    [(v1::Role::Assistant, call), (v1::Role::Tool, result)].map(|(role, kind)| v1::ChatMessage {
        role: role.into(),
        text: String::new(),
        parts: vec![v1::Part { kind: Some(kind) }],
    })
}

async fn fill(client: &Client, session_id: &str, warm_edits: bool, rounds: usize) -> Vec<Reply> {
    let (prewarm, edit_cache) = (Some(false), Some(warm_edits));
    let compaction = Some(v1::CompactionSettings { prewarm, edit_cache, ..Default::default() });
    let request = v1::CreateSessionRequest {
        session_id: session_id.into(),
        system_prompt: SYSTEM_PROMPT.into(),
        settings: Some(v1::SessionSettings { compaction, ..Default::default() }),
        ..Default::default()
    };
    client.service().create_session(request).await.unwrap();
    let mut replies = Vec::new();
    for number in 0..rounds {
        let mut request = turn(session_id, &number.to_string(), "Count the nails.", 8);
        request.messages.extend(round(number));
        replies.push(client.send(request).await.unwrap());
    }
    replies
}

async fn clear(
    client: &Client,
    session_id: &str,
    call: &str,
    edit_cache: bool,
) -> Result<(), Code> {
    let (session_id, call_ids) = (session_id.into(), vec![call.into()]);
    let request = v1::ClearResultsRequest { session_id, call_ids, edit_cache };
    client.service().clear_results(request).await.map(drop).map_err(|status| status.code())
}

async fn ask(client: &Client, session_id: &str, turn_id: &str) -> Reply {
    client.send(turn(session_id, turn_id, "How many?", 8)).await.unwrap()
}

fn computed(reply: &Reply) -> u32 {
    reply.usage().prompt_tokens - reply.usage().cached_tokens
}

#[tokio::test]
async fn an_edit_is_labelled_and_reaches_no_other_session() {
    let mut expected = Vec::new();
    for name in ["exact", "whole"] {
        let site = Site::shared().await;
        let server = site.up(&SIM).await;
        let client = Client::new(&server);
        fill(&client, name, false, 3).await;
        if name == "exact" {
            clear(&client, name, "call1", false).await.unwrap();
        }
        expected.push((name, ask(&client, name, "a").await));
    }

    let site = Site::shared().await;
    let server = site.up(&SIM).await;
    let client = Client::new(&server);
    for name in ["edited", "exact", "whole"] {
        fill(&client, name, false, 3).await;
    }
    clear(&client, "exact", "call1", false).await.unwrap();
    assert_eq!(clear(&client, "edited", "absent", true).await, Err(Code::NotFound));
    clear(&client, "edited", "call1", true).await.unwrap();

    let edited = ask(&client, "edited", "a").await;
    assert!(edited.usage().approximate && edited.usage().carried_tokens > 300, "{edited:?}");
    assert!(computed(&edited) < 100 && edited.result.compactions[0].edits_cache, "{edited:?}");
    for (name, expected) in expected {
        let reply = ask(&client, name, "a").await;
        assert_eq!((reply.bits(), reply.usage().approximate), (expected.bits(), false));
        assert_ne!(reply.bits(), edited.bits());
    }

    let later = ask(&client, "edited", "b").await;
    assert!(later.usage().approximate && computed(&later) < 32, "{later:?}");
    clear(&client, "edited", "call0", true).await.unwrap();
    let again = ask(&client, "edited", "c").await;
    assert!(again.usage().carried_tokens > 300 && computed(&again) < 100, "{again:?}");
}

#[tokio::test]
async fn without_its_blocks_an_edited_session_is_computed_exactly() {
    let site = Site::shared().await;
    let flags = [&SIM[..], &["--dram=1MiB", "--nvme=0", "--eviction=lru"]].concat();
    let server = site.up(&flags).await;
    let client = Client::new(&server);
    for (name, edit_cache) in [("edited", true), ("exact", false)] {
        fill(&client, name, false, 3).await;
        clear(&client, name, "call1", edit_cache).await.unwrap();
    }
    for letter in ["a", "b", "c"] {
        client.ask(letter, &format!("{letter} ").repeat(4000), 1).await;
    }
    let (edited, exact) = (ask(&client, "edited", "a").await, ask(&client, "exact", "a").await);
    assert_eq!((edited.bits(), edited.usage().approximate), (exact.bits(), false));
}

#[tokio::test]
async fn warm_clearing_edits_the_cache_only_if_asked() {
    let site = Site::shared().await;
    let server = site.up(&SIM).await;
    let client = Client::new(&server);
    for (name, edits) in [("edited", true), ("exact", false)] {
        let replies = fill(&client, name, edits, 14).await;
        let is_warm = |reply: &&Reply| reply.result.compactions.iter().any(|it| it.stage == "warm");
        let cleared = replies.iter().find(is_warm).unwrap();
        assert_eq!(cleared.usage().carried_tokens > 1000, edits, "{cleared:?}");
        assert_eq!(replies.last().unwrap().usage().approximate, edits);
    }
}
