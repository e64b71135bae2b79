//! The three threads that drive the state machines.
//!
//! One admits sequences, one restores the prefixes that must be read from disk, and one steps the
//! batch. So a read delays only its own request and the reads behind it. Dropping the last
//! [`Engine`] handle ends them and waits, so that none is closing the pool while the process exits.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use hearth_kvstore::{BLOCK_TOKENS, KeyRoot, Pool, Token};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{
    mpsc::{Receiver, channel},
    watch,
};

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
pub struct Engine {
    shared: Arc<Shared>,
    _threads: Arc<Threads>,
}

/// Dropping it stops the engine and waits for its threads.
struct Threads {
    shared: Arc<Shared>,
    running: Vec<JoinHandle<()>>,
}

struct Shared {
    model: Model,
    pool: Pool,
    /// `None` once the engine has stopped.
    admission: Mutex<Option<Admission>>,
    changed: Condvar,
    stopped: watch::Sender<bool>,
}

impl Engine {
    /// Starts serving `model` from `pool`, whose blocks must be of the model's size.
    pub fn start(model: Model, pool: Pool) -> io::Result<Self> {
        let admission = Mutex::new(Some(Admission::default()));
        let (changed, stopped) = (Condvar::new(), watch::Sender::new(false));
        let shared = Arc::new(Shared { model, pool, admission, changed, stopped });
        let mut threads = Threads { shared: Arc::clone(&shared), running: Vec::new() };
        let (to_batch, ready) = mpsc::sync_channel(MOST_RUNNING);
        let (to_restore, on_disk) = mpsc::sync_channel(MOST_RUNNING);
        let restored = to_batch.clone();
        threads.spawn("admit", move |shared| shared.admit(&to_restore, &to_batch))?;
        threads.spawn("restore", move |shared| shared.restore(&on_disk, &restored))?;
        threads.spawn("compute", move |shared| shared.compute(&ready))?;
        Ok(Self { shared, _threads: Arc::new(threads) })
    }

    /// Waits until one of its threads has failed, after which it serves nothing.
    pub async fn failed(&self) {
        // The sender lives as long as `self`, so this ends only on `true`.
        let _ = self.shared.stopped.subscribe().wait_for(|&stopped| stopped).await;
    }

    /// The pool that it reads and writes.
    pub fn pool(&self) -> &Pool {
        &self.shared.pool
    }

    /// The root of every block key that it uses.
    pub fn key_root(&self) -> KeyRoot {
        self.shared.model.key_root()
    }

    /// Refuses a new request as [`Self::submit`] would, before a prefill is spent on it elsewhere.
    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        self.shared.room_for_reply(request)?;
        let is_full = self.shared.admission.lock().as_ref().is_some_and(Admission::is_full);
        if is_full { Err(Refusal::Busy) } else { Ok(()) }
    }

    /// Queues one stage of a request. Dropping the receiver cancels it, and keeps its KV as cache.
    pub fn submit(&self, mut request: Request, stage: Stage) -> Result<Receiver<Event>, Refusal> {
        let shared = &self.shared;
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

    fn admit(
        &self,
        to_restore: &mpsc::SyncSender<Sequence>,
        to_batch: &mpsc::SyncSender<Sequence>,
    ) {
        while let Some(mut sequence) = self.next_admitted() {
            let sent = if sequence.look_up(|chain, tokens| self.pool.would_read(chain, tokens)) {
                to_restore.send(sequence)
            } else {
                sequence.adopt(&self.pool, Pool::lookup_resident);
                to_batch.send(sequence)
            };
            if sent.is_err() {
                return;
            }
        }
    }

    fn restore(&self, on_disk: &mpsc::Receiver<Sequence>, to_batch: &mpsc::SyncSender<Sequence>) {
        for mut sequence in on_disk {
            sequence.adopt(&self.pool, Pool::lookup);
            if to_batch.send(sequence).is_err() {
                return;
            }
        }
    }

    fn compute(&self, ready: &mpsc::Receiver<Sequence>) {
        let mut batcher = Batcher::new(self.pool.clone());
        for first in ready {
            batcher.add(first);
            while !batcher.is_empty() && !*self.stopped.borrow() {
                ready.try_iter().for_each(|sequence| batcher.add(sequence));
                for preempted in batcher.step(&self.model) {
                    if let Some(admission) = self.admission.lock().as_mut() {
                        admission.push_resuming(preempted);
                    }
                    self.changed.notify_one();
                }
            }
        }
    }

    /// Fails every waiting request, and lets the threads end.
    fn stop(&self) {
        self.stopped.send_replace(true);
        *self.admission.lock() = None;
        self.changed.notify_one();
    }
}

impl Threads {
    /// However the thread ends, it stops the others.
    fn spawn(&mut self, name: &str, run: impl FnOnce(&Shared) + Send + 'static) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        let thread = thread::Builder::new().name(name.to_owned()).spawn(move || {
            // A panic has been printed by now.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| run(&shared)));
            shared.stop();
        })?;
        self.running.push(thread);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.stop();
        self.running.drain(..).for_each(|thread| drop(thread.join()));
    }
}
