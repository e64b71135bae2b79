//! `kill -9` of a real process, which is this test binary running [`victim`].

use std::{
    env,
    io::{self, BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use hearth_kvstore::{OpenError, Pool};
use tempfile::tempdir;

use crate::fixture::*;

const DRAM_SLOTS: u64 = 16;
const NVME_SLOTS: u64 = 40;
const TOKENS: usize = 4 * 32 + 9;
/// Enough to reuse every slot several times.
const BUSY_SEQUENCES: u32 = 30;

/// Stores sequences, reports each, and never flushes.
#[test]
#[ignore = "started and killed by the other tests"]
fn victim() {
    let (Ok(dir), Ok(sequences)) = (env::var("VICTIM_DIR"), env::var("VICTIM_SEQUENCES")) else {
        return;
    };
    let pool = on_disk(Path::new(&dir), DRAM_SLOTS, NVME_SLOTS);
    for seed in 0..sequences.parse().unwrap() {
        store(&pool, &sequence(seed, TOKENS));
        println!("stored {seed}");
    }
    // Ends by itself if the parent does.
    io::stdin().lines().next();
}

fn kill_after(dir: &Path, sequences: u32, last_seed: u32, idle: Duration) {
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "crash::victim", "--ignored", "--nocapture"])
        .env("VICTIM_DIR", dir)
        .env("VICTIM_SEQUENCES", sequences.to_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let reached = lines.any(|line| line.unwrap().ends_with(&format!("stored {last_seed}")));
    thread::sleep(idle);
    let second = Pool::open(config(dir, DRAM_SLOTS, NVME_SLOTS));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(reached && matches!(second, Err(OpenError::InUse { .. })));
}

#[test]
fn every_block_and_tail_of_an_idle_pool_survives() {
    let dir = tempdir().unwrap();
    kill_after(dir.path(), 3, 2, Duration::from_secs(2));
    let pool = on_disk(dir.path(), DRAM_SLOTS, NVME_SLOTS);
    for seed in 0..3 {
        assert_eq!(cached(&pool, &sequence(seed, TOKENS)), TOKENS);
    }
}

#[test]
fn a_kill_among_writes_and_evictions_leaves_hits_that_are_right() {
    let dir = tempdir().unwrap();
    save(&on_disk(dir.path(), DRAM_SLOTS, NVME_SLOTS), &sequence(0, TOKENS));
    let mut hits = 0;
    for last_seed in [9, 13, 18, 22] {
        kill_after(dir.path(), BUSY_SEQUENCES, last_seed, Duration::ZERO);
        let pool = on_disk(dir.path(), DRAM_SLOTS, NVME_SLOTS);
        hits +=
            (0..BUSY_SEQUENCES).map(|seed| cached(&pool, &sequence(seed, TOKENS))).sum::<usize>();
    }
    assert!(hits > 0);
}
