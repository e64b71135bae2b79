//! Finds the longest cached prefix of a sequence, to the exact token. What it finds is pinned.

use super::{Pinned, Pool, disk::Disk};
use crate::{BLOCK_TOKENS, BlockKey, Chain, Tier, Token};

/// A tail on disk must beat the one in DRAM by this many tokens to be worth its read.
const TOKENS_WORTH_A_READ: usize = 4;

/// The cached start of a sequence.
#[derive(Clone, Debug, Default)]
pub struct Prefix {
    /// Blocks that match whole, in order.
    pub blocks: Vec<Hit>,
    /// A block whose first 1 to 31 tokens come next. Copy it and overwrite the rest.
    pub tail: Option<Hit>,
}

impl Prefix {
    /// How many leading tokens need no computing.
    pub fn tokens(&self) -> usize {
        self.blocks.iter().chain(&self.tail).map(|hit| hit.tokens).sum()
    }
}

/// One block of a [`Prefix`].
#[derive(Clone, Debug)]
pub struct Hit {
    /// Its bytes, now in DRAM.
    pub block: Pinned,
    /// How many of its leading tokens match.
    pub tokens: usize,
    /// Where it was found.
    pub tier: Tier,
}

/// Each tier's best sibling for a tail, with the number of its tokens that match.
struct Tails {
    in_dram: Option<(BlockKey, usize)>,
    /// Only if it is worth its read.
    on_disk: Option<(BlockKey, usize)>,
}

impl Pool {
    /// The longest cached prefix of `tokens`, which start at `chain`'s position. Blocks while it
    /// reads from NVMe, and stops early if DRAM has no room.
    pub fn lookup(&self, chain: &Chain, tokens: &[Token]) -> Prefix {
        self.find_prefix(chain, tokens, self.disk.as_deref())
    }

    /// As [`lookup`](Self::lookup), in DRAM only: it does no I/O and never waits for any.
    pub fn lookup_resident(&self, chain: &Chain, tokens: &[Token]) -> Prefix {
        self.find_prefix(chain, tokens, None)
    }

    /// Whether [`lookup`](Self::lookup) would read from NVMe now. It does no I/O, pins nothing and
    /// counts as no use.
    pub fn would_read(&self, chain: &Chain, tokens: &[Token]) -> bool {
        let in_dram = |key: &BlockKey| {
            key.is_whole() && self.shared.state.lock().ledger.dram.catalog().contains(&key.id())
        };
        let probe = chain.derive_keys(tokens).find(|key| !in_dram(key));
        probe.is_some_and(|key| self.is_whole_on_disk(&key) || self.tails(&key).on_disk.is_some())
    }

    /// The engine asks at every step, so no key is derived past the first miss.
    fn find_prefix(&self, chain: &Chain, tokens: &[Token], disk: Option<&Disk>) -> Prefix {
        let mut keys = chain.derive_keys(tokens);
        let mut blocks = Vec::new();
        let mut probe = keys.next();
        while let Some(key) = probe.as_ref().filter(|key| key.is_whole())
            && let Some(hit) = self.resident(key)
        {
            blocks.push(hit);
            probe = keys.next();
        }
        if let Some(disk) = disk
            && probe.as_ref().is_some_and(|key| self.is_whole_on_disk(key))
        {
            let rest: Vec<_> = probe.into_iter().chain(keys).collect();
            let restored = disk.restore(&rest[..tokens.len() / BLOCK_TOKENS - blocks.len()]);
            probe = rest.into_iter().nth(restored.len());
            blocks.extend(restored);
        }
        Prefix { blocks, tail: probe.and_then(|probe| self.find_tail(&probe, disk)) }
    }

    fn find_tail(&self, probe: &BlockKey, disk: Option<&Disk>) -> Option<Hit> {
        let Tails { in_dram, on_disk } = self.tails(probe);
        let resident =
            in_dram.and_then(|(key, tokens)| Some(Hit { tokens, ..self.resident(&key)? }));
        let restored =
            on_disk.and_then(|(key, tokens)| Some(Hit { tokens, ..disk?.restore_one(&key)? }));
        restored.or(resident)
    }

    fn tails(&self, probe: &BlockKey) -> Tails {
        // All 32 can match if the block arrived just now.
        let partial =
            |(key, tokens): (&BlockKey, usize)| (key.clone(), tokens.min(BLOCK_TOKENS - 1));
        let ledger = &self.shared.state.lock().ledger;
        let in_dram = ledger.dram.catalog().closest(probe).map(partial);
        let on_disk = ledger.nvme.as_ref().and_then(|nvme| nvme.catalog().closest(probe));
        let needed = in_dram.as_ref().map_or(1, |(_, tokens)| tokens + TOKENS_WORTH_A_READ);
        Tails { in_dram, on_disk: on_disk.map(partial).filter(|(_, tokens)| *tokens >= needed) }
    }

    fn is_whole_on_disk(&self, key: &BlockKey) -> bool {
        let nvme = &self.shared.state.lock().ledger.nvme;
        key.is_whole() && nvme.as_ref().is_some_and(|nvme| nvme.catalog().contains(&key.id()))
    }

    fn resident(&self, key: &BlockKey) -> Option<Hit> {
        Some(Hit { block: self.pin(&key.id())?, tokens: key.tokens().len(), tier: Tier::Dram })
    }
}
