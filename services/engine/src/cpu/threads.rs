//! Sharing a kernel's work between the compute threads.
//!
//! Work is claimed as threads become free, so one that the system preempts holds up little.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::Range,
    slice,
    sync::atomic::{AtomicUsize, Ordering},
};

use parking_lot::Mutex;

use super::crew;

/// Covers `0..items` with calls of `work` on runs that shrink towards one item: long runs
/// stream well from memory, and short last ones let the threads finish together.
pub fn for_each_run(items: usize, work: impl Fn(Range<usize>) + Sync) {
    if items <= 1 {
        return work(0..items);
    }
    let shares = 2 * crew::size();
    let end_from = |start: usize| items.min(start + ((items - start) / shares).max(1));
    let next = AtomicUsize::new(0);
    let claim = |start| (start < items).then(|| end_from(start));
    crew::share(&|| {
        while let Ok(start) = next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim) {
            work(start..end_from(start));
        }
    });
}

/// Calls `work` on each item, starting them in order.
pub fn for_each<Item>(items: impl Iterator<Item = Item> + Send, work: impl Fn(Item) + Sync) {
    if items.size_hint().1.is_some_and(|most| most <= 1) {
        return items.for_each(work);
    }
    let items = Mutex::new(items);
    let claim = || items.lock().next();
    crew::share(&|| {
        while let Some(item) = claim() {
            work(item);
        }
    });
}

/// An output whose parts are written by several threads, in a pattern that slices cannot express.
pub struct SharedOutput<'a> {
    start: *mut f32,
    length: usize,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: `part` is the only access, and its callers keep threads on different elements.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub fn new(values: &'a mut [f32]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), borrowed: PhantomData }
    }

    /// # Safety
    ///
    /// No other part that is in use may overlap this one.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub unsafe fn part(&self, offset: usize, length: usize) -> &mut [f32] {
        assert!(offset + length <= self.length);
        // SAFETY: the range is inside the borrowed slice, and the caller has it to itself.
        unsafe { slice::from_raw_parts_mut(self.start.add(offset), length) }
    }
}
