//! Lets an index elsewhere follow the pool. Applying each drain in order gives exactly the blocks
//! that the pool held at the latest one.

use std::sync::Arc;

use super::shared::Shared;
use crate::{BlockEvent, journal::Cursor, ledger::Ledger};

/// What happened since the last [`Watch::drain`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Forget everything first: `events` is a snapshot.
    pub reset: bool,
    /// In order within each tier.
    pub events: Vec<BlockEvent>,
}

/// A reader of the pool's block events.
pub struct Watch {
    shared: Arc<Shared>,
    /// One for each tier, from the first drain on.
    cursors: Option<Vec<Cursor>>,
}

impl Watch {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, cursors: None }
    }

    /// Never waits. The first drain is a snapshot, and so is one that has fallen too far behind.
    pub fn drain(&mut self) -> Changes {
        let Ledger { dram, nvme } = &self.shared.state.lock().ledger;
        let (dram, nvme) = (dram.catalog(), nvme.as_ref().map(|nvme| nvme.catalog()));
        let mut journals = vec![dram.journal()];
        journals.extend(nvme.map(|nvme| nvme.journal()));

        let ends = journals.iter().map(|journal| journal.end()).collect();
        let deltas = self.cursors.replace(ends).and_then(|cursors| {
            let deltas = journals.iter().zip(cursors).map(|(journal, from)| journal.since(from));
            deltas.collect::<Option<Vec<_>>>()
        });
        match deltas {
            Some(deltas) => {
                Changes { reset: false, events: deltas.into_iter().flatten().collect() }
            }
            None => {
                let stored = nvme.into_iter().flat_map(|nvme| nvme.snapshot());
                Changes { reset: true, events: dram.snapshot().chain(stored).collect() }
            }
        }
    }
}
