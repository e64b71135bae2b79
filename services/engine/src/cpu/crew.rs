//! The compute threads. They spin between the kernels of a step, and sleep between requests.
//!
//! A step is some 200 short kernels, so a barrier that waited for every thread would stall for a
//! time slice whenever the system ran something else on one core. Here the caller does the work
//! itself, others join if they are running, and it waits only for those who joined.
#![allow(unsafe_code)]

use std::{
    hint, mem,
    panic::{self, AssertUnwindSafe},
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};

/// Longer than the gap between two steps.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// After this many looks, a waiting thread offers its core to whatever else can run.
const SPINS_BEFORE_YIELD: usize = 256;

type Work = dyn Fn() + Sync;

/// Helpers hold the read lock while they run it.
static WORK: RwLock<Option<&'static Work>> = RwLock::new(None);
/// Raised each time there is new work.
static ROUND: AtomicU64 = AtomicU64::new(0);
static HELPER_PANICKED: AtomicBool = AtomicBool::new(false);
static CALLER: Mutex<()> = Mutex::new(());

/// With the caller, one thread for each physical core that the process may use.
static HELPERS: LazyLock<Vec<Thread>> = LazyLock::new(|| {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    let spawn = |_| thread::Builder::new().name("compute".into()).spawn(help).ok();
    let helpers = (1..candle_core::utils::get_num_threads().min(allowed)).filter_map(spawn);
    helpers.map(|helper| helper.thread().clone()).collect()
});

/// The number of threads, the caller included.
pub fn size() -> usize {
    HELPERS.len() + 1
}

/// Runs `work` on this thread, and on any helper that is free before that call has returned.
pub fn share(work: &(dyn Fn() + Sync)) {
    // Another engine has the helpers.
    let Some(_caller) = CALLER.try_lock() else { return work() };
    // SAFETY: helpers reach the reference only under the read lock. It is withdrawn below under the
    // write lock, also if `work` panics, and so before the borrow ends.
    post(Some(unsafe { mem::transmute::<&(dyn Fn() + Sync), &'static Work>(work) }));
    ROUND.fetch_add(1, Ordering::Release);
    HELPERS.iter().for_each(Thread::unpark);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    post(None);
    let helper_panicked = HELPER_PANICKED.swap(false, Ordering::Relaxed);
    result.unwrap_or_else(|payload| panic::resume_unwind(payload));
    assert!(!helper_panicked, "a compute thread panicked");
}

fn post(work: Option<&'static Work>) {
    let try_post = || !WORK.is_locked() && WORK.try_write().map(|mut slot| *slot = work).is_some();
    while !spin_until(try_post) {}
}

fn help() {
    let mut seen = 0;
    loop {
        let idle_since = Instant::now();
        while !spin_until(|| ROUND.load(Ordering::Acquire) != seen) {
            if idle_since.elapsed() > SPIN_TIME {
                thread::park();
            }
        }
        seen = ROUND.load(Ordering::Acquire);
        if let Some(work) = WORK.try_read().as_deref().and_then(Option::as_ref)
            && panic::catch_unwind(AssertUnwindSafe(work)).is_err()
        {
            HELPER_PANICKED.store(true, Ordering::Relaxed);
        }
    }
}

/// Returns true once `done` does, or yields the core and returns false.
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_BEFORE_YIELD {
        if done() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}
