//! Stops a transfer from another thread, or at a set time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

/// Asks the calls that were given it to return. Clones share one flag.
///
/// A call looks before every step of its I/O, and every 20 ms while it waits. It returns only once
/// nothing more will touch its blocks.
#[derive(Clone, Debug, Default)]
pub struct Cancel {
    cancelled: Arc<AtomicBool>,
    deadline: Option<Instant>,
    #[cfg(test)]
    steps_left: Option<Arc<std::sync::atomic::AtomicIsize>>,
}

impl Cancel {
    /// A signal that fires only when [`cancel`](Self::cancel) is called.
    pub fn new() -> Self {
        Self::default()
    }

    /// A signal that also fires by itself after `patience`.
    pub fn after(patience: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(patience), ..Self::default() }
    }

    /// A signal that fires once a call has taken this many steps.
    #[cfg(test)]
    pub(super) fn after_steps(steps: isize) -> Self {
        Self { steps_left: Some(Arc::new(steps.into())), ..Self::default() }
    }

    /// Takes effect for good.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        #[cfg(test)]
        if self.steps_left.as_ref().is_some_and(|left| left.fetch_sub(1, Ordering::Relaxed) <= 0) {
            return true;
        }
        self.cancelled.load(Ordering::Relaxed)
            || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}
