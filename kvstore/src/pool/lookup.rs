//! Finds the longest cached prefix of a sequence, to the exact token. What it finds is pinned.

use super::{Pinned, Pool, disk::Disk, restore::Reach};
use crate::{BLOCK_TOKENS, BlockKey, Chain, Tier, Token, dram::Purpose};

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
    /// The tier in which the block was found.
    pub tier: Tier,
}

/// A sibling that a tail can be copied from, and the number of its tokens that match.
type Tail = (BlockKey, usize);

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

    /// Whether [`lookup`](Self::lookup) would read a block from NVMe now. It reads none itself, pins
    /// nothing and counts as no use. Where a chain branches on disk, it asks the index.
    pub fn would_read(&self, chain: &Chain, tokens: &[Token]) -> bool {
        let Some(disk) = &self.disk else { return false };
        let in_dram = |key: &BlockKey| {
            key.is_whole() && self.shared.state.lock().ledger.dram.catalog.contains(&key.id())
        };
        chain.derive_keys(tokens).find(|key| !in_dram(key)).is_some_and(|probe| {
            self.is_whole_on_disk(&probe)
                || self.stored_tail(disk, &probe, self.resident_tail(&probe).as_ref()).is_some()
        })
    }

    /// The engine asks at every step, so no key is derived past the first miss.
    fn find_prefix(&self, chain: &Chain, tokens: &[Token], disk: Option<&Disk>) -> Prefix {
        let mut keys = chain.derive_keys(tokens);
        let mut blocks = Vec::new();
        let mut probe = keys.next();
        while let Some(key) = probe.as_ref().filter(|key| key.is_whole())
            && let Some(hit) = self.resident(key, BLOCK_TOKENS)
        {
            blocks.push(hit);
            probe = keys.next();
        }
        if let Some(disk) = disk
            && probe.as_ref().is_some_and(|key| self.is_whole_on_disk(key))
        {
            let rest: Vec<_> = probe.into_iter().chain(keys).collect();
            let ids: Vec<_> = rest.iter().filter(|key| key.is_whole()).map(BlockKey::id).collect();
            let found = disk.restore(&ids, Reach::FirstMiss, Purpose::Use);
            let restored: Vec<_> = found.into_iter().map_while(|hit| hit).collect();
            probe = rest.into_iter().nth(restored.len());
            blocks.extend(restored);
        }
        Prefix { blocks, tail: probe.and_then(|probe| self.find_tail(&probe, disk)) }
    }

    fn find_tail(&self, probe: &BlockKey, disk: Option<&Disk>) -> Option<Hit> {
        let in_dram = self.resident_tail(probe);
        let resident = in_dram.as_ref().and_then(|(key, tokens)| self.resident(key, *tokens));
        let restored = disk.and_then(|disk| {
            let (key, tokens) = self.stored_tail(disk, probe, in_dram.as_ref())?;
            let hit = disk.restore(&[key.id()], Reach::FirstMiss, Purpose::Use).pop()??;
            Some(Hit { tokens, ..hit })
        });
        restored.or(resident)
    }

    /// The sibling on any tier that a tail is best copied from, given HBM's candidate.
    pub(crate) fn best_tail(&self, probe: &BlockKey, in_hbm: Option<Tail>) -> Option<Tail> {
        // Of equals, this takes the last.
        let candidates = self.resident_tail(probe).into_iter().chain(in_hbm);
        let in_memory = candidates.max_by_key(|(_, tokens)| *tokens);
        let disk = self.disk.as_deref();
        disk.and_then(|disk| self.stored_tail(disk, probe, in_memory.as_ref())).or(in_memory)
    }

    fn resident_tail(&self, probe: &BlockKey) -> Option<Tail> {
        let ledger = &self.shared.state.lock().ledger;
        ledger.dram.catalog.closest(probe).map(|(key, tokens)| (key.clone(), partial(tokens)))
    }

    /// The best sibling on disk, if it is worth its read.
    fn stored_tail(&self, disk: &Disk, probe: &BlockKey, in_dram: Option<&Tail>) -> Option<Tail> {
        let needed = in_dram.map_or(1, |(_, tokens)| tokens + TOKENS_WORTH_A_READ);
        let has_others = {
            let ledger = &self.shared.state.lock().ledger;
            let known = in_dram.is_some_and(|(key, _)| ledger.is_on_disk(&key.id()));
            ledger.nvme.as_ref()?.tree().children(&probe.link().parent) > u32::from(known)
        };
        if !has_others || needed > partial(probe.tokens().len()) {
            return None;
        }
        let siblings = disk.drives.neighbours(probe).flat_map(|pair| [pair.before, pair.after]);
        let tails = siblings.flatten().map(|key| (partial(key.shared_tokens(probe)), key));
        let (tokens, key) = tails.max_by_key(|(tokens, _)| *tokens)?;
        (tokens >= needed).then_some((key, tokens))
    }

    fn is_whole_on_disk(&self, key: &BlockKey) -> bool {
        key.is_whole() && self.shared.state.lock().ledger.is_on_disk(&key.id())
    }

    fn resident(&self, key: &BlockKey, tokens: usize) -> Option<Hit> {
        Some(Hit { block: self.pin(&key.id())?, tokens, tier: Tier::Dram })
    }
}

/// All 32 tokens can match if the block arrived just now.
fn partial(tokens: usize) -> usize {
    tokens.min(BLOCK_TOKENS - 1)
}
