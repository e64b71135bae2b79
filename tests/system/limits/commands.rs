//! The limits of flags and of traces.

use std::fs;

use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Fields, both_sides, capped, serve};
use crate::server::{PATIENCE, Server, Site, error_of, folder, hearth};

/// The error of a command that fails without a crash.
pub async fn run(arguments: &[&str]) -> Result<(), String> {
    let output = timeout(PATIENCE, capped(&hearth(arguments)).output()).await.unwrap().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(0..=2)), "{}: {log}", output.status);
    if output.status.success() { Ok(()) } else { Err(log) }
}

async fn simulate(what: &str, trace: String, flags: &[&str]) -> Result<(), String> {
    let folder = folder();
    let path = folder.path().join("trace.jsonl");
    fs::write(&path, trace).unwrap();
    run(&[&["simulate", what, path.to_str().unwrap()], flags].concat()).await
}

async fn replay(trace: String) -> Result<(), String> {
    simulate("pool", trace, &["--capacity-tokens", "1k", "--eviction", "lru"]).await
}

fn session(block_tokens: usize, requests: Vec<Value>) -> String {
    json!({ "block_size": block_tokens, "requests": requests }).to_string()
}

fn one_request() -> String {
    session(32, vec![json!({ "t": 0, "out": 1, "hash_ids": [1, 2] })])
}

#[tokio::test]
async fn small_traces_and_simulations() {
    let limits: [(_, _, Fields); _] = [
        (
            "the limit of 67108864",
            1 << 26,
            |tokens| json!({ "t": 0, "in": tokens, "hash_ids": [] }),
        ),
        ("and 4000000000 s", 4_000_000_000, |seconds| json!({ "t": seconds, "hash_ids": [1] })),
        ("do not fill 4 blocks", 3, |count| json!({ "t": 0, "in": 64, "hash_runs": [[1, count]] })),
    ];
    for (words, most, request) in limits {
        both_sides(words, most, async |count| replay(session(32, vec![request(count)])).await)
            .await;
    }
    for (flag, words, most) in [("--load", "64", 64), ("--decode", "at most 1024 workers", 1024)] {
        let attempt = async |count: usize| {
            simulate("cluster", one_request(), &[flag, &count.to_string()]).await
        };
        both_sides(words, most, attempt).await;
    }
}

#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn large_traces() {
    let run_of = |first: usize, count: usize| json!({ "t": 0, "hash_runs": [[first, count]] });
    let prompt = async |count| replay(session(32, vec![run_of(0, count)])).await;
    both_sides("more than 1048576 blocks", 1 << 20, prompt).await;
    let padded =
        async |bytes: usize| replay(one_request() + &" ".repeat(bytes - one_request().len())).await;
    both_sides("more than 256 MiB", 256 << 20, padded).await;

    // From inside, these two take many minutes and 3 GB.
    let longest =
        |count| session(32, (0..count).map(|index| run_of(index << 20, 1 << 20)).collect());
    assert!(replay(longest(4097)).await.unwrap_err().contains("more than 4294967296 blocks"));
    let unlimited = simulate("pool", longest(33), &["--capacity-tokens", "unlimited"]).await;
    assert!(unlimited.unwrap_err().contains("33554432"));
}

#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn flags_of_a_server() {
    let site = Site::shared().await;
    // The simulated engine's blocks have 4 KiB.
    for (words, inside, outside) in [
        ("from 0 to 64", &["--prefill=64", "--decode=64"][..], &["--prefill=65"][..]),
        ("from 1 to 64", &["--decode=1"], &["--decode=65"]),
        ("at least 16384", &["--dram=16384"], &["--dram=16383"]),
    ] {
        serve(&site, 4096, inside).await.stop().await;
        let mut command = site.up_command(&["--engine", "sim"]);
        command.args(outside);
        let refusal = error_of(capped(&command)).await;
        assert!(refusal.contains(words), "{refusal}");
    }

    // With no cap, since the threads of 64 drives reserve more stack than that.
    let drive = |index: usize| format!("--nvme-dir={}", site.path(index.to_string()).display());
    let [mut inside, mut outside] = [(); 2].map(|()| site.up_command(&["--engine", "sim"]));
    inside.args((0..64).map(drive));
    outside.args((0..65).map(drive));
    Server::start(inside).await.stop().await;
    assert!(error_of(outside).await.contains("1 to 64 different folders"));
}
