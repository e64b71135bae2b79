//! Lets an index elsewhere follow the pool. Applying each drain in order gives exactly the blocks
//! that the pool held at the latest one.
//!
//! A snapshot takes the lock for one slice of the blocks at a time. A block that came or went
//! meanwhile is in the journal, and its last event there overrules the slices.

use std::{collections::HashMap, iter, sync::Arc};

use parking_lot::MutexGuard;

use super::shared::Shared;
use crate::{
    BlockEvent,
    hbm::Follower,
    journal::{Cursor, Journal},
    ledger::Ledger,
};

const SLICE_BLOCKS: usize = 4096;

/// What happened since the last [`Watch::drain`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Forget everything first: `events` is a snapshot.
    pub reset: bool,
    /// The changes, in order within each tier.
    pub events: Vec<BlockEvent>,
}

/// A reader of the pool's block events.
pub struct Watch {
    shared: Arc<Shared>,
    /// How far each tier has been read. It is `None` until the first drain.
    cursors: Option<Vec<Cursor>>,
    hbm: Follower,
}

impl Watch {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, cursors: None, hbm: Follower::default() }
    }

    /// Waits for no I/O. The first drain is a snapshot, and so is one that has fallen too far behind.
    pub fn drain(&mut self) -> Changes {
        let hbm = self.shared.hbm.get().cloned();
        let in_host = advance(&mut self.cursors, &mut self.shared.state.lock().ledger);
        let in_hbm = hbm.as_ref().map_or(Some(Vec::new()), |hbm| self.hbm.advance(hbm));
        if let Some((mut events, in_hbm)) = in_host.zip(in_hbm) {
            events.extend(in_hbm);
            return Changes { reset: false, events };
        }
        // Longer slices leave fewer pauses in which to fall behind, and in the end none.
        let mut slice_blocks = SLICE_BLOCKS;
        loop {
            if let Some(mut events) = self.snapshot(slice_blocks) {
                events.extend(hbm.iter().flat_map(|hbm| self.hbm.snapshot(hbm)));
                return Changes { reset: true, events };
            }
            slice_blocks *= 8;
        }
    }

    /// `None` if the journal overflowed between two slices.
    fn snapshot(&mut self, slice_blocks: usize) -> Option<Vec<BlockEvent>> {
        let (mut events, mut removed_last) = (Vec::new(), HashMap::new());
        for start in (0..).step_by(slice_blocks) {
            let places = start..start + slice_blocks;
            let mut state = self.shared.state.lock();
            let meanwhile = advance(&mut self.cursors, &mut state.ledger);
            let Ledger { dram, nvme } = &state.ledger;
            let stored = nvme.iter().flat_map(|nvme| nvme.snapshot(places.clone()));
            let slice: Vec<_> = dram.catalog.snapshot(places.clone()).chain(stored).collect();
            let end = dram
                .catalog
                .tree()
                .places()
                .max(nvme.as_ref().map_or(0, |nvme| nvme.tree().places()));
            MutexGuard::unlock_fair(state);

            if start > 0 {
                removed_last
                    .extend(meanwhile?.iter().map(|event| ((event.id, event.tier), event.removed)));
            }
            events.extend(slice);
            if places.end >= end {
                break;
            }
        }
        events.retain(|event| !removed_last.contains_key(&(event.id, event.tier)));
        let present = removed_last.into_iter().filter(|(_, removed)| !removed);
        events.extend(present.map(|((id, tier), removed)| BlockEvent { id, tier, removed }));
        Some(events)
    }
}

fn journals(ledger: &mut Ledger) -> impl Iterator<Item = &mut Journal> {
    iter::once(&mut ledger.dram.catalog.journal)
        .chain(ledger.nvme.as_mut().map(|nvme| &mut nvme.journal))
}

/// Moves the cursors to the end. Returns the events that they passed, if all are still kept.
fn advance(cursors: &mut Option<Vec<Cursor>>, ledger: &mut Ledger) -> Option<Vec<BlockEvent>> {
    let starts = cursors.replace(journals(ledger).map(|journal| journal.end()).collect())?;
    let mut events = Vec::new();
    for (journal, start) in journals(ledger).zip(starts) {
        events.extend(journal.since(start)?);
    }
    Some(events)
}
