//! What computes a worker's model, as far as the rest of the worker needs to know.

use std::{sync::Arc, time::Duration};

use hearth_context::Renderer;
use hearth_engine::{Engine, Load};
use hearth_kvstore::{KeyRoot, Part};

use crate::Vllm;

/// A worker's engine, with the model's tokenizer for replies that have a grammar.
#[derive(Clone)]
pub enum Compute {
    /// Hearth's own.
    BuiltIn(Engine, Arc<Renderer>),
    /// A server beside the worker. It reaches the pool through the worker's transfer port.
    Vllm(Vllm, Arc<Renderer>),
}

impl Compute {
    /// Returns, with the cause, once the worker cannot go on.
    pub async fn failed(&self, stall_timeout: Duration) -> String {
        match self {
            Self::BuiltIn(engine, _) => tokio::select! {
                () = engine.failed() => "the engine failed".to_owned(),
                cause = engine.hung(stall_timeout) => format!("the engine has hung: {cause}"),
            },
            Self::Vllm(vllm, _) => format!("vLLM has restarted, and {}", vllm.replaced().await),
        }
    }

    pub(crate) fn key_root(&self) -> KeyRoot {
        match self {
            Self::BuiltIn(engine, _) => engine.key_root(),
            Self::Vllm(vllm, _) => vllm.description().key_root,
        }
    }

    pub(crate) fn load(&self) -> Load {
        match self {
            Self::BuiltIn(engine, _) => engine.load(),
            Self::Vllm(vllm, _) => vllm.load(),
        }
    }

    pub(crate) fn chunk_tokens(&self) -> usize {
        match self {
            Self::BuiltIn(engine, _) => engine.spec().chunk_tokens,
            Self::Vllm(vllm, _) => vllm.chunk_tokens(),
        }
    }

    pub(crate) fn vllm(&self) -> Option<&Vllm> {
        if let Self::Vllm(vllm, _) = self { Some(vllm) } else { None }
    }
}

/// The objects that make up each block in the pool. The first has the block's own id.
pub fn parts(compute: Option<&Compute>) -> Arc<[Part]> {
    let shards = compute.and_then(Compute::vllm).map_or(1, |vllm| vllm.description().shards);
    (0..shards).map(|shard| Part { layer_group: 0, shard }).collect()
}
