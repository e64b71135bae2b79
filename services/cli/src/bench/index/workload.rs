//! Agent sessions, and the workers that hold them.
//!
//! Every session starts with the same system prompt, which every worker holds in all three tiers.
//! The rest is on one worker: all of it on NVMe, and less and less in DRAM and in HBM.

use std::time::{Duration, Instant};

use anyhow::Context;
use hearth_cluster::{Member, Role};
use hearth_kvstore::{BlockEvent, BlockId, Changes, Tier};
use hearth_proto::{BlockFeed, v1::WorkerLoad};
use hearth_scheduler::{Fleet, Stream};

pub const SYSTEM_BLOCKS: usize = 40;
/// The prompt lengths that are timed. Sessions take turns at them.
pub const PROMPT_BLOCKS: [usize; 3] = [128, 1024, 4096];
/// Long past any slow start.
const UPTIME: Duration = Duration::from_secs(3600);

/// Names a session. Its blocks and their place follow from the number.
#[derive(Clone, Copy)]
pub struct Session(pub usize);

impl Session {
    pub fn prompt_blocks(self) -> usize {
        PROMPT_BLOCKS[self.0 % PROMPT_BLOCKS.len()]
    }

    /// All of the next prompt but its last turn, which is up to an eighth of it.
    pub fn held_blocks(self) -> usize {
        self.prompt_blocks() - 1 - mix(self.0 as u64) as usize % (self.prompt_blocks() / 8)
    }

    pub fn write_prompt(self, prompt: &mut Vec<BlockId>) {
        prompt.clear();
        prompt.extend((0..self.prompt_blocks()).map(|position| self.id(position)));
    }

    pub fn events(self, removed: bool) -> impl Iterator<Item = BlockEvent> {
        let own = self.held_blocks() - SYSTEM_BLOCKS;
        let shares = [(Tier::Hbm, own / 4), (Tier::Dram, own / 2), (Tier::Nvme, own)];
        shares.into_iter().flat_map(move |(tier, blocks)| {
            let positions = SYSTEM_BLOCKS..SYSTEM_BLOCKS + blocks;
            positions.map(move |position| BlockEvent { id: self.id(position), tier, removed })
        })
    }

    fn id(self, position: usize) -> BlockId {
        let owner = if position < SYSTEM_BLOCKS { 0 } else { self.0 as u64 + 1 };
        let word = mix(owner << 16 | position as u64).to_le_bytes();
        BlockId::from_bytes(std::array::from_fn(|byte| word[byte % word.len()]))
    }
}

/// SplitMix64: as even as real ids, which would take longer to derive than to index.
pub fn mix(number: u64) -> u64 {
    let mut bits = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub struct Workload {
    pub workers: usize,
    pub sessions: usize,
    /// Distinct ones, however many tiers and workers hold them.
    pub blocks: usize,
}

impl Workload {
    pub fn new(workers: usize, least_blocks: usize) -> Self {
        let mut workload = Self { workers, sessions: 0, blocks: SYSTEM_BLOCKS };
        while workload.blocks < least_blocks || workload.sessions < PROMPT_BLOCKS.len() {
            workload.blocks += Session(workload.sessions).held_blocks() - SYSTEM_BLOCKS;
            workload.sessions += 1;
        }
        workload
    }

    /// The workers, in the order of their addresses.
    pub fn members(&self) -> Vec<Member> {
        let member = |worker| Member {
            address: address(worker),
            role: Role::Both,
            transfer_address: Some(address(worker)),
            model: None,
            draining: false,
        };
        (0..self.workers).map(member).collect()
    }

    /// A session, picked by `draw`, whose prompt is as long as `PROMPT_BLOCKS[length]`.
    pub fn pick(&self, length: usize, draw: u64) -> Session {
        let rounds = self.sessions / PROMPT_BLOCKS.len();
        Session(mix(draw) as usize % rounds * PROMPT_BLOCKS.len() + length)
    }

    pub fn worker_of(&self, session: Session) -> usize {
        session.0 / PROMPT_BLOCKS.len() % self.workers
    }

    pub fn snapshot(&self, worker: usize) -> Changes {
        let system = [Tier::Hbm, Tier::Dram, Tier::Nvme].into_iter().flat_map(|tier| {
            let stored = move |at| BlockEvent { id: Session(0).id(at), tier, removed: false };
            (0..SYSTEM_BLOCKS).map(stored)
        });
        let sessions = (0..self.sessions).map(Session).filter(|&one| self.worker_of(one) == worker);
        let own = sessions.flat_map(|session| session.events(false));
        Changes { reset: true, events: system.chain(own).collect() }
    }
}

fn address(worker: usize) -> String {
    format!("worker-{worker:04}:7000")
}

/// A worker's stream into the fleet.
pub struct Link {
    stream: Stream,
    feed: BlockFeed,
}

impl Link {
    pub fn open(fleet: &Fleet, worker: usize, incarnation: u64) -> anyhow::Result<Self> {
        let stream = fleet.connect(&address(worker)).context("the worker is no member")?;
        Ok(Self { stream, feed: BlockFeed::new(incarnation) })
    }

    /// Returns the time that the scheduler's side took.
    pub fn send(&mut self, fleet: &Fleet, changes: &Changes) -> anyhow::Result<Duration> {
        let messages = self.feed.messages(changes, WorkerLoad::default(), UPTIME);
        let started = Instant::now();
        for message in messages {
            fleet.apply(&self.stream, message, started)?;
        }
        Ok(started.elapsed())
    }
}
