//! Sessions that outgrow the window, on whole servers.

use hearth_proto::v1;
use serde_json::Value;

use crate::{
    grpc::{Client, SYSTEM_PROMPT, turn},
    server::{MODEL, Site, hearth, output_of},
};

const SIM: [&str; 2] = ["--engine=sim", "--sim=cost=0,window=8192"];

fn notes(number: usize, lines: usize) -> String {
    (0..lines).map(|line| format!("Shelf {number}.{line} holds a box of nails. ")).collect()
}

/// The benchmark itself fails on an overflow, an unreported change of prefix, or a lost message.
#[tokio::test]
async fn a_session_with_results_of_up_to_5_mb_stays_in_its_window_and_is_stored_whole() {
    let _site = Site::shared().await;
    let flags = ["--sim-window=8192", "--turns=60", "--dram=64MiB", "--json", "--model", MODEL];
    let command = hearth(&[&["bench", "compaction", "endless"][..], &flags].concat());
    let report: Value = serde_json::from_str(&output_of(command, "").await).unwrap();
    let rows = report["endless"].as_array().unwrap();
    let count =
        |stage: &str| -> u64 { rows.iter().filter_map(|row| row["stages"][stage].as_u64()).sum() };
    assert!(
        count("budget") >= 15 && count("warm") + count("auto") + count("memory") >= 3,
        "{report}"
    );
    assert_eq!(count("failed"), 0, "{report}");
}

/// A simulated reply follows from every token of its prompt.
#[tokio::test]
async fn chat_and_explain_show_a_compaction_and_its_view_survives_a_kill() {
    let site = Site::shared().await;
    let config = site.path("hearth.toml");
    std::fs::write(&config, "[compaction]\nauto_tokens = 3000\nprewarm = false\n").unwrap();
    let flags = [&SIM[..], &["--config", config.to_str().unwrap()]].concat();
    let server = site.up(&flags).await;
    let lines: String = (0..5).map(|number| notes(number, 60) + "\n").collect();
    let chat =
        hearth(&["chat", "--json", "--session=s", "--max-tokens=8", "--endpoint", &server.grpc]);
    let turns = output_of(chat, &lines).await;
    let turns: Vec<Value> = turns.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let compacted =
        turns.iter().position(|turn| turn["compactions"][0]["stage"] == "auto").unwrap();
    assert_eq!(turns[compacted]["window"]["compact_at_tokens"], 3000);
    let explained = output_of(hearth(&["explain", "s", "--endpoint", &server.grpc]), "").await;
    assert!(
        explained.contains(&format!("Turn {} was compacted from", compacted + 1)),
        "{explained}"
    );

    let client = Client::new(&server);
    let fork =
        v1::ForkSessionRequest { parent_id: "s".into(), session_id: "f".into(), ttl_seconds: None };
    client.service().fork_session(fork).await.unwrap();
    let before = client.send(turn("f", "next", "And now?", 8)).await.unwrap();
    server.kill().await;
    let server = site.up(&flags).await;
    let after = Client::new(&server).send(turn("s", "next", "And now?", 8)).await.unwrap();
    assert_eq!(
        (after.bits(), after.usage().prompt_tokens),
        (before.bits(), before.usage().prompt_tokens)
    );
}

#[tokio::test]
async fn the_real_model_writes_a_summary_whose_kv_is_ready_for_the_next_turn() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let client = Client::new(&server);
    let session_id = client.create("s", SYSTEM_PROMPT).await.unwrap();
    let mut request = turn("s", "1", "What is on the shelves?", 4);
    let (role, text) = (v1::Role::Tool.into(), notes(1, 40));
    request.messages.push(v1::ChatMessage { role, text, parts: Vec::new() });
    client.send(request).await.unwrap();

    let request = v1::CompactSessionRequest { session_id, ..Default::default() };
    let step =
        client.service().compact_session(request).await.unwrap().into_inner().compaction.unwrap();
    assert!(
        step.failure.is_empty() && step.summary.contains("What is on the shelves?"),
        "{step:?}"
    );
    server.logged("prewarmed a session's next view").await;
    let reply = client.send(turn("s", "2", "Go on.", 1)).await.unwrap();
    let v1::PromptUsage { prompt_tokens, cached_tokens, .. } = *reply.usage();
    assert!(prompt_tokens < step.tokens_before && prompt_tokens - cached_tokens < 16, "{reply:?}");
}
