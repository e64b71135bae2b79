//! A pool's memory follows its capacity, and not the number of keys that it has seen. Memory is
//! measured for a whole process, so [`measured`] runs in one of its own.

use std::{env, fs, process::Command};

use hearth_kvstore::{Namespace, Part, Pool, PoolConfig};

const BLOCKS: u32 = 200_000;
/// The record of departures takes up to 5 MiB. One more node for each block would take 15.
const MOST_GROWTH_KIB: u64 = 8 << 10;

fn resident_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
#[ignore = "started by the other test"]
fn measured() {
    let pool = Pool::open(PoolConfig::store(256 << 10)).unwrap();
    // Nobody reads it, as when a scheduler is frozen.
    let _watch = pool.watch();
    // Each has a tenant of its own, and names a parent that never comes.
    let put = |number: u32| {
        let namespace = Namespace::new("model", "layout", &number.to_string());
        let key = |name: &[u8]| namespace.key(name, Part::default());
        let room = pool.allocate_many(&[1]).pop().unwrap();
        room.publish(key(b"child").with_parent(key(b"parent").id()));
    };
    (0..BLOCKS / 2).for_each(put);
    let before = resident_kib();
    (BLOCKS..2 * BLOCKS).for_each(put);
    let growth = resident_kib().saturating_sub(before);
    assert!(growth < MOST_GROWTH_KIB, "{growth} KiB");
}

#[test]
fn keys_that_have_left_take_no_more_memory() {
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args(["--exact", "churn::measured", "--ignored"]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}
