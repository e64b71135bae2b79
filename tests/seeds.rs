//! Which seeds a fault campaign runs: `HEARTH_FAULT_SEEDS` of them, from `HEARTH_FAULT_SEED`.
//!
//! The campaigns of several crates include this file, so that one pair of variables steers them all.

use std::io::Write;

/// Shows the choice, also if the test passes. Without the variables it is the first `usual_count`.
pub fn seeds(usual_count: u64) -> impl Iterator<Item = u64> {
    let first = variable("HEARTH_FAULT_SEED", 1);
    let count = variable("HEARTH_FAULT_SEEDS", usual_count);
    writeln!(std::io::stderr().lock(), "{count} seeds from {first}").unwrap();
    (first..=u64::MAX).take(count as usize)
}

pub fn variable(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    std::env::var(name).map_or(default, parse)
}
