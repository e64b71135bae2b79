//! All that the scheduler knows, as a synchronous state machine.
//!
//! There is one index for each pool, however many workers share it. Their streams run at
//! different paces, so one of them feeds it and the others report only their load.

use std::{
    collections::{BTreeMap, HashMap},
    time::Instant,
};

use hearth_cluster::{Member, Role};
use hearth_kvstore::{BlockEvent, BlockId};

use crate::{
    index::BlockIndex,
    load::{Load, LoadEstimate},
    placement::{self, Candidate, Disaggregate, Placement},
};

/// Names one pool for as long as it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Incarnation(pub u64);

/// One message of a worker's stream.
pub struct Update {
    pub incarnation: Incarnation,
    pub sequence: u64,
    pub reset: bool,
    pub events: Vec<BlockEvent>,
    pub load: Load,
}

/// The stream does not continue what is known. Watch again, from a snapshot.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the block events have a gap")]
pub struct Gap;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    NotYet,
    Open { pool: Incarnation, next_sequence: u64 },
    Failed,
}

struct Worker {
    role: Role,
    stream: Stream,
    load: LoadEstimate,
    last_chosen: u64,
}

impl Worker {
    fn pool(&self) -> Option<Incarnation> {
        match self.stream {
            Stream::Open { pool, .. } => Some(pool),
            Stream::NotYet | Stream::Failed => None,
        }
    }
}

#[derive(Default)]
struct KnownPool {
    index: BlockIndex,
    /// The address of the worker that feeds the index.
    source: Option<String>,
}

#[derive(Default)]
pub struct Fleet {
    workers: BTreeMap<String, Worker>,
    pools: HashMap<Incarnation, KnownPool>,
    placements: u64,
}

impl Fleet {
    pub fn addresses(&self) -> Vec<String> {
        self.workers.keys().cloned().collect()
    }

    /// Keeps what is known of the members that stay.
    pub fn set_members(&mut self, members: &[Member]) {
        let roles: HashMap<_, _> =
            members.iter().map(|member| (&member.address, member.role)).collect();
        self.workers.retain(|address, _| roles.contains_key(address));
        for (address, role) in roles {
            let load = LoadEstimate::default();
            let joined = Worker { role, stream: Stream::NotYet, load, last_chosen: 0 };
            self.workers.entry(address.clone()).or_insert(joined).role = role;
        }
        self.prune();
    }

    pub fn apply(&mut self, address: &str, update: Update) -> Result<(), Gap> {
        let Update { incarnation, sequence, reset, events, load } = update;
        let Some(worker) = self.workers.get_mut(address) else { return Ok(()) };
        let in_order = match worker.stream {
            Stream::Open { pool, next_sequence } => {
                (incarnation, sequence) == (pool, next_sequence)
            }
            Stream::NotYet | Stream::Failed => reset && sequence == 0,
        };
        if !in_order {
            return Err(Gap);
        }
        worker.stream = Stream::Open { pool: incarnation, next_sequence: sequence + 1 };
        worker.load.report(load);

        let pool = self.pools.entry(incarnation).or_default();
        match &pool.source {
            Some(source) if source != address => return Ok(()),
            None if !reset => return Err(Gap),
            _ => {}
        }
        if reset {
            *pool = KnownPool { index: BlockIndex::default(), source: Some(address.into()) };
        }
        events.into_iter().for_each(|event| pool.index.apply(event));
        Ok(())
    }

    /// Notes that a worker's stream has ended. The next must begin with a snapshot.
    pub fn disconnect(&mut self, address: &str) {
        if let Some(worker) = self.workers.get_mut(address) {
            worker.stream = Stream::Failed;
        }
        self.prune();
    }

    /// Chooses workers, and counts the prompt against them. `None` if none decodes.
    pub fn place(
        &mut self,
        blocks: &[BlockId],
        prompt_tokens: u64,
        mode: Disaggregate,
        now: Instant,
    ) -> Option<Placement> {
        let held: HashMap<_, _> =
            self.pools.iter().map(|(name, pool)| (*name, pool.index.held(blocks))).collect();
        let candidates = self.workers.iter().map(|(address, worker)| Candidate {
            address,
            role: worker.role,
            held: worker.pool().and_then(|pool| held.get(&pool).copied()).unwrap_or_default(),
            load: worker.load.at(now),
            unreachable: worker.stream == Stream::Failed,
            last_chosen: worker.last_chosen,
        });
        let placement = placement::choose(&candidates.collect::<Vec<_>>(), prompt_tokens, mode)?;
        // An empty prompt is a readiness probe, and no work follows it.
        if prompt_tokens == 0 {
            return Some(placement);
        }

        self.placements += 1;
        let prefiller = placement.prefiller.as_ref().unwrap_or(&placement.decoder);
        self.charge(prefiller, Load { prefills: 1, decodes: 0 }, now);
        self.charge(&placement.decoder, Load { prefills: 0, decodes: 1 }, now);
        Some(placement)
    }

    fn charge(&mut self, address: &str, work: Load, now: Instant) {
        if let Some(worker) = self.workers.get_mut(address) {
            worker.load.place(work, now);
            worker.last_chosen = self.placements;
        }
    }

    /// Forgets the pools that no stream reports on. One that has only lost its source stays right
    /// until it next changes, and that change makes another stream start over.
    fn prune(&mut self) {
        self.pools.retain(|name, pool| {
            let reports = |worker: &Worker| worker.pool() == Some(*name);
            pool.source.take_if(|source| !self.workers.get(source).is_some_and(reports));
            self.workers.values().any(reports)
        });
    }
}

#[cfg(test)]
mod tests;
