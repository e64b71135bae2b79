//! What the tier, its guards, its thread and the pool share: the slab, and its state behind a lock.
//!
//! The lock is never held across a call of the device, nor together with the pool's.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{
    HbmError, Writing,
    slab::{Device, Layout},
    slots::{Slot, Slots},
};
use crate::{BlockId, Tier, TierUsage, catalog::Standing};

/// How long an allocation waits for write-through before it drops an unsaved block.
const PATIENCE: Duration = Duration::from_millis(20);
/// How long it waits in all, if what is left is being copied.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct State {
    pub slots: Slots,
    /// Write-through has found no room in DRAM, or kept an allocation waiting, and has not saved a
    /// block since.
    pub(super) stalled: bool,
    pub(super) stalls: u64,
    /// After it, no slot is handed out and no copy starts.
    pub(super) failure: Option<HbmError>,
    pub(super) closing: bool,
}

pub(crate) struct Shared {
    pub state: Mutex<State>,
    /// Wakes write-through.
    pub(super) work: Condvar,
    /// Wakes those who wait for it.
    pub(super) progress: Condvar,
    pub(super) device: Box<dyn Device>,
    pub(super) layout: Layout,
    /// Where the pool's arena starts.
    pub(super) arena_address: u64,
    /// The most blocks in one batch of copies.
    pub(super) batch_blocks: usize,
}

impl State {
    pub(super) fn new(slots: usize, slot_bytes: usize) -> Self {
        let slots = Slots::new(slots, slot_bytes);
        Self { slots, stalled: false, stalls: 0, failure: None, closing: false }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.closing || self.failure.is_some()
    }
}

impl Shared {
    pub(super) fn address(&self, slot: Slot) -> u64 {
        self.device.address() + (slot.0 * self.layout.slot_bytes) as u64
    }

    /// Up to `count` slots, in the order of their addresses.
    pub(super) fn take(self: &Arc<Self>, count: usize) -> Vec<Writing> {
        let started = Instant::now();
        let mut taken = Vec::new();
        let mut state = self.state.lock();
        while state.failure.is_none() {
            let (limit, wait) = match state.stalled {
                true => (Standing::Unsaved, LONGEST_WAIT),
                false => (Standing::Spare, PATIENCE),
            };
            let lacking = count - taken.len();
            taken.extend(std::iter::from_fn(|| state.slots.take(limit)).take(lacking));
            if taken.len() == count || state.slots.available() == 0 {
                break;
            }
            if self.progress.wait_until(&mut state, started + wait).timed_out() {
                if limit == Standing::Unsaved {
                    break;
                }
                state.stalled = true;
            }
        }
        drop(state);
        taken.sort_unstable();
        taken.into_iter().map(|slot| Writing::new(self, slot)).collect()
    }

    pub(super) fn fail(&self, error: HbmError) {
        self.state.lock().failure.get_or_insert_with(|| {
            tracing::error!(%error, "the HBM tier has failed");
            error
        });
        self.work.notify_one();
        self.progress.notify_all();
    }

    pub fn usage(&self) -> TierUsage {
        let Layout { hbm_bytes, slot_bytes, slots: capacity, .. } = self.layout;
        let slots = &self.state.lock().slots;
        TierUsage {
            tier: Tier::Hbm,
            capacity_bytes: hbm_bytes,
            used_bytes: (slots.used() * slot_bytes) as u64,
            pinned_bytes: ((capacity - slots.available()) * slot_bytes) as u64,
        }
    }

    /// Whether each block is here.
    pub fn contains(&self, ids: &[BlockId]) -> Vec<bool> {
        let catalog = &self.state.lock().slots.catalog;
        ids.iter().map(|id| catalog.contains(id)).collect()
    }

    /// Waits until write-through has caught up, or has found no room.
    pub fn flush(&self) {
        let mut state = self.state.lock();
        let stalls = state.stalls;
        self.progress.wait_while(&mut state, |state| {
            !state.slots.is_all_saved() && state.stalls == stalls && !state.has_ended()
        });
    }
}
