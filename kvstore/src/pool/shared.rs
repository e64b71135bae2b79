//! What the pool, its guards and its threads share: the ledger, behind one lock.
//!
//! The lock is never held across I/O or a checksum. An allocation can still wait for the disk, on the
//! compute thread too: up to 200 ms, when only unsaved blocks are left to evict.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::{PoolFull, catalog::Standing, dram::Frame, ledger::Ledger};

/// How long an allocation waits for write-behind before it drops an unsaved block.
const PATIENCE: Duration = Duration::from_millis(200);

pub(super) struct State {
    pub ledger: Ledger,
    /// A lookup is reading from disk, so writes should wait.
    pub restoring: bool,
    /// Allocations that are waiting for a write, so writes should not.
    pub starved: usize,
    /// The disk has failed or kept an allocation waiting, and has not finished a write since.
    pub stalled: bool,
    pub failed_writes: u64,
    pub closing: bool,
}

pub(super) struct Shared {
    pub state: Mutex<State>,
    /// Wakes write-behind.
    pub work: Condvar,
    /// Wakes those who wait for write-behind.
    pub progress: Condvar,
}

impl Shared {
    pub fn new(ledger: Ledger) -> Self {
        let state = State {
            ledger,
            restoring: false,
            starved: 0,
            stalled: false,
            failed_writes: 0,
            closing: false,
        };
        Self { state: Mutex::new(state), work: Condvar::new(), progress: Condvar::new() }
    }

    /// Makes a change that may leave write-behind something to do.
    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state.ledger);
        if !state.ledger.is_durable() {
            self.work.notify_one();
        }
        result
    }

    pub fn take_frame(&self) -> Result<Frame, PoolFull> {
        let deadline = Instant::now() + PATIENCE;
        let mut state = self.state.lock();
        loop {
            if let Some(frame) = state.ledger.dram.take(Standing::Spare) {
                return Ok(frame);
            }
            if state.stalled || state.ledger.dram.available() == 0 {
                return state.ledger.dram.take(Standing::Unsaved).ok_or(PoolFull);
            }
            state.starved += 1;
            self.work.notify_one();
            let waited = self.progress.wait_until(&mut state, deadline);
            state.starved -= 1;
            state.stalled |= waited.timed_out();
        }
    }
}
