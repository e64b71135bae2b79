//! What the gateway remembers of HTTP conversations, seen in the prompts that its workers get.

use hearth_kvstore::KeyRoot;
use hearth_proto::v1;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    http::client,
    rig::{AB_TOKEN, END_TOKEN, Rig},
};

/// Sends `texts`, the user's and the model's in turn. The model answers "ab", in one token.
async fn turn(rig: &mut Rig, texts: &[&str]) -> v1::Prompt {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = roles.zip(texts).map(|(role, text)| json!({ "role": role, "content": text }));
    let body = json!({ "messages": messages.collect::<Value>() });
    job(rig, &body).await.prompt.unwrap()
}

async fn job(rig: &mut Rig, body: &Value) -> v1::Job {
    let request = client().post(format!("{}/v1/chat/completions", rig.url)).json(body);
    let response = tokio::spawn(request.send());
    let call = rig.next_call().await;
    let job = call.job.clone();
    call.report_usage(0);
    [AB_TOKEN, END_TOKEN].into_iter().for_each(|token| call.write_token(token));
    drop(call);
    assert!(response.await.unwrap().unwrap().status().is_success());
    job
}

/// `@` stands for the one token that spells "ab".
fn spelling(prompt: &v1::Prompt) -> String {
    prompt.tokens.iter().map(|&token| u8::try_from(token).map_or('@', char::from)).collect()
}

#[tokio::test]
async fn an_echoed_reply_keeps_the_ids_that_the_model_wrote() {
    let mut rig = Rig::start().await;
    turn(&mut rig, &["q"]).await;
    assert_eq!(spelling(&turn(&mut rig, &["q", "ab", "r"]).await), "q;@;r;");
    assert_eq!(spelling(&turn(&mut rig, &["q", "ab", "r", "ab", "s"]).await), "q;@;r;@;s;");
}

#[tokio::test]
async fn a_reply_that_the_client_changed_or_never_got_is_taken_at_its_word() {
    let mut rig = Rig::start().await;
    turn(&mut rig, &["q"]).await;
    assert_eq!(spelling(&turn(&mut rig, &["q", "abc", "r"]).await), "q;abc;r;");
    assert_eq!(spelling(&turn(&mut rig, &["other", "ab", "r"]).await), "other;ab;r;");
}

#[tokio::test]
async fn rewinds_forks_and_repeats_find_their_own_history() {
    let mut rig = Rig::start().await;
    let history = ["q", "ab", "r", "ab", "s", "ab", "t", "ab", "u"];
    for end in (1..=history.len()).step_by(2) {
        turn(&mut rig, &history[..end]).await;
    }
    let branches: [(&[&str], _); 4] = [
        (&["q", "ab", "x"], "q;@;x;"),
        (&["q", "ab", "x", "ab", "y"], "q;@;x;@;y;"),
        (&history[..5], "q;@;r;@;s;"),
        (&[&history[..], &["ab", "v"]].concat(), "q;@;r;@;s;@;t;@;u;@;v;"),
    ];
    for (texts, expected) in branches {
        assert_eq!(spelling(&turn(&mut rig, texts).await), expected);
    }
}

#[tokio::test]
async fn block_ids_that_were_remembered_are_those_that_a_worker_derives() {
    let mut rig = Rig::start().await;
    let (first, second) = ("q".repeat(40), "r".repeat(30));
    let history = [&first, "ab", &second, "ab", "and one more question"];
    for (end, root) in [(1, 0), (3, 0), (3, 0), (5, 1)] {
        let key_root = KeyRoot::from_bytes([root; 32]);
        rig.members.send_modify(|members| members[0].model.as_mut().unwrap().key_root = key_root);
        let prompt = turn(&mut rig, &history[..end]).await;
        assert_eq!(prompt, v1::Prompt::new(key_root, &prompt.scope(), prompt.tokens.clone()));
    }
}

