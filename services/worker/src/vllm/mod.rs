//! A vLLM server as a worker's engine.
//!
//! The worker sends it token ids over HTTP (`api`, `run`). Hearth's connector, inside vLLM, reads and
//! writes the worker's pool under the gateway's own block ids, so everything that is built on the
//! pool works unchanged. What vLLM holds by itself is followed through its KV events (`feed`,
//! `resident`) and shown as the tier HBM.
//!
//! The worker outlives vLLM, and its pool does too. While vLLM is away, jobs fail retryably.

mod api;
mod chunk;
mod description;
mod events;
mod feed;
mod follower;
#[cfg(test)]
mod fuzz;
mod job;
mod resident;
mod run;
mod saving;
mod service;
mod timing;

use std::{collections::HashMap, sync::Arc, time::Duration};

use hearth_context::Renderer;
use hearth_kvstore::{BLOCK_TOKENS, BlockEvent, BlockId, Tier, TierUsage};
use parking_lot::Mutex;
use reqwest::Url;
use tokio::sync::{Notify, broadcast, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub use self::description::Description;
pub(crate) use self::service::Service;
use self::{
    api::{Api, Sample},
    events::Scheduled,
    feed::Feed,
    follower::Follower,
    resident::Resident,
    timing::Timing,
};

/// Tokenizers of different models disagree on it.
const SAMPLE: &str = "Hearth keeps 4096 tokens warm.";

/// A vLLM server on this machine. Clones share it.
#[derive(Clone)]
pub struct Vllm(Arc<Shared>);

struct Shared {
    api: Api,
    description: Description,
    state: watch::Sender<State>,
    resident: Mutex<Resident>,
    timing: Timing,
    /// The requests whose counts have not come yet, by the name that vLLM was given.
    uncounted: Mutex<HashMap<String, oneshot::Sender<Scheduled>>>,
    /// Told when counts are late, which only a lost batch explains.
    overdue: Notify,
}

enum State {
    /// The token is cancelled when this run of vLLM ends.
    Up(CancellationToken),
    Away,
    /// It came back as a server that this worker did not register for.
    Replaced(String),
}

/// Why a worker cannot serve with a vLLM.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the vLLM at {url}: {cause}")]
pub struct Unfit {
    url: String,
    cause: String,
}

impl Vllm {
    /// Waits for the server at `url`, however long it takes to load, and follows it from then on.
    pub async fn attach(
        url: &Url,
        renderer: &Renderer,
        stall_timeout: Duration,
    ) -> Result<Self, Unfit> {
        let unfit = |cause: String| Unfit { url: url.to_string(), cause };
        let api = Api::new(url.clone()).map_err(|error| unfit(error.to_string()))?;
        let mut sample = Sample { text: SAMPLE, tokens: Vec::new() };
        renderer.append(&mut sample.tokens, SAMPLE).map_err(|error| unfit(error.to_string()))?;

        let description = follower::wait_for(&api, &sample).await.map_err(unfit)?;
        let Description { events, replay, .. } = description;
        let feed = Feed::bind(events, replay).await;
        let feed =
            feed.map_err(|error| unfit(format!("cannot listen for events on {events}: {error}")))?;
        let vllm = Self(Arc::new(Shared {
            api,
            state: watch::Sender::new(State::Away),
            resident: Mutex::new(Resident::new(description.key_root)),
            timing: Timing::new(&description),
            uncounted: Mutex::default(),
            overdue: Notify::new(),
            description,
        }));
        let mut follower = Follower { vllm: vllm.clone(), feed, sample, stall_timeout };
        let alive = follower.begin().await;
        tokio::spawn(follower.run(alive));
        Ok(vllm)
    }

    /// What it serves.
    pub fn description(&self) -> &Description {
        &self.0.description
    }

    /// Returns, with the cause, once it has come back as another model or with other settings.
    pub async fn replaced(&self) -> String {
        let mut states = self.0.state.subscribe();
        loop {
            if let State::Replaced(cause) = &*states.borrow_and_update() {
                return cause.clone();
            }
            // `self` holds the sender, so this cannot fail.
            let _ = states.changed().await;
        }
    }

    /// Is cancelled when the present run of vLLM ends.
    pub(crate) fn alive(&self) -> Result<CancellationToken, Status> {
        match &*self.0.state.borrow() {
            State::Up(alive) => Ok(alive.clone()),
            State::Away | State::Replaced(_) => Err(away()),
        }
    }

    pub(crate) fn load(&self) -> hearth_engine::Load {
        self.0.timing.load()
    }

    pub(crate) fn chunk_tokens(&self) -> usize {
        self.description().chunk_tokens
    }

    /// Whether its own cache has the block.
    pub(crate) fn holds(&self, id: &BlockId) -> bool {
        self.0.resident.lock().holds(id)
    }

    /// Makes all of its own cache unreachable, since it cannot be told to drop single blocks.
    pub(crate) fn forget(&self) {
        self.0.resident.lock().forget();
    }

    /// The blocks in its own cache, and every change from then on.
    pub(crate) fn watch(&self) -> (Vec<BlockEvent>, broadcast::Receiver<BlockEvent>) {
        self.0.resident.lock().watch()
    }

    /// The use of vLLM's own cache.
    pub(crate) fn usage(&self) -> TierUsage {
        let Description { shards, shard_bytes, capacity_tokens, .. } = *self.description();
        let bytes = |blocks: usize| {
            blocks.min(capacity_tokens / BLOCK_TOKENS) as u64
                * u64::from(shards)
                * shard_bytes as u64
        };
        let pinned_bytes = bytes(self.load().committed_tokens / BLOCK_TOKENS);
        TierUsage {
            tier: Tier::Hbm,
            capacity_bytes: bytes(usize::MAX),
            used_bytes: bytes(self.0.resident.lock().block_count()).max(pinned_bytes),
            pinned_bytes,
        }
    }
}

fn away() -> Status {
    Status::unavailable("the worker's vLLM is not running")
}
