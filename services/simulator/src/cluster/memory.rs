//! One simulated worker's tiers, each with the production eviction policy and no bytes.
//!
//! The engine computes in the first tier, and what it computes is written through to the others.
//! The blocks that sequences have pinned there or have yet to take never exceed its capacity.

use std::{collections::HashMap, time::Duration};

use hearth_kvstore::{Changes, SimTier, Tier, Turn, TurnId};
use hearth_proto::fingerprint;
use hearth_scheduler::Held;

use super::{Cluster, Routing, workload::Prompt};

/// A sequence's part of the compute tier.
#[derive(Default)]
pub struct Claim {
    /// Leading blocks of its prompt.
    pinned: usize,
    /// The blocks set aside for the rest of its prompt and for its reply.
    reserved: usize,
}

pub struct Memory {
    /// Fastest first.
    tiers: Vec<(Tier, SimTier)>,
    block_tokens: u64,
    capacity_blocks: usize,
    /// How many sequences have pinned each block.
    pins: HashMap<u64, usize>,
    reserved: usize,
    changes: Changes,
    is_watched: bool,
}

impl Memory {
    pub fn new(cluster: &Cluster, block_tokens: u64) -> Self {
        let hardware = &cluster.hardware;
        let blocks = |bytes: u64| (bytes / hardware.token_bytes / block_tokens) as usize;
        let sizes = [hardware.hbm_bytes, hardware.dram_bytes, hardware.nvme_bytes];
        let tiers = [Tier::Hbm, Tier::Dram, Tier::Nvme].into_iter().zip(sizes);
        let tiers: Vec<_> = tiers.filter(|&(_, bytes)| bytes > 0).collect();
        let open = |&(tier, bytes)| (tier, SimTier::new(tier, blocks(bytes), cluster.eviction));
        Self {
            capacity_blocks: tiers.first().map_or(0, |&(_, bytes)| blocks(bytes)),
            tiers: tiers.iter().map(open).collect(),
            block_tokens,
            pins: HashMap::new(),
            reserved: 0,
            changes: Changes { reset: true, events: Vec::new() },
            is_watched: matches!(cluster.routing, Routing::Hearth(_)),
        }
    }

    pub fn capacity_tokens(&self) -> u64 {
        self.capacity_blocks as u64 * self.block_tokens
    }

    /// What has changed since the last call.
    pub fn drain(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    pub fn held(&self, prompt: &Prompt) -> Held {
        let mut held = Held::default();
        for (name, tier) in &self.tiers {
            let further = tier.matched(&prompt.blocks[held.blocks..]);
            held.blocks += further;
            match name {
                Tier::Hbm => held.in_hbm = further,
                Tier::Dram => {}
                Tier::Nvme => held.on_disk = further,
            }
        }
        held
    }

    /// Takes room for a sequence that will grow to `tokens`, if there is room.
    pub fn claim(&mut self, prompt: &Prompt, tokens: u64) -> Option<Claim> {
        let blocks = tokens.div_ceil(self.block_tokens) as usize;
        let shared = prompt.blocks.partition_point(|id| self.pins.contains_key(&fingerprint(id)));
        if self.pins.len() + self.reserved + blocks - shared > self.capacity_blocks {
            return None;
        }
        self.reserved += blocks;
        let mut claim = Claim { pinned: 0, reserved: blocks };
        self.adopt(&mut claim, prompt);
        Some(claim)
    }

    /// Pins the further blocks that the compute tier has. Returns how many are pinned, if any were.
    pub fn adopt(&mut self, claim: &mut Claim, prompt: &Prompt) -> Option<usize> {
        let further = &prompt.blocks[claim.pinned..];
        let found = self.tiers[0].1.pin(further);
        for id in &further[..found] {
            *self.pins.entry(fingerprint(id)).or_default() += 1;
        }
        (claim.pinned, claim.reserved) = (claim.pinned + found, claim.reserved - found);
        self.reserved -= found;
        (found > 0).then_some(claim.pinned)
    }

    /// Has the prompt's first `blocks` in the compute tier, and pinned.
    pub fn fill(&mut self, claim: &mut Claim, prompt: &Prompt, blocks: usize, now: f64) {
        if blocks > claim.pinned {
            self.store(prompt, blocks, now, |position, _| position == 0);
            self.adopt(claim, prompt);
        }
    }

    /// Uses a whole prompt in every tier, and writes it where it is lacking.
    pub fn write_through(&mut self, prompt: &Prompt, now: f64) {
        self.store(prompt, prompt.blocks.len(), now, |_, _| true);
    }

    /// Takes the prompt's first `blocks` from peers.
    pub fn receive(&mut self, prompt: &Prompt, blocks: usize, now: f64) {
        if blocks > self.held(prompt).blocks {
            self.store(prompt, blocks, now, |_, tier| tier == Tier::Dram);
        }
    }

    pub fn release(&mut self, claim: Claim, prompt: &Prompt) {
        let pinned = &prompt.blocks[..claim.pinned];
        self.tiers[0].1.unpin(pinned);
        for id in pinned {
            if let Some(others @ 1..) = self.pins.remove(&fingerprint(id)).map(|pins| pins - 1) {
                self.pins.insert(fingerprint(id), others);
            }
        }
        self.reserved -= claim.reserved;
    }

    pub fn begin_turn(&mut self, turn: usize, prompt: &Prompt, now: f64) {
        let hints = Turn { subagent: prompt.subagent, ..Turn::default() };
        for (_, tier) in &mut self.tiers {
            tier.begin_turn(
                TurnId(turn as u64),
                &prompt.blocks,
                hints,
                Duration::from_secs_f64(now),
            );
        }
    }

    pub fn end_turn(&mut self, turn: usize, prompt: &Prompt, now: f64) {
        let now = Duration::from_secs_f64(now);
        for (_, tier) in &mut self.tiers {
            tier.end_turn(TurnId(turn as u64), &prompt.blocks, prompt.stop, now);
        }
    }

    fn store(&mut self, prompt: &Prompt, blocks: usize, now: f64, into: fn(usize, Tier) -> bool) {
        let events = &mut self.changes.events;
        for (position, (name, tier)) in self.tiers.iter_mut().enumerate() {
            if into(position, *name) {
                tier.store(&prompt.blocks[..blocks], Duration::from_secs_f64(now), events);
            }
        }
        if !self.is_watched {
            events.clear();
        }
    }
}
