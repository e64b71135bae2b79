//! Many blocks by their ids, as transfers need them. A batch takes the pool's lock about once.

use super::{Pinned, Pool, Writing, restore::Reach, shared::Deadline};
use crate::{BlockId, BlockKey, Checksum, Tier, dram::Purpose, ledger::Origin};

impl Pool {
    /// Memory for the leading run of `sizes` that fits, with arbitrary contents. The whole batch waits
    /// no longer than one [`allocate`](Self::allocate). No size of 0 or over
    /// [`MAX_BLOCK_BYTES`](crate::MAX_BLOCK_BYTES) fits.
    pub fn allocate_many(&self, sizes: &[usize]) -> Vec<Writing> {
        let (mut state, mut deadline) = (self.shared.state.lock(), Deadline::default());
        let rooms =
            sizes.iter().map_while(|&size| self.shared.take_room(&mut state, size, &mut deadline));
        rooms.map(|room| Writing::new(&self.shared, room)).collect()
    }

    /// As [`Writing::publish`]. A checksum that is given is trusted, and saves computing it later.
    ///
    /// # Panics
    /// If the memory is another pool's.
    pub fn publish_many(&self, blocks: Vec<(Writing, BlockKey, Option<Checksum>)>) -> Vec<Pinned> {
        let rooms = blocks
            .into_iter()
            .map(|(writing, key, sum)| (writing.into_room(&self.shared), key, sum));
        let rooms: Vec<_> = rooms.collect();
        self.shared.update(|ledger| {
            let blocks = rooms
                .into_iter()
                .map(|(room, key, sum)| ledger.publish(room, key, sum, Origin::New));
            blocks.map(|block| Pinned::new(&self.shared, block)).collect()
        })
    }

    /// The fastest tier that has each block. It does no I/O, pins nothing and counts as no use.
    pub fn locate(&self, ids: &[BlockId]) -> Vec<Option<Tier>> {
        // From the top, so that a block on its way down is not missed.
        let in_hbm = self.hbm().get().map(|hbm| hbm.contains(ids)).unwrap_or_default();
        let mut tiers = self.locate_in_host(ids);
        for (tier, _) in tiers.iter_mut().zip(in_hbm).filter(|(_, in_hbm)| *in_hbm) {
            *tier = Some(Tier::Hbm);
        }
        tiers
    }

    pub(crate) fn locate_in_host(&self, ids: &[BlockId]) -> Vec<Option<Tier>> {
        self.shared.state.lock().ledger.locate_many(ids)
    }

    /// Pins the blocks that are in DRAM. It never waits.
    pub fn pin_many(&self, ids: &[BlockId]) -> Vec<Option<Pinned>> {
        self.pin_for(ids, Purpose::Use)
    }

    /// Pins the leading run of `ids` that is in DRAM. It never waits.
    pub fn pin_leading(&self, ids: &[BlockId]) -> Vec<Pinned> {
        Pinned::together(&self.shared, self.shared.update(|ledger| ledger.pin_leading(ids)))
    }

    /// Pins blocks from whichever tier has them, and blocks while it reads from NVMe. A block is
    /// `None` if it is absent or damaged, or if DRAM has no room for it.
    pub fn get(&self, ids: &[BlockId]) -> Vec<Option<Pinned>> {
        self.fetch(ids, Purpose::Use)
    }

    /// As [`get`](Self::get), but the blocks are evicted no later for it.
    pub fn peek(&self, ids: &[BlockId]) -> Vec<Option<Pinned>> {
        self.fetch(ids, Purpose::Peek)
    }

    /// Drops `pins`, faster than one by one.
    pub fn release(&self, pins: Vec<Pinned>) {
        let holds: Vec<_> = pins.into_iter().flat_map(|pin| pin.into_holds(&self.shared)).collect();
        self.shared.state.lock().ledger.unpin(holds);
    }

    /// Up to `count` chains, in the order in which their ends will leave the pool. Each is root first,
    /// and has its tail. They may share a prefix.
    pub fn coldest(&self, count: usize) -> Vec<Vec<BlockId>> {
        let ends = self.shared.state.lock().ledger.coldest(count);
        self.chains_to(ends)
    }

    /// As [`coldest`](Self::coldest), from the other end. It looks at every block, and leaves out
    /// chains whose ends are pinned.
    pub fn warmest(&self, count: usize) -> Vec<Vec<BlockId>> {
        let ends = self.shared.state.lock().ledger.warmest(count);
        self.chains_to(ends)
    }

    fn chains_to(&self, ends: Vec<BlockId>) -> Vec<Vec<BlockId>> {
        let chains = ends.into_iter().map(|end| self.shared.state.lock().ledger.chain_to(end));
        chains.filter(|chain| !chain.is_empty()).collect()
    }

    fn pin_for(&self, ids: &[BlockId], purpose: Purpose) -> Vec<Option<Pinned>> {
        self.shared.update(|ledger| {
            ids.iter().map(|id| Some(Pinned::new(&self.shared, ledger.pin(id, purpose)?))).collect()
        })
    }

    fn fetch(&self, ids: &[BlockId], purpose: Purpose) -> Vec<Option<Pinned>> {
        // What is resident is pinned first, so that making room for the rest cannot evict it.
        let mut pins = self.pin_for(ids, purpose);
        if let Some(hbm) = self.hbm().get().filter(|_| pins.iter().any(Option::is_none)) {
            let lacking = ids.iter().zip(&pins).filter(|(_, pin)| pin.is_none());
            let demoted = hbm.demote(self, lacking.map(|(id, _)| *id));
            pins = self.pin_for(ids, purpose);
            self.release(demoted);
        }
        if let Some(disk) = &self.disk {
            let (gaps, lacking): (Vec<_>, Vec<BlockId>) = pins
                .iter_mut()
                .zip(ids)
                .filter(|(pin, _)| pin.is_none())
                .map(|(pin, id)| (pin, *id))
                .unzip();
            for (gap, hit) in gaps.into_iter().zip(disk.restore(&lacking, Reach::End, purpose)) {
                *gap = hit.map(|hit| hit.block);
            }
        }
        pins
    }
}
