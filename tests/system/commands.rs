//! The commands that talk to a running server.

use std::fs;

use serde_json::{Value, json};

use crate::server::{Site, hearth, output_of};

async fn json_lines(arguments: &[&str], input: &str) -> Vec<Value> {
    let mut command = hearth(arguments);
    command.arg("--json");
    output_of(command, input)
        .await
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn count(object: &Value, field: &str) -> u64 {
    object[field].as_u64().unwrap_or_else(|| panic!("no {field} in {object}"))
}

#[tokio::test]
async fn chat_resumes_a_session_and_pool_shows_its_blocks() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let pool = ["pool", "--endpoint", &server.grpc];
    assert_eq!(json_lines(&pool, "").await[0]["tiers"][0]["used_bytes"], 0);

    let chat = ["chat", "--endpoint", &server.grpc, "--session", "mine", "--max-tokens", "4"];
    let mut turns = json_lines(&chat, "\u{feff}Hello!\r\n\r\nName a colour.\r\n").await;
    turns.extend(json_lines(&chat, "And another.").await);
    assert_eq!(turns.len(), 3);
    for turn in &turns {
        assert_eq!((&turn["session_id"], &turn["compactions"]), (&json!("mine"), &json!([])));
        assert!(turn["text"].as_str().unwrap().len() > 1 && turn["ttft_ms"].is_f64(), "{turn}");
    }
    for pair in turns.windows(2) {
        let computed = count(&pair[0], "prompt_tokens") + count(&pair[0], "output_tokens") - 1;
        assert_eq!(count(&pair[1], "cached_tokens"), computed);
    }

    let tiers = &json_lines(&pool, "").await[0]["tiers"];
    assert_eq!((&tiers[0]["tier"], &tiers[1]["tier"]), (&json!("dram"), &json!("nvme")));
    assert!((63 << 20..=64 << 20).contains(&count(&tiers[0], "capacity_bytes")), "{tiers}");
    assert!(count(&tiers[0], "used_bytes") > 0);
    server.kill().await;
}

#[tokio::test]
async fn bench_replay_reports_the_servers_own_counts() {
    let site = Site::new().await;
    let transcript = |task: &str| {
        json!({ "system": "You are a coding agent.", "messages": [
            { "role": "user", "content": [{ "type": "text", "text": task }] },
            { "role": "assistant", "content": [
                { "type": "tool_use", "id": "1", "name": "list", "input": { "path": "." } },
            ] },
            { "role": "user", "content": [
                { "type": "tool_result", "tool_use_id": "1", "content": "main.rs" },
            ] },
        ] })
    };
    let path = site.path("transcripts.jsonl");
    fs::write(&path, format!("{}\n{}\n", transcript("Fix the build."), transcript("Add a test.")))
        .unwrap();

    // The replay must work whatever the server calls its model.
    let server = site.up(&["--served-name", "any-name"]).await;
    let url = format!("http://{}", server.http);
    let mut replay = vec!["bench", "replay", path.to_str().unwrap(), "--url", &url];
    replay.extend(["--sessions", "2", "--turns", "2", "--concurrency", "2", "--max-tokens", "2"]);
    let first = &json_lines(&replay, "").await[0];
    assert_eq!((count(first, "requests"), count(first, "output_tokens")), (4, 8));
    assert!((1..count(first, "prompt_tokens") - 4).contains(&count(first, "cached_tokens")));

    let second = &json_lines(&replay, "").await[0];
    assert_eq!(count(second, "cached_tokens"), count(first, "prompt_tokens") - 4);
    server.kill().await;
}

#[tokio::test]
async fn bench_index_reports_every_case() {
    let report =
        &json_lines(&["bench", "index", "--workers", "3", "--blocks", "9000"], "").await[0];
    assert!(count(report, "workers") == 3 && count(report, "blocks") >= 9000);
    assert_eq!(report["matches"].as_array().unwrap().len(), 6);
    let percentile = |name| report["placement_beside_events"][name].as_f64().unwrap();
    assert!(percentile("p50_us") <= percentile("p99_us"));
}
