//! What happened, and which promises were broken. A broken one does not end the run.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io::{self, Write},
    time::{Duration, Instant},
};

/// Later violations of a kind are only counted.
const MOST_SHOWN: u64 = 20;
const VIOLATIONS: &str = "violations";

pub struct Tally {
    started: Instant,
    counts: RefCell<BTreeMap<String, u64>>,
    longest_attempt: Cell<Duration>,
}

impl Tally {
    pub fn new() -> Self {
        Self { started: Instant::now(), counts: <_>::default(), longest_attempt: <_>::default() }
    }

    /// Unlike `eprintln!`, this is shown at once. The processes' logs are shown after a failure.
    pub fn say(&self, line: &str) {
        let (time, seconds) = (jiff::Timestamp::now(), self.started.elapsed().as_secs_f64());
        writeln!(io::stderr(), "{} {seconds:6.1} s  {line}", time.strftime("%T")).unwrap();
    }

    pub fn count(&self, what: &str) {
        self.add(what, 1);
    }

    pub fn add(&self, what: &str, amount: u64) {
        *self.counts.borrow_mut().entry(what.to_owned()).or_default() += amount;
    }

    pub fn get(&self, what: &str) -> u64 {
        self.counts.borrow().get(what).copied().unwrap_or_default()
    }

    pub fn time_attempt(&self, length: Duration) {
        self.longest_attempt.set(self.longest_attempt.get().max(length));
    }

    pub fn violation(&self, kind: &str, details: &str) {
        let name = format!("{VIOLATIONS}: {kind}");
        self.count(VIOLATIONS);
        self.count(&name);
        if self.get(&name) <= MOST_SHOWN {
            self.say(&format!("VIOLATION: {kind}: {details}"));
        }
    }

    pub fn violations(&self) -> u64 {
        self.get(VIOLATIONS)
    }

    pub fn report(&self) {
        for (what, count) in self.counts.borrow().iter() {
            self.say(&format!("{count:>9}  {what}"));
        }
        self.say(&format!("the longest attempt took {:.1?}", self.longest_attempt.get()));
    }
}
