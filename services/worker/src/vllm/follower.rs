//! Follows one run of vLLM after another: its health, its events and its return.
//!
//! Nothing that is known of one run is believed of the next.

use std::time::Duration;

use hearth_engine::until_hung;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Shared, State, Vllm,
    api::{Api, ProbeError, Sample},
    description::Description,
    events::Event,
    feed::{Feed, News},
};

/// Far less than vLLM takes to start, so that no restart goes unseen.
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Follower {
    pub vllm: Vllm,
    pub feed: Feed,
    pub sample: Sample,
    pub stall_timeout: Duration,
}

/// Fails only for a server that answers and cannot be used.
pub async fn wait_for(api: &Api, sample: &Sample) -> Result<Description, String> {
    let mut has_told = false;
    loop {
        match api.describe(sample).await {
            Ok(description) => return Ok(description),
            Err(ProbeError::Unfit(cause)) => return Err(cause),
            Err(ProbeError::Absent(cause)) if !has_told => {
                tracing::info!(cause, "waiting for vLLM");
                has_told = true;
            }
            Err(ProbeError::Absent(_)) => {}
        }
        sleep(HEALTH_INTERVAL).await;
    }
}

impl Follower {
    /// Opens a run to jobs, once the feed knows where it stands.
    pub async fn begin(&mut self) -> CancellationToken {
        self.feed.rewind();
        self.feed.catch_up(&|_| ()).await;
        let alive = CancellationToken::new();
        self.vllm.0.state.send_replace(State::Up(alive.clone()));
        alive
    }

    pub async fn run(mut self, mut alive: CancellationToken) {
        let (Vllm(shared), sample) = (self.vllm.clone(), self.sample.clone());
        let cause = loop {
            let cause = tokio::select! {
                cause = until_unwell(&shared.api) => cause,
                cause = until_stuck(&shared, &sample, self.stall_timeout) => cause,
                cause = self.until_restarted(&shared) => cause,
            };
            tracing::warn!(cause, "lost vLLM");
            shared.state.send_replace(State::Away);
            alive.cancel();
            shared.resident.lock().forget();

            match wait_for(&shared.api, &sample).await {
                Ok(again) if shared.description.is_continued_by(&again) => {}
                Ok(_) => break "it has other weights or settings".to_owned(),
                Err(cause) => break cause,
            }
            alive = self.begin().await;
            tracing::info!("vLLM is back");
        };
        shared.state.send_replace(State::Replaced(cause));
    }

    async fn until_restarted(&mut self, shared: &Shared) -> String {
        let hear = |news| hear(shared, news);
        loop {
            tokio::select! {
                batch = self.feed.receive() => {
                    if self.feed.take(batch, hear).await.is_err() {
                        return "its events start over".to_owned();
                    }
                }
                () = shared.overdue.notified() => self.feed.catch_up(&hear).await,
            }
        }
    }
}

async fn until_unwell(api: &Api) -> String {
    loop {
        sleep(HEALTH_INTERVAL).await;
        if let Err(status) = api.health().await {
            return status.message().to_owned();
        }
    }
}

/// vLLM passes `/health` with an engine that is stuck. Its silence may also be that of a client which
/// does not read, so it gets the chance to write one token.
async fn until_stuck(shared: &Shared, sample: &Sample, patience: Duration) -> String {
    loop {
        let cause = until_hung(patience, || shared.timing.load()).await;
        if !matches!(timeout(patience, shared.api.describe(sample)).await, Ok(Ok(_))) {
            return cause;
        }
    }
}

fn hear(shared: &Shared, news: News) {
    match news {
        News::Event(Event::BlockStored(stored)) => shared.resident.lock().store(&stored),
        News::Event(Event::BlockRemoved(removed)) => {
            shared.resident.lock().remove(&removed.block_hashes);
        }
        News::Event(Event::AllBlocksCleared {}) => shared.resident.lock().clear(),
        News::Event(Event::HearthScheduled(counts)) => {
            if let Some(waiting) = shared.uncounted.lock().remove(&counts.attempt) {
                let _ = waiting.send(counts);
            }
        }
        News::Loss => {
            tracing::warn!("lost some of vLLM's KV events; its cache will refill from the pool");
            shared.resident.lock().forget();
        }
    }
}
