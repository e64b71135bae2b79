//! Each stated limit, from just inside and just outside, with the process under a cap on its memory
//! and on its CPU time. Passing either kills it. `make limits-test` also runs the heavy ones.

mod commands;
mod http;
mod intake;
mod sessions;

use std::process::Stdio;

use serde_json::json;
use tokio::process::Command;

use crate::{
    grpc::{Client, turn},
    http::{body_of, completion},
    server::{Server, Site},
};

/// Of heap and stacks, used or only reserved. The pool is shared memory, and does not count.
const MEMORY_BYTES: u64 = 1536 << 20;
const CPU_SECONDS: u32 = 120;

/// The JSON that has so much of what is limited.
type Fields = fn(usize) -> serde_json::Value;

fn capped(command: &Command) -> Command {
    let (inner, mut outer) = (command.as_std(), Command::new("prlimit"));
    outer.args([format!("--data={MEMORY_BYTES}"), format!("--cpu={CPU_SECONDS}")]);
    outer.arg(inner.get_program()).args(inner.get_args()).kill_on_drop(true);
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => outer.env(name, value),
            None => outer.env_remove(name),
        };
    }
    outer.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    outer
}

/// A simulated engine that takes no time, with room for its whole window.
async fn serve(site: &Site, window_tokens: usize, flags: &[&str]) -> Server {
    let sim = format!("cost=0,window={window_tokens}");
    let mut command = site.up_command(&["--engine", "sim", "--sim", &sim]);
    command.env("HEARTH_NVME", "0");
    command.args(flags).env("HEARTH_DRAM", (window_tokens * 160).max(8 << 20).to_string());
    Server::start(capped(&command)).await
}

/// Fails unless `most` works, and one more is refused with these `words`.
async fn both_sides(
    words: &str,
    most: usize,
    mut attempt: impl AsyncFnMut(usize) -> Result<(), String>,
) {
    assert_eq!(attempt(most).await, Ok(()), "just inside {words:?}");
    let refusal = attempt(most + 1).await.expect_err(words);
    assert!(refusal.contains(words) && refusal.len() < 4096, "{words:?} is not in {refusal:.500}");
}

/// An object that is nested this deep.
fn nested(depth: usize) -> String {
    format!("{}0{}", r#"{"a":"#.repeat(depth), "}".repeat(depth))
}

#[tokio::test]
async fn small_requests() {
    const WINDOW_TOKENS: usize = 2048;
    let site = Site::shared().await;
    let server = serve(&site, WINDOW_TOKENS, &[]).await;
    http::try_small_limits(&server, WINDOW_TOKENS).await;
    let client = Client::new(&server);
    sessions::try_small_limits(&client).await;

    client.create("pinned", &"Be brief. ".repeat(20)).await.unwrap();
    client.send(turn("pinned", "1", "Hello.", 1)).await.unwrap();
    both_sides("24 hours at most", 24 * 3600, async |seconds| {
        let time = format!("{seconds}s");
        commands::run(&["pin", "pinned", "--for", &time, "--endpoint", &server.grpc]).await
    })
    .await;

    // An operator knows a session by its whole key, or not at all.
    both_sides("1 to 256 bytes", 256, async |bytes| {
        let key = "k".repeat(bytes - 1) + "\t";
        let fields = json!({ "prompt_cache_key": key, "max_tokens": 1 });
        body_of(completion(&server, &"Hello. ".repeat(40), fields), 200).await;
        commands::run(&["pin", &key, "--endpoint", &server.grpc]).await
    })
    .await;
    server.stop().await;
}
