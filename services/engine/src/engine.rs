//! The two threads that drive the state machines.
//!
//! One admits sequences and restores their prefixes, which may read from disk. The other steps
//! the batch, and so never waits for a read. Both end when the last [`Engine`] handle is dropped.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use hearth_kvstore::{BLOCK_TOKENS, KeyRoot, Pool, Token};
use parking_lot::{Condvar, Mutex};
use tokio::sync::mpsc::{Receiver, channel};

use crate::{
    admission::{Admission, MOST_RUNNING, SPARE_BLOCKS},
    batcher::Batcher,
    model::Model,
    request::{Event, Refusal, Request, Stage},
    sequence::Sequence,
};

/// Anyone may free blocks in the pool, so a queue that is short of room looks again this often.
const ROOM_RECHECK: Duration = Duration::from_millis(10);

/// A handle to a running engine. Workers in one process share one, and so share its batches.
#[derive(Clone)]
pub struct Engine(Arc<Handle>);

struct Handle(Arc<Shared>);

struct Shared {
    model: Model,
    pool: Pool,
    /// `None` once the engine has stopped.
    admission: Mutex<Option<Admission>>,
    changed: Condvar,
}

impl Engine {
    /// Starts serving `model` from `pool`, whose blocks must be of the model's size.
    pub fn start(model: Model, pool: Pool) -> io::Result<Self> {
        let admission = Mutex::new(Some(Admission::default()));
        let shared = Arc::new(Shared { model, pool, admission, changed: Condvar::new() });
        let (restored, ready) = mpsc::sync_channel(MOST_RUNNING);
        // If either thread ends, by a panic too, its handle stops the other and fails what waits.
        let (restorer, computer) = (Handle(Arc::clone(&shared)), Handle(Arc::clone(&shared)));
        let engine = Self(Arc::new(Handle(shared)));
        thread::Builder::new().name("restore".into()).spawn(move || restorer.restore(&restored))?;
        thread::Builder::new().name("compute".into()).spawn(move || computer.compute(&ready))?;
        Ok(engine)
    }

    /// The pool that it reads and writes.
    pub fn pool(&self) -> &Pool {
        &self.0.0.pool
    }

    /// The root of every block key that it uses.
    pub fn key_root(&self) -> KeyRoot {
        self.0.0.model.key_root()
    }

    /// Refuses a new request as [`Self::submit`] would, before a prefill is spent on it elsewhere.
    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        self.0.0.room_for_reply(request)?;
        let is_full = self.0.0.admission.lock().as_ref().is_some_and(Admission::is_full);
        if is_full { Err(Refusal::Busy) } else { Ok(()) }
    }

    /// Queues one stage of a request. Dropping the receiver cancels it, and keeps its KV as cache.
    pub fn submit(&self, mut request: Request, stage: Stage) -> Result<Receiver<Event>, Refusal> {
        let shared = &self.0.0;
        request.max_tokens = request.max_tokens.min(shared.room_for_reply(&request)?);
        if let Stage::Decode { first_token, .. } = stage {
            first_token.map_or(Ok(()), |token| shared.check_token(token))?;
        }
        let (events, receiver) = channel(request.max_tokens + 2);
        let resuming = matches!(stage, Stage::Decode { .. });
        let sequence = Sequence::new(request, stage, self.key_root(), events);
        if let (Some(sequence), Some(admission)) = (sequence, shared.admission.lock().as_mut()) {
            if resuming {
                admission.push_resuming(sequence);
            } else if admission.is_full() {
                return Err(Refusal::Busy);
            } else {
                admission.push_new(sequence);
            }
        }
        shared.changed.notify_one();
        Ok(receiver)
    }
}

impl Shared {
    /// Checks a request, and returns the most tokens that can follow its prompt.
    fn room_for_reply(&self, request: &Request) -> Result<usize, Refusal> {
        request.sampling.check().map_err(Refusal::Invalid)?;
        let tokens = request.prompt.len();
        let Some(&highest) = request.prompt.iter().max() else {
            return Err(Refusal::Invalid("the prompt is empty".to_owned()));
        };
        self.check_token(highest)?;
        let pool_tokens = self.pool.capacity_blocks().saturating_sub(SPARE_BLOCKS) * BLOCK_TOKENS;
        let (limit, bound) = (self.model.window_tokens(), "the model's window")
            .min((pool_tokens, "the worker's --dram"));
        let most = limit.saturating_sub(request.max_tokens.min(1));
        if tokens > most {
            return Err(Refusal::TooLong { tokens, most, bound });
        }
        Ok(limit - tokens)
    }

    fn check_token(&self, token: Token) -> Result<(), Refusal> {
        if token as usize >= self.model.vocabulary() {
            return Err(Refusal::Invalid(format!("the model has no token {token}")));
        }
        Ok(())
    }

    /// Waits for a sequence that fits. Returns `None` once the engine has stopped.
    fn next_admitted(&self) -> Option<Sequence> {
        let mut guard = self.admission.lock();
        loop {
            let admission = guard.as_mut()?;
            if let Some(sequence) = admission.admit(&self.pool) {
                return Some(sequence);
            }
            if admission.is_empty() {
                self.changed.wait(&mut guard);
            } else {
                self.changed.wait_for(&mut guard, ROOM_RECHECK);
            }
        }
    }
}

impl Handle {
    fn restore(self, restored: &mpsc::SyncSender<Sequence>) {
        let pool = &self.0.pool;
        while let Some(mut sequence) = self.0.next_admitted() {
            let prefix = sequence.look_up(|chain, tokens| pool.lookup(chain, tokens));
            sequence.leased.clear();
            sequence.adopt(pool, prefix);
            if restored.send(sequence).is_err() {
                return;
            }
        }
    }

    fn compute(self, ready: &mpsc::Receiver<Sequence>) {
        let mut batcher = Batcher::new(self.0.pool.clone());
        while let Ok(first) = ready.recv() {
            batcher.add(first);
            while !batcher.is_empty() {
                ready.try_iter().for_each(|sequence| batcher.add(sequence));
                let preempted = batcher.step(&self.0.model);
                if !preempted.is_empty() {
                    if let Some(admission) = self.0.admission.lock().as_mut() {
                        preempted
                            .into_iter()
                            .for_each(|sequence| admission.push_resuming(sequence));
                    }
                    self.0.changed.notify_one();
                }
            }
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        *self.0.admission.lock() = None;
        self.0.changed.notify_one();
    }
}
