//! The engine as its users see it: the same type whatever computes, and in whichever tier.

mod threads;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use hearth_kvstore::{BLOCK_TOKENS, BlockId, Chain, KeyRoot, Pool, Token, hbm::Hbm};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{mpsc::Receiver, watch};

use self::threads::Threads;
use crate::{
    admission::{Admission, Lane, MOST_IDLE, SPARE_BLOCKS},
    lease::Lease,
    load::{Census, Load, Meter, until_hung},
    model::Model,
    request::{Event, Refusal, Request, Stage},
    runner::{Runner, Spec},
    sequence::Sequence,
    store::Store,
};

/// A handle to a running engine. Workers in one process share one, and so share its batches.
/// Dropping the last handle stops it.
#[derive(Clone)]
pub struct Engine {
    shared: Arc<Shared>,
    pool: Pool,
    /// The tier that it computes in, unless that is DRAM.
    hbm: Option<Hbm>,
    capacity_blocks: usize,
    _threads: Arc<Threads>,
}

struct Shared {
    spec: Spec,
    /// `None` once the engine has stopped.
    admission: Mutex<Option<Admission>>,
    changed: Condvar,
    census: Census,
    meter: Mutex<Meter>,
    stopped: watch::Sender<bool>,
    /// A thread may never end.
    is_hung: AtomicBool,
}

impl Engine {
    /// Starts serving `model` on the CPU from `pool`, whose blocks must be of the model's size.
    pub fn start(model: Model, pool: Pool) -> io::Result<Self> {
        Self::run(model, pool)
    }

    pub(crate) fn run<S: Store>(runner: impl Runner, store: S) -> io::Result<Self> {
        let spec = runner.spec();
        let shared = Arc::new(Shared {
            spec,
            admission: Mutex::new(Some(Admission::default())),
            changed: Condvar::new(),
            census: Census::default(),
            meter: Mutex::new(Meter::new(&spec, runner.expected_cost(), S::TIER)),
            stopped: watch::Sender::new(false),
            is_hung: AtomicBool::new(false),
        });
        let (pool, hbm) = store.tiers();
        Ok(Self {
            pool: pool.clone(),
            hbm: hbm.cloned(),
            capacity_blocks: store.capacity(),
            _threads: Arc::new(Threads::start(Arc::clone(&shared), runner, store)?),
            shared,
        })
    }

    /// Waits until one of its threads has failed, after which it serves nothing.
    pub async fn failed(&self) {
        // The sender lives as long as `self`, so this ends only on `true`.
        let _ = self.shared.stopped.subscribe().wait_for(|&stopped| stopped).await;
    }

    /// Returns, with the cause, once it has [hung](until_hung). It is then to be dropped.
    pub async fn hung(&self, patience: Duration) -> String {
        let cause = until_hung(patience, || self.load()).await;
        self.shared.is_hung.store(true, Ordering::Relaxed);
        cause
    }

    /// The pool that it reads and writes.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// What it serves.
    pub fn spec(&self) -> Spec {
        self.shared.spec
    }

    /// The longest sequence that the tier it computes in can hold.
    pub fn room_tokens(&self) -> usize {
        self.capacity_blocks.saturating_sub(SPARE_BLOCKS) * BLOCK_TOKENS
    }

    /// The root of every block key that it uses.
    pub fn key_root(&self) -> KeyRoot {
        self.shared.spec.key_root
    }

