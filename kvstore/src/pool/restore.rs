//! Brings blocks back from NVMe, several at a time. A block is published only after its checksum
//! has passed.

use std::{sync::OnceLock, thread};

use parking_lot::Mutex;

use super::{Hit, Pinned, Writing, disk::Disk};
use crate::{
    BlockKey, Tier,
    ledger::{Ledger, Origin},
    nvme::Location,
};

/// Enough that the disk has a request waiting while other blocks are being checked.
const READS_IN_FLIGHT: usize = 4;

/// A block that is in DRAM, or has room there.
enum Claim {
    Resident(Pinned),
    Stored(Location, Writing),
}

impl Disk {
    /// The longest run of `keys` that can be had, from either tier.
    pub fn restore(&self, keys: &[BlockKey]) -> Vec<Hit> {
        let keys = &keys[..self.listed_run(keys)];
        if keys.is_empty() {
            return Vec::new();
        }
        let _turn = self.restore_turn.lock();
        self.set_restoring(true);
        let hits: Vec<OnceLock<Hit>> = keys.iter().map(|_| OnceLock::new()).collect();
        let queue = Mutex::new(keys.iter().zip(&hits));
        let read_until_miss = || {
            loop {
                // Claims are made in order, so that the last free slots go to the earliest blocks.
                let mut pending = queue.lock();
                let Some((key, place)) = pending.next() else { return };
                let Some(claim) = self.claim(key) else { return pending.by_ref().for_each(drop) };
                drop(pending);
                let Some(hit) = self.load(key, claim) else {
                    return queue.lock().by_ref().for_each(drop);
                };
                place.get_or_init(|| hit);
            }
        };
        thread::scope(|scope| {
            for _ in 1..READS_IN_FLIGHT.min(keys.len()) {
                // A thread that does not start leaves its share to the others.
                let _ = thread::Builder::new().spawn_scoped(scope, read_until_miss);
            }
            read_until_miss();
        });
        self.set_restoring(false);
        hits.into_iter().map_while(OnceLock::into_inner).collect()
    }

    /// One block, from either tier.
    pub fn restore_one(&self, key: &BlockKey) -> Option<Hit> {
        self.load(key, self.claim(key)?)
    }

    fn listed_run(&self, keys: &[BlockKey]) -> usize {
        let Ledger { dram, nvme } = &self.shared.state.lock().ledger;
        let stored = |id| nvme.as_ref().is_some_and(|nvme| nvme.catalog().contains(&id));
        keys.iter().take_while(|key| stored(key.id()) || dram.catalog().contains(&key.id())).count()
    }

    fn set_restoring(&self, restoring: bool) {
        self.shared.state.lock().restoring = restoring;
        self.shared.work.notify_one();
    }

    fn claim(&self, key: &BlockKey) -> Option<Claim> {
        if let Some(block) = Pinned::find(&self.shared, &key.id()) {
            return Some(Claim::Resident(block));
        }
        let location = self.shared.state.lock().ledger.nvme.as_mut()?.locate(&key.id())?;
        Some(Claim::Stored(location, Writing::allocate(&self.shared).ok()?))
    }

    fn load(&self, key: &BlockKey, claim: Claim) -> Option<Hit> {
        let (id, tokens) = (key.id(), key.tokens().len());
        let (location, mut slot) = match claim {
            Claim::Resident(block) => return Some(Hit { block, tokens, tier: Tier::Dram }),
            Claim::Stored(location, slot) => (location, slot),
        };
        if let Err(error) = self.slabs.read(&id, location, slot.frame_mut()) {
            if self.shared.update(|ledger| Some(ledger.nvme.as_mut()?.condemn(&id, location)))? {
                tracing::warn!(%id, %error, "dropped a damaged block from the NVMe tier");
            }
            return None;
        }
        Some(Hit { block: slot.publish_as(key, Origin::Restored), tokens, tier: Tier::Nvme })
    }
}
