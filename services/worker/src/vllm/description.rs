//! What a vLLM server says of itself, and whether a worker can serve with it.
//!
//! Each refusal names the flag of `vllm serve` that mends it.

use std::{net::SocketAddr, num::NonZeroU16};

use hearth_kvstore::{BLOCK_TOKENS, KeyRoot, transfer::MAX_BLOCK_BYTES};
use serde::Deserialize;

/// The version of what the worker and the connector tell each other.
const VERSION: u32 = 1;
const EVENT_FLAG: &str = r#"--kv-events-config '{"enable_kv_cache_events":true,"endpoint":"tcp://127.0.0.1:5557","replay_endpoint":"tcp://127.0.0.1:5558"}'"#;

/// A vLLM server's description, as Hearth's connector sends it.
#[derive(Deserialize)]
pub struct Answer {
    version: u32,
    key_root: String,
    block_tokens: usize,
    layer_groups: usize,
    shards: NonZeroU16,
    /// 0 if the shards differ.
    shard_bytes: usize,
    window_tokens: usize,
    capacity_tokens: usize,
    chunk_tokens: usize,
    data_parallel: usize,
    priorities: bool,
    grammar_backend: String,
    events: Option<String>,
    replay: Option<String>,
}

/// A server that a worker can use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// The key root of its weights, number format, layout and shards.
    pub key_root: KeyRoot,
    /// The most tokens in a prompt and its reply.
    pub window_tokens: usize,
    /// How many devices hold a part of each block.
    pub shards: u16,
    /// The size of each such part.
    pub shard_bytes: usize,
    pub(super) capacity_tokens: usize,
    pub(super) chunk_tokens: usize,
    pub(super) has_priorities: bool,
    pub(super) has_guidance: bool,
    pub(super) events: SocketAddr,
    pub(super) replay: SocketAddr,
}

impl Answer {
    pub fn check(self) -> Result<Description, String> {
        let Self { block_tokens, shard_bytes, capacity_tokens, .. } = self;
        if self.version != VERSION {
            return Err("its hearthkv is of another version than this worker".into());
        }
        if self.layer_groups > 1 {
            return Err("its layers keep KV in several groups: \
                start it with --disable-hybrid-kv-cache-manager"
                .into());
        }
        if block_tokens != BLOCK_TOKENS {
            return Err(format!(
                "its blocks hold {block_tokens} tokens: start it with --block-size {BLOCK_TOKENS}"
            ));
        }
        if shard_bytes == 0 {
            return Err("its devices hold unequal parts of a block: \
                choose a --pipeline-parallel-size that divides the layers"
                .into());
        }
        if shard_bytes > MAX_BLOCK_BYTES {
            return Err(format!("a pool cannot move its blocks of {shard_bytes} bytes"));
        }
        if self.data_parallel > 1 {
            return Err("it has several engines: \
                run a vLLM and a worker for each, without --data-parallel-size"
                .into());
        }
        let root = blake3::Hash::from_hex(self.key_root);
        Ok(Description {
            key_root: KeyRoot::from_bytes(root.map_err(|_| "it has no key root")?.into()),
            window_tokens: self.window_tokens.min(capacity_tokens),
            shards: self.shards.get(),
            shard_bytes,
            capacity_tokens,
            chunk_tokens: self.chunk_tokens,
            has_priorities: self.priorities,
            has_guidance: self.grammar_backend == "guidance",
            events: loopback(self.events)?,
            replay: loopback(self.replay)?,
        })
    }
}

impl Description {
    /// Whether a worker that registered for `self` can go on with `other`. The room that vLLM finds
    /// for KV differs a little from one start to the next, and is only a hint.
    pub(super) fn is_continued_by(&self, other: &Self) -> bool {
        *self == Self { capacity_tokens: self.capacity_tokens, ..other.clone() }
    }
}

/// Events hold the tokens of every prompt, and their sockets ask for no credentials.
fn loopback(endpoint: Option<String>) -> Result<SocketAddr, String> {
    let address = endpoint.and_then(|endpoint| endpoint.strip_prefix("tcp://")?.parse().ok());
    let is_private = |address: &SocketAddr| address.is_ipv4() && address.ip().is_loopback();
    address.filter(is_private).ok_or_else(|| {
        format!("it does not publish and replay KV events on loopback: start it with {EVENT_FLAG}")
    })
}
