//! What a worker tells schedulers about its work: the engine's own figures, the decodes that are
//! waiting for a hand-off, and which attempts those figures include.

use std::{collections::VecDeque, sync::Arc};

use hearth_engine::Rates;
use hearth_kvstore::Pool;
use hearth_proto::v1::{WorkerLoad, WorkerRates};
use tokio::sync::watch;

use crate::{Compute, exchange::Exchange};

/// A scheduler that misses an attempt counts it twice for a moment.
const KEPT_ATTEMPTS: usize = 1024;

#[derive(Clone)]
pub struct Load {
    engine: Option<Compute>,
    pool: Pool,
    exchange: Option<Exchange>,
    jobs: Arc<watch::Sender<Jobs>>,
}

#[derive(Default)]
struct Jobs {
    /// The latest of the `accepted` attempts.
    attempts: VecDeque<String>,
    accepted: u64,
    awaiting: usize,
    awaiting_tokens: usize,
}

/// A job in the engine. Its end is news to schedulers.
pub struct Running(Arc<watch::Sender<Jobs>>);

/// A decode that the engine does not know of yet. It is counted until this is dropped.
pub struct Awaiting {
    jobs: Arc<watch::Sender<Jobs>>,
    tokens: usize,
}

/// One scheduler's series of reports.
pub struct Reports {
    load: Load,
    jobs: watch::Receiver<Jobs>,
    reported_attempts: u64,
}

impl Load {
    pub fn new(engine: Option<Compute>, pool: Pool, exchange: Option<Exchange>) -> Self {
        Self { engine, pool, exchange, jobs: Arc::default() }
    }

    /// Notes an attempt that has been submitted to the engine.
    pub fn running(&self, attempt_id: &str) -> Running {
        self.jobs.send_modify(|jobs| jobs.accept(attempt_id));
        Running(Arc::clone(&self.jobs))
    }

    /// Notes an attempt whose prompt another worker is computing.
    pub fn awaiting(&self, attempt_id: &str, tokens: usize) -> Awaiting {
        self.jobs.send_modify(|jobs| {
            jobs.accept(attempt_id);
            jobs.awaiting += 1;
            jobs.awaiting_tokens += tokens;
        });
        Awaiting { jobs: Arc::clone(&self.jobs), tokens }
    }

    /// `None` for a store.
    pub fn rates(&self) -> Option<WorkerRates> {
        self.engine.as_ref().map(|engine| self.with_peer_rate(engine.load().rates))
    }

    pub fn computed_tokens(&self) -> u64 {
        self.engine.as_ref().map_or(0, |engine| engine.load().computed_tokens)
    }

    fn with_peer_rate(&self, rates: Rates) -> WorkerRates {
        let Rates { step, token, pair, context, dram_token, nvme_token } = rates;
        let peer_token = self.exchange.as_ref().map_or(0.0, Exchange::token_seconds);
        WorkerRates { step, token, pair, context, dram_token, nvme_token, peer_token }
    }

    pub fn reports(&self) -> Reports {
        let jobs = self.jobs.subscribe();
        let reported_attempts = jobs.borrow().accepted;
        Reports { load: self.clone(), jobs, reported_attempts }
    }
}

impl Jobs {
    fn accept(&mut self, attempt_id: &str) {
        if self.attempts.len() == KEPT_ATTEMPTS {
            self.attempts.pop_front();
        }
        self.attempts.push_back(attempt_id.to_owned());
        self.accepted += 1;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.send_modify(|_| ());
    }
}

impl Drop for Awaiting {
    fn drop(&mut self) {
        self.jobs.send_modify(|jobs| {
            jobs.awaiting -= 1;
            jobs.awaiting_tokens -= self.tokens;
        });
    }
}

impl Reports {
    /// Waits until a job has begun or ended since the last report.
    pub async fn changed(&mut self) {
        // `load` holds the sender, so this cannot fail.
        let _ = self.jobs.changed().await;
    }

    pub fn next(&mut self) -> WorkerLoad {
        // Attempts are read first, so that the engine's figures include every one that is listed.
        let (accepted_attempts, awaiting, awaiting_tokens) = {
            let jobs = self.jobs.borrow_and_update();
            let new = (jobs.accepted - self.reported_attempts) as usize;
            self.reported_attempts = jobs.accepted;
            let attempts = jobs.attempts.iter().rev().take(new).cloned().collect();
            (attempts, jobs.awaiting, jobs.awaiting_tokens)
        };
        let Some(engine) = &self.load.engine else { return WorkerLoad::default() };
        let load = engine.load();
        WorkerLoad {
            prefills: load.prefills as u32,
            decodes: (load.decodes + awaiting) as u32,
            backlog_seconds: load.backlog_seconds,
            decode_context_tokens: (load.decode_context_tokens + awaiting_tokens) as u64,
            capacity_tokens: load.capacity_tokens as u64,
            committed_tokens: (load.committed_tokens + awaiting_tokens) as u64,
            chunk_tokens: engine.chunk_tokens() as u32,
            rates: Some(self.load.with_peer_rate(load.rates)),
            accepted_attempts,
            pool_fill: fill(&self.load.pool),
        }
    }
}

fn fill(pool: &Pool) -> f32 {
    let largest = pool.usage().into_iter().max_by_key(|tier| tier.capacity_bytes);
    largest.map_or(0.0, |tier| tier.used_bytes as f32 / tier.capacity_bytes.max(1) as f32)
}