    /// Refuses a new request as [`Self::submit`] would, before a prefill is spent on it elsewhere.
    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        self.room_for_reply(request)?;
        let is_full = self.shared.admission.lock().as_ref().is_some_and(Admission::is_full);
        let has_no_place = request.idle && self.shared.census.idle() >= MOST_IDLE;
        if is_full || has_no_place { Err(Refusal::Busy) } else { Ok(()) }
    }

    /// Queues one stage of a request. Dropping the receiver cancels it, and keeps its KV as cache.
    pub fn submit(&self, mut request: Request, stage: Stage) -> Result<Receiver<Event>, Refusal> {
        request.max_tokens = request.max_tokens.min(self.room_for_reply(&request)?);
        if request.ids.is_empty() {
            let origin = Chain::new(self.key_root(), request.scope.clone());
            request.ids = origin.block_ids(&request.prompt).into();
        }
        let lane = match stage {
            Stage::Whole if request.idle => self.check(&request).map(|()| Lane::Idle)?,
            _ if request.idle => {
                return Err(Refusal::Invalid("an idle request cannot be handed over".to_owned()));
            }
            Stage::Decode { first_token, .. } => {
                first_token.map_or(Ok(()), |token| self.check_token(token))?;
                Lane::Resuming
            }
            _ if request.continuing => Lane::Continuing,
            _ => Lane::New,
        };
        let (sequence, events) =
            Sequence::new(request, stage, self.key_root(), &self.shared.census);
        if let Some(mut sequence) = sequence {
            // Chains leave the pool from their ends, so it holds a prefix.
            let is_held = |id: &BlockId| self.pool.locate(&[*id]) != [None];
            sequence.wait(sequence.cacheable_ids().partition_point(is_held) * BLOCK_TOKENS);
            self.shared.enqueue(sequence, lane)?;
        }
        Ok(events)
    }

    /// Keeps from eviction those of `ids` that are in memory. It does no I/O.
    pub fn hold(&self, ids: &[BlockId]) -> Lease {
        let mut lease = Lease::default();
        for id in ids {
            match self.hbm.as_ref().and_then(|hbm| hbm.pin(id)) {
                Some(block) => lease.add(*id, block),
                None => lease.extend(self.pool.pin(id)),
            }
        }
        lease
    }

    /// Brings a chain of blocks, root first, up to the tier that the engine computes in, and returns
    /// how many leading ones are there. It waits for the copies, and leaves requests their room.
    pub fn prefetch(&self, ids: &[BlockId]) -> usize {
        let promised: usize =
            self.shared.census.standings().iter().map(|standing| standing.lacking_blocks).sum();
        let room = self.available_blocks().saturating_sub(promised + SPARE_BLOCKS);
        let listed = self.pool.locate(ids).iter().take_while(|tier| tier.is_some()).count();
        let ids = &ids[..listed.min(room)];
        match &self.hbm {
            Some(hbm) => hbm.promote(ids).len(),
            None => self.pool.get(ids).iter().take_while(|block| block.is_some()).count(),
        }
    }

    /// Waits until the blocks in HBM have reached DRAM, and drops those that are not in use. A
    /// benchmark's next request then starts from DRAM.
    pub fn empty_hbm(&self) {
        self.hbm.iter().for_each(Hbm::evict_all);
    }

    /// The work that it has accepted and not finished, and what work has been costing.
    pub fn load(&self) -> Load {
        let (standings, available) = (self.shared.census.standings(), self.available_blocks());
        self.shared.meter.lock().load(&standings, self.capacity_blocks, available)
    }

    fn available_blocks(&self) -> usize {
        self.hbm.as_ref().map_or_else(|| self.pool.available(), Hbm::available)
    }

    /// Checks a request, and returns the most tokens that can follow its prompt.
    fn room_for_reply(&self, request: &Request) -> Result<usize, Refusal> {
        let tokens = request.prompt.len();
        if tokens == 0 {
            return Err(Refusal::Invalid("the prompt is empty".to_owned()));
        }
        // With no early exit, this is compiled to vector instructions.
        let count = Token::try_from(self.shared.spec.vocabulary).unwrap_or(Token::MAX);
        if request.prompt.iter().fold(false, |is_unknown, &token| is_unknown | (token >= count)) {
            request.prompt.iter().try_for_each(|&token| self.check_token(token))?;
        }
        if request.splice.as_ref().is_some_and(|it| request.scope.edits.last() != Some(&it.edit()))
        {
            return Err(Refusal::Invalid("the prompt is not keyed through its edit".to_owned()));
        }
        let room = if self.hbm.is_some() { "the worker's --hbm" } else { "the worker's --dram" };
        let (limit, bound) =
            (self.shared.spec.window_tokens, "the model's window").min((self.room_tokens(), room));
        let most = limit.saturating_sub(request.max_tokens.min(1));
        if tokens > most {
            return Err(Refusal::TooLong { tokens, most, bound });
        }
        Ok(limit - tokens)
    }

    fn check_token(&self, token: Token) -> Result<(), Refusal> {
        if token as usize >= self.shared.spec.vocabulary {
            return Err(Refusal::Invalid(format!("the model has no token {token}")));
        }
        Ok(())
    }
}

impl Shared {
    /// If the engine has stopped, the sequence is dropped, which its reader sees as a failure.
    fn enqueue(&self, sequence: Sequence, lane: Lane) -> Result<(), Refusal> {
        if let Some(admission) = self.admission.lock().as_mut() {
            if matches!(lane, Lane::Continuing | Lane::New) && admission.is_full() {
                return Err(Refusal::Busy);
            }
            admission.push(sequence, lane, Instant::now());
        }
        self.changed.notify_one();
        Ok(())
    }
}