#[tokio::test]
async fn a_tool_is_as_strict_as_its_own_request_says_and_in_its_own_order() {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), 10_000).await;
    let mut grammar = async |strict: bool, [first, second]: [&str; 2]| {
        let properties = json!({ first: { "type": "string" }, second: { "type": "string" } });
        let schema = json!({ "type": "object", "properties": properties });
        let function = json!({ "name": "f", "parameters": schema, "strict": strict });
        let body = json!({
            "messages": [{ "role": "user", "content": "q" }],
            "tools": [{ "type": "function", "function": function }],
        });
        job(&mut rig, &body).await.grammar
    };
    let loose = grammar(false, ["reason", "verdict"]).await;
    let strict = grammar(true, ["reason", "verdict"]).await;
    assert_ne!(strict, loose);
    assert_ne!(grammar(true, ["verdict", "reason"]).await, strict);
    assert_eq!(grammar(false, ["reason", "verdict"]).await, loose);
}

#[tokio::test]
async fn a_conversation_that_only_opens_alike_is_not_shown_anothers_tools() {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), 10_000).await;
    let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
    let messages = json!([{ "role": "user", "content": "q" }]);
    job(&mut rig, &json!({ "messages": messages, "tools": tools })).await;
    assert_eq!(spelling(&turn(&mut rig, &["q", "other", "r"]).await), "q;other;r;");
}

/// A history of `rounds` and a new question, with one tool.
fn with_tool(rounds: usize, name: &str, description: &str) -> Value {
    let roles = ["user", "assistant"].into_iter().zip(["q", "ab"]).cycle().take(2 * rounds + 1);
    let messages: Value =
        roles.map(|(role, text)| json!({ "role": role, "content": text })).collect();
    let function = json!({ "name": name, "description": description });
    json!({ "messages": messages, "tools": [{ "type": "function", "function": function }] })
}

#[tokio::test]
async fn two_conversations_with_one_history_keep_their_own_tools() {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), 10_000).await;
    for rounds in 0..3 {
        for [own, other] in [["red_tool", "blue_tool"], ["blue_tool", "red_tool"]] {
            let prompt =
                spelling(&job(&mut rig, &with_tool(rounds, own, "")).await.prompt.unwrap());
            assert!(!prompt.contains(other) && prompt.matches('@').count() == rounds, "{prompt}");
        }
    }
}

#[tokio::test]
async fn a_change_of_tools_continues_only_a_conversation_of_the_same_name() {
    let named = |name, mut body: Value| {
        body["prompt_cache_key"] = json!(name);
        body
    };
    for (openers, is_inherited) in
        [(&["own"][..], true), (&["other"], false), (&["own", "other"], true)]
    {
        let mut rig = Rig::start_on(TempDir::new().unwrap(), 10_000).await;
        for name in openers {
            job(&mut rig, &named(name, with_tool(0, "first_tool", ""))).await;
        }
        let next = job(&mut rig, &named(&"own", with_tool(1, "second_tool", ""))).await;
        assert_eq!(spelling(&next.prompt.unwrap()).contains("first_tool"), is_inherited);
    }
}

#[tokio::test]
async fn tools_that_change_on_every_turn_never_fill_the_window() {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), 5000).await;
    let mut lengths = Vec::new();
    for rounds in 0..8 {
        let body = with_tool(rounds, &format!("f{rounds}"), &"x".repeat(1000));
        let prompt = job(&mut rig, &body).await.prompt.unwrap();
        lengths.push(spelling(&prompt).len());
    }
    assert!(lengths[1] > lengths[0] + 1000 && !lengths.is_sorted(), "{lengths:?}");
}

#[tokio::test]
async fn parallel_results_are_paired_with_their_calls_by_id() {
    let mut rig = Rig::start_on(TempDir::new().unwrap(), 10_000).await;
    let call =
        |id| json!({ "id": id, "type": "function", "function": { "name": id, "arguments": "{}" } });
    let result = |id, text| json!({ "role": "tool", "tool_call_id": id, "content": text });
    let messages = json!([
        { "role": "user", "content": "q" },
        { "role": "assistant", "tool_calls": [call("f"), call("g")] },
        result("g", "second"),
        result("f", "first"),
    ]);
    let prompt = spelling(&job(&mut rig, &json!({ "messages": messages })).await.prompt.unwrap());
    assert!(prompt.find("first").unwrap() < prompt.find("second").unwrap(), "{prompt}");
}
