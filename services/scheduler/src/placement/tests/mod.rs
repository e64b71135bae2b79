//! Placement on a real fleet, fed by hand.

mod properties;
mod scenes;

use hearth_cluster::{Member, ServedModel};
use hearth_kvstore::{BLOCK_TOKENS, BlockEvent, BlockId, Changes, KeyRoot, Tier};
use hearth_proto::{BlockFeed, v1};

use super::*;

const BLOCKS: usize = 1000;
const ROOT: KeyRoot = KeyRoot::from_bytes([1; 32]);
/// Roughly an 8B model on a GPU.
const RATES: v1::WorkerRates = v1::WorkerRates {
    step: 6e-3,
    token: 2.5e-5,
    pair: 1e-9,
    context: 5e-8,
    dram_token: 2.5e-6,
    nvme_token: 2e-5,
    peer_token: 3e-6,
};

/// Blocks that are the same in every prompt up to `shared`, and then those of `branch`.
fn prompt(shared: usize, branch: u32) -> Vec<BlockId> {
    let id = |position: usize| {
        let mut bytes = [0; 32];
        let branch = if position < shared { 0 } else { branch };
        let name = u64::from(branch) << 32 | (position as u64 + 1);
        bytes[..8].copy_from_slice(&name.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes());
        BlockId::from_bytes(bytes)
    };
    (0..BLOCKS).map(id).collect()
}

fn request(blocks: &[BlockId]) -> Request<'_> {
    Request {
        key_root: Some(ROOT),
        ..Request::new(blocks, (blocks.len() * BLOCK_TOKENS + 1) as u64)
    }
}

/// A worker, and what it reports.
#[derive(Clone, Debug)]
struct Node {
    member: Member,
    pool: Option<u64>,
    /// Leading blocks of `prompt(BLOCKS, _)`.
    held: (usize, Tier),
    load: v1::WorkerLoad,
    uptime: Duration,
    unreachable: bool,
}

fn node(address: &str, role: Role) -> Node {
    let model = ServedModel {
        name: "model".into(),
        key_root: ROOT,
        window_tokens: 1 << 20,
        room_tokens: None,
    };
    Node {
        member: Member {
            address: address.into(),
            role,
            transfer_address: Some(format!("{address}:transfer")),
            model: (role != Role::Store).then_some(model),
            draining: false,
        },
        pool: None,
        held: (0, Tier::Dram),
        load: v1::WorkerLoad {
            rates: Some(RATES),
            chunk_tokens: 2048,
            capacity_tokens: 400_000,
            ..Default::default()
        },
        uptime: SLOW_START,
        unreachable: false,
    }
}

impl Node {
    fn holding(self, blocks: usize, tier: Tier) -> Self {
        Self { held: (blocks, tier), ..self }
    }

    fn behind(mut self, prefills: u32, backlog_seconds: f64) -> Self {
        (self.load.prefills, self.load.backlog_seconds) = (prefills, backlog_seconds);
        self
    }

    fn decoding(mut self, decodes: u32, tokens: u64) -> Self {
        self.load.decodes = decodes;
        (self.load.decode_context_tokens, self.load.committed_tokens) = (tokens, tokens);
        self
    }
}

struct Scene {
    fleet: Fleet,
    placer: Placer,
    now: Instant,
}

impl Scene {
    fn new(nodes: &[Node]) -> Self {
        Self::under(Policy::default(), nodes)
    }

    fn under(policy: Policy, nodes: &[Node]) -> Self {
        let (fleet, now) = (Fleet::default(), Instant::now() + SLOW_START);
        fleet.set_members(&nodes.iter().map(|node| node.member.clone()).collect::<Vec<_>>(), now);
        for (number, node) in (100..).zip(nodes) {
            let stream = fleet.connect(&node.member.address).unwrap();
            let (blocks, tier) = node.held;
            let held = prompt(BLOCKS, 0).into_iter().take(blocks);
            let events = held.map(|id| BlockEvent { id, tier, removed: false }).collect();
            let mut feed = BlockFeed::new(node.pool.unwrap_or(number));
            let snapshot = Changes { reset: true, events };
            for message in feed.messages(&snapshot, node.load.clone(), node.uptime) {
                fleet.apply(&stream, message, now).unwrap();
            }
            if node.unreachable {
                fleet.disconnect(&stream);
            }
        }
        Self { fleet, placer: Placer::new(policy), now }
    }

    fn try_place(&self, request: &Request) -> Result<Placement, Refusal> {
        self.placer.place(&self.fleet, request, self.now)
    }

    fn place(&self, blocks: &[BlockId]) -> Placement {
        self.try_place(&request(blocks)).unwrap()
    }
}
