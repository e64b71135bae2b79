//! Which blocks one pool holds, and in which tiers.

use std::collections::HashMap;

use hearth_kvstore::{BlockEvent, BlockId, Tier};

/// The leading blocks of a prompt that a pool holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub blocks: usize,
    /// Those of them that would have to be read from NVMe.
    pub on_disk: usize,
}

/// A set of tiers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Tiers(u8);

impl Tiers {
    fn only(tier: Tier) -> Self {
        Self(1 << tier as u8)
    }
}

#[derive(Default)]
pub struct BlockIndex {
    blocks: HashMap<BlockId, Tiers>,
}

impl BlockIndex {
    pub fn apply(&mut self, event: BlockEvent) {
        let tier = Tiers::only(event.tier);
        let tiers = self.blocks.entry(event.id).or_default();
        tiers.0 = if event.removed { tiers.0 & !tier.0 } else { tiers.0 | tier.0 };
        if *tiers == Tiers::default() {
            self.blocks.remove(&event.id);
        }
    }

    pub fn held(&self, prompt: &[BlockId]) -> Held {
        let mut held = Held::default();
        for &tiers in prompt.iter().map_while(|id| self.blocks.get(id)) {
            held.blocks += 1;
            held.on_disk += usize::from(tiers == Tiers::only(Tier::Nvme));
        }
        held
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_index_agrees_with_a_plain_set_of_copies(
            events in vec((0..4u8, select(&[Tier::Hbm, Tier::Dram, Tier::Nvme]), any::<bool>()), 0..60),
        ) {
            let prompt = [0, 1, 2, 3].map(|byte| BlockId::from_bytes([byte; 32]));
            let (mut index, mut copies) = (BlockIndex::default(), HashSet::new());
            for (block, tier, removed) in events {
                let id = prompt[usize::from(block)];
                index.apply(BlockEvent { id, tier, removed });
                if removed { copies.remove(&(id, tier)) } else { copies.insert((id, tier)) };
            }
            let ids: HashSet<_> = copies.iter().map(|(id, _)| id).collect();
            let blocks = prompt.iter().take_while(|id| ids.contains(id)).count();
            let in_memory = |id| copies.contains(&(id, Tier::Hbm)) || copies.contains(&(id, Tier::Dram));
            let on_disk = prompt[..blocks].iter().filter(|id| !in_memory(**id)).count();
            prop_assert_eq!(index.held(&prompt), Held { blocks, on_disk });
            prop_assert_eq!(index.blocks.len(), ids.len());
        }
    }
}
