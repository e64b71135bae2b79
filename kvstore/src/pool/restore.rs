//! Brings blocks back from NVMe.
//!
//! A block is published only after its checksum has passed. It is read once, however many callers
//! ask for it. The other callers wait, and meanwhile hold nothing that anybody else waits for.

use super::{
    Hit, Pinned,
    disk::Disk,
    readers::{Claim, Loaded},
    shared::{Deadline, State},
};
use crate::{BlockId, Departure, Tier, dram::Purpose, ledger::Origin};

/// Blocks are claimed and published this many at a time, while the readers work on the others.
const SLICE_BLOCKS: usize = 256;

/// How far down a list of ids to go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    FirstMiss,
    End,
}

/// One call's progress.
struct Restore<'a> {
    disk: &'a Disk,
    ids: &'a [BlockId],
    reach: Reach,
    purpose: Purpose,
    hits: Vec<Option<Hit>>,
    /// Positions from here on are not wanted.
    end: usize,
    deadline: Deadline,
}

impl Disk {
    /// Pins the blocks that can be had, from either tier.
    pub fn restore(&self, ids: &[BlockId], reach: Reach, purpose: Purpose) -> Vec<Option<Hit>> {
        let (hits, deadline) = (vec![None; ids.len()], Deadline::default());
        let mut restore =
            Restore { disk: self, ids, reach, purpose, hits, end: ids.len(), deadline };
        let mut open: Vec<_> = (0..ids.len()).collect();
        while !open.is_empty() {
            let (mut errands, mut awaited) = (Vec::new(), Vec::new());
            for positions in open.chunks(SLICE_BLOCKS) {
                let claims = restore.claim(positions, &mut awaited);
                errands.extend((!claims.is_empty()).then(|| self.begin_reads(claims)));
            }
            errands.iter().for_each(|errand| restore.publish(self.end_reads(errand)));
            restore.wait_for(&awaited);
            open = awaited;
        }
        restore.hits
    }
}

impl Restore<'_> {
    /// Pins what is in DRAM, and takes memory for what is not: in order, so that the last of it goes
    /// to the earliest blocks. Blocks that others are reading are `awaited`.
    fn claim(&mut self, positions: &[usize], awaited: &mut Vec<usize>) -> Vec<Claim> {
        let shared = &self.disk.drives.shared;
        let mut claims = Vec::new();
        let mut state = shared.state.lock();
        for &position in positions {
            if position >= self.end {
                break;
            }
            let id = self.ids[position];
            if let Some(block) = state.ledger.pin(&id, self.purpose) {
                self.hits[position] = Some(hit(Pinned::new(shared, block), Tier::Dram));
                continue;
            }
            if state.nvme().is_being_read(&id) {
                awaited.push(position);
                continue;
            }
            if let Some(place) = state.nvme().begin_read(&id) {
                if let Some(room) =
                    shared.take_room(&mut state, place.block_bytes, &mut self.deadline)
                {
                    claims.push(Claim { position, id, place, room });
                    continue;
                }
                state.nvme().end_read(&id);
                shared.loaded.notify_all();
            }
            if self.reach == Reach::FirstMiss {
                self.end = position;
            }
        }
        state.restoring += usize::from(!claims.is_empty());
        shared.offer_work(&state);
        claims
    }

    fn publish(&mut self, loaded: Vec<Loaded>) {
        let shared = &self.disk.drives.shared;
        let mut damaged = 0;
        let mut state = shared.state.lock();
        for (Claim { position, id, room, .. }, record) in loaded {
            state.nvme().end_read(&id);
            if let Some(record) = record {
                let origin = Origin::Restored(self.purpose);
                let block = state.ledger.publish(room, record.key, Some(record.checksum), origin);
                self.hits[position] = Some(hit(Pinned::new(shared, block), Tier::Nvme));
            } else {
                state.nvme().discard(&id, Departure::Damaged);
                state.ledger.dram.give_back(room);
                damaged += 1;
            }
        }
        state.restoring -= 1;
        shared.offer_work(&state);
        shared.loaded.notify_all();
        drop(state);
        if damaged > 0 {
            tracing::warn!(blocks = damaged, "dropped damaged blocks from the NVMe tier");
        }
    }

    fn wait_for(&self, positions: &[usize]) {
        let shared = &self.disk.drives.shared;
        for &position in positions {
            let is_being_read = |state: &mut State| state.nvme().is_being_read(&self.ids[position]);
            shared.loaded.wait_while(&mut shared.state.lock(), is_being_read);
        }
    }
}

fn hit(block: Pinned, tier: Tier) -> Hit {
    Hit { tokens: block.key().tokens().len(), block, tier }
}
