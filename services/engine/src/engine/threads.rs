//! The threads that drive the state machines.
//!
//! One admits sequences and one steps the batch. Each slower tier has one that loads prefixes from
//! it, so a read delays only its own request and the reads behind it. However one thread ends, it
//! stops the others.

use std::{
    collections::VecDeque,
    io,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::Ordering,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hearth_kvstore::{BLOCK_TOKENS, Tier};

use super::Shared;
use crate::{
    admission::{Lane, MOST_RUNNING},
    batcher::Batcher,
    runner::Runner,
    sequence::{Active, Sequence},
    store::Store,
};

/// Anyone may free blocks, so a queue that is short of room looks again this often. Looking up a
/// long prompt takes milliseconds, so then it waits longer, and takes a tenth of a core at most.
const ROOM_RECHECK: Range<Duration> = Duration::from_millis(10)..Duration::from_millis(200);
/// A prefix is loaded in pieces of this size, between which a dropped reader is noticed.
const PIECE_BYTES: usize = 512 << 20;

/// Dropping it stops the engine and waits for its threads, so that none is closing the pool while
/// the process exits. A hung one is left behind.
pub(super) struct Threads {
    shared: Arc<Shared>,
    running: Vec<JoinHandle<()>>,
}

impl Threads {
    pub fn start<S: Store>(shared: Arc<Shared>, runner: impl Runner, store: S) -> io::Result<Self> {
        let mut threads = Self { shared, running: Vec::new() };
        let (to_batch, ready) = sync_channel(MOST_RUNNING);
        let mut loaders = Vec::new();
        for tier in [Tier::Dram, Tier::Nvme].into_iter().filter(|&tier| tier > S::TIER) {
            let (to_load, arrivals) = sync_channel(MOST_RUNNING);
            let (store, to_batch) = (store.clone(), to_batch.clone());
            let name = format!("load-{tier}");
            threads.spawn(&name, move |shared| shared.load(&store, &arrivals, &to_batch))?;
            loaders.push((tier, to_load));
        }
        let admitted_to = store.clone();
        threads.spawn("admit", move |shared| shared.admit(&admitted_to, &loaders, &to_batch))?;
        threads.spawn("compute", move |shared| shared.compute(runner, &store, &ready))?;
        Ok(threads)
    }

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
        if !self.shared.is_hung.load(Ordering::Relaxed) {
            self.running.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

impl Shared {
    /// Waits for a sequence that fits. Returns `None` once the engine has stopped.
    fn next_admitted<S: Store>(&self, store: &S) -> Option<Active<S>> {
        let mut guard = self.admission.lock();
        loop {
            let (admission, started) = (guard.as_mut()?, Instant::now());
            if let Some(active) = admission.admit(store, &self.census) {
                return Some(active);
            }
            if admission.is_empty() {
                self.changed.wait(&mut guard);
            } else {
                let pause = (started.elapsed() * 10).clamp(ROOM_RECHECK.start, ROOM_RECHECK.end);
                self.changed.wait_for(&mut guard, pause);
            }
        }
    }

    fn admit<S: Store>(
        &self,
        store: &S,
        loaders: &[(Tier, SyncSender<Active<S>>)],
        to_batch: &SyncSender<Active<S>>,
    ) {
        while let Some(mut active) = self.next_admitted(store) {
            let (chain, tokens) = active.cacheable();
            let slowest = store.slowest_tier(chain, tokens);
            let sent = match loaders.iter().find(|(tier, _)| *tier == slowest) {
                Some((_, to_load)) => to_load.send(active),
                None => {
                    active.catch_up(store);
                    to_batch.send(active)
                }
            };
            if sent.is_err() {
                return;
            }
        }
    }

    fn load<S: Store>(
        &self,
        store: &S,
        arrivals: &Receiver<Active<S>>,
        to_batch: &SyncSender<Active<S>>,
    ) {
        let piece_tokens = (PIECE_BYTES / self.spec.block_bytes).max(1) * BLOCK_TOKENS;
        let mut queue = VecDeque::new();
        while let Some(mut active) = queue.pop_front().or_else(|| arrivals.recv().ok()) {
            let mut has_more = true;
            while has_more && !active.sequence.is_abandoned() && !self.has_stopped() {
                let (chain, tokens) = active.cacheable();
                let started = Instant::now();
                let piece = store.load(chain, &tokens[..piece_tokens.min(tokens.len())]);
                let tiers = piece.iter().map(|found| found.tier);
                self.meter.lock().record_load(tiers, started.elapsed());
                has_more = piece.iter().map(|found| found.tokens).sum::<usize>() == piece_tokens;
                active.adopt(piece);
                queue.extend(arrivals.try_iter());
                queue.retain(|waiting| !waiting.sequence.is_abandoned());
            }
            active.catch_up(store);
            if to_batch.send(active).is_err() {
                return;
            }
        }
    }

    fn compute<S: Store>(&self, mut runner: impl Runner, store: &S, ready: &Receiver<Active<S>>) {
        let mut batcher = Batcher::new(store.clone(), self.spec);
        for first in ready {
            batcher.add(first);
            while !batcher.is_empty() && !self.has_stopped() {
                ready.try_iter().for_each(|active| batcher.add(active));
                if batcher.has_idle() && self.census.has_live() {
                    batcher.preempt_idle().into_iter().for_each(|idle| self.requeue(idle));
                }
                let started = Instant::now();
                let stepped = batcher.step(&mut runner);
                if stepped.is_lost || (stepped.work.is_none() && store.is_lost()) {
                    return;
                }
                if let Some(work) = stepped.work {
                    self.meter.lock().record_step(work, started.elapsed());
                }
                stepped.preempted.into_iter().for_each(|preempted| self.requeue(preempted));
            }
        }
    }

    fn requeue(&self, preempted: Sequence) {
        let lane = if preempted.idle { Lane::Idle } else { Lane::Resuming };
        // Only a new request can be refused.
        let _ = self.enqueue(preempted, lane);
    }

    fn has_stopped(&self) -> bool {
        *self.stopped.borrow()
    }

    /// Fails every waiting request, and lets the threads end.
    fn stop(&self) {
        self.stopped.send_replace(true);
        *self.admission.lock() = None;
        self.changed.notify_one();
    }
}
