//! Whether the DRAM tier fits in memory, and may be locked there for RDMA.

use bytesize::ByteSize;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Finding;
use crate::size::Size;

pub fn check_size(dram_bytes: u64) -> Finding {
    let Size(memory_bytes) = Size::memory();
    let detail = format!("--dram {} of {}", ByteSize(dram_bytes), ByteSize(memory_bytes));
    if dram_bytes < memory_bytes {
        return Finding::ok("memory", detail);
    }
    Finding::failed("memory", detail, "Lower --dram, or raise the memory limit.")
}

pub fn check_lock(dram_bytes: u64, has_rdma: bool) -> Finding {
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    judge_lock(getrlimit(Resource::Memlock).current.filter(|_| !is_exempt), dram_bytes, has_rdma)
}

fn judge_lock(limit_bytes: Option<u64>, dram_bytes: u64, has_rdma: bool) -> Finding {
    const CHECK: &str = "memlock";
    let Some(limit) = limit_bytes.map(ByteSize) else { return Finding::ok(CHECK, "no limit") };
    if limit > ByteSize(dram_bytes) {
        return Finding::ok(CHECK, format!("{limit}, which is above --dram"));
    }
    if !has_rdma {
        return Finding::ok(CHECK, format!("{limit}; only RDMA needs more"));
    }
    let detail = format!("{limit}, and RDMA locks all {} of --dram", ByteSize(dram_bytes));
    Finding::warning(CHECK, detail, "Raise `ulimit -l`, or give the pod IPC_LOCK.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_low_limit_matters_only_for_rdma() {
        let cases = [(None, true), (Some(9), true), (Some(7), false), (Some(7), true)];
        let warnings =
            cases.map(|(limit, has_rdma)| judge_lock(limit, 8, has_rdma).remedy.is_some());
        assert_eq!(warnings, [false, false, false, true]);
    }
}
