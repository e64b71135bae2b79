//! Mutants of requests, through a real gateway's ports. Each is refused as the client's mistake, or is
//! answered in full.

mod dialects;
mod sessions;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::rig::Rig;

const WINDOW_TOKENS: usize = 16_384;
const MEMORY_BYTES: usize = 16 << 20;
const REPLY: &str =
    "So.\n<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"é\"}}\n</tool_call>";

/// A gateway whose worker gives every job the same reply. All its tasks run on the caller's thread.
fn serve() -> (Runtime, Rig) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut rig = runtime.block_on(Rig::start_on(TempDir::new().unwrap(), WINDOW_TOKENS));
    let mut calls = std::mem::replace(&mut rig.calls, tokio::sync::mpsc::channel(1).1);
    runtime.spawn(async move {
        while let Some(call) = calls.recv().await {
            call.report_usage(0);
            call.write(&REPLY.as_bytes()[..REPLY.len().min(call.job.max_tokens as usize)]);
            call.finish();
        }
    });
    (runtime, rig)
}

fn schema() -> Value {
    json!({ "type": "object", "properties": { "path": { "type": "string" } }, "required": ["path"] })
}
