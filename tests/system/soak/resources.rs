//! What each process holds when no turn runs, which must be the same after the faults as before.

use std::{
    fs,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{fleet::Member, tally::Tally};
use crate::{
    http::total,
    server::{SHORT_PATIENCE, Server},
};

/// Longer than an idle thread of tokio's blocking pool lasts.
const SETTLING: Duration = Duration::from_secs(15);
/// Connections to peers, and their threads, are made on first use, and RocksDB's files come and go.
const SPARE_DESCRIPTORS: u64 = 12;
const SPARE_THREADS: u64 = 10;
/// For the bounded caches that report no size, such as RocksDB's, and the allocator's free lists.
const SPARE_KIB: u64 = 32 << 10;
/// Gauges that are zero at rest.
const BUSY: [&str; 4] = [
    "hearth_tier_pinned_bytes",
    "hearth_worker_prefills",
    "hearth_worker_decodes",
    "hearth_running_turns",
];

#[derive(Debug)]
pub struct Usage {
    descriptors: u64,
    threads: u64,
    /// Resident, and in no file on disk.
    memory_kib: u64,
    /// The part of that which a gateway reports for its conversations.
    cache_kib: u64,
}

impl Usage {
    async fn of(server: &Server) -> Self {
        let folder = format!("/proc/{}", server.process_id());
        let status = fs::read_to_string(format!("{folder}/status")).unwrap();
        let figure = |name| -> u64 {
            let rest = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            rest.split_whitespace().next().unwrap().parse().unwrap()
        };
        Self {
            descriptors: fs::read_dir(format!("{folder}/fd")).unwrap().count() as u64,
            threads: figure("Threads:"),
            memory_kib: figure("RssAnon:") + figure("RssShmem:"),
            cache_kib: total(server, "hearth_conversation_memory_bytes").await >> 10,
        }
    }

    fn is_within(&self, baseline: &Self) -> bool {
        self.descriptors <= baseline.descriptors + SPARE_DESCRIPTORS
            && self.threads <= baseline.threads + SPARE_THREADS
            && self.memory_kib + baseline.cache_kib
                <= baseline.memory_kib + self.cache_kib + SPARE_KIB
    }
}

/// Waits until nothing runs and nothing is pinned, and returns what each member then holds.
pub async fn at_rest(members: &[Member], tally: &Tally) -> Vec<Usage> {
    sleep(SETTLING).await;
    let (deadline, mut usages) = (Instant::now() + SHORT_PATIENCE, Vec::new());
    for member in members {
        for gauge in BUSY {
            while total(member.server(), gauge).await > 0 {
                if Instant::now() > deadline {
                    tally.violation("busy at rest", &format!("{gauge} of {}", member.name));
                    break;
                }
                sleep(Duration::from_millis(500)).await;
            }
        }
        usages.push(Usage::of(member.server()).await);
    }
    usages
}

pub async fn check_against(baseline: &[Usage], members: &[Member], tally: &Tally) {
    let usages = at_rest(members, tally).await;
    for ((member, before), after) in members.iter().zip(baseline).zip(usages) {
        let life = if member.is_mortal { "restarted" } else { "never killed" };
        tally.say(&format!("{} ({life}): from {before:?} to {after:?}", member.name));
        if !after.is_within(before) {
            tally.violation("holds more than it did", &member.name);
        }
    }
}
