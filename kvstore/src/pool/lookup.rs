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

    fn find_prefix(&self, chain: &Chain, tokens: &[Token], disk: Option<&Disk>) -> Prefix {
        let keys = chain.keys(tokens);
        let whole = &keys[..tokens.len() / BLOCK_TOKENS];
        let mut blocks: Vec<_> = whole.iter().map_while(|key| self.resident(key)).collect();
        if let Some(disk) = disk {
            blocks.extend(disk.restore(&whole[blocks.len()..]));
        }
        let tail = keys.get(blocks.len()).and_then(|probe| self.find_tail(probe, disk));
        Prefix { blocks, tail }
    }

    fn find_tail(&self, probe: &BlockKey, disk: Option<&Disk>) -> Option<Hit> {
        let owned = |(key, tokens): (&BlockKey, usize)| (key.clone(), tokens);
        let (in_dram, on_disk) = {
            let ledger = &self.shared.state.lock().ledger;
            let on_disk = ledger.nvme.as_ref().and_then(|nvme| nvme.catalog().closest(probe));
            (ledger.dram.catalog().closest(probe).map(owned), on_disk.map(owned))
        };
        // All 32 can match if the block arrived just now.
        let partial = |hit, tokens: usize| Hit { tokens: tokens.min(BLOCK_TOKENS - 1), ..hit };
        let resident =
            in_dram.and_then(|(key, tokens)| Some(partial(self.resident(&key)?, tokens)));

        let needed = resident.as_ref().map_or(1, |hit| hit.tokens + TOKENS_WORTH_A_READ);
        let better = on_disk.filter(|(_, tokens)| *tokens >= needed);
        let restored =
            better.and_then(|(key, tokens)| Some(partial(disk?.restore_one(&key)?, tokens)));
        restored.or(resident)
    }

    fn resident(&self, key: &BlockKey) -> Option<Hit> {
        Some(Hit { block: self.pin(&key.id())?, tokens: key.tokens().len(), tier: Tier::Dram })
    }
}
