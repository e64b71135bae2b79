//! Whether the folders can be written, take direct I/O, and have room for the NVMe tier.
//!
//! A folder that does not exist yet is judged by the nearest one above it, and is not created.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use memmap2::MmapMut;
use rustix::fs::{OFlags, statfs, statvfs};
use tempfile::NamedTempFile;

use super::Finding;
use crate::roles::PoolOptions;
use crate::size::Size;

const DISK: &str = "disk";
const DIRECT: &str = "o_direct";
const PAGE_BYTES: usize = 4096;
const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
/// Below this, sessions will soon fill the disk.
const LEAST_FREE: ByteSize = ByteSize::mib(256);

pub fn check(data_dir: &Path, pool: &PoolOptions) -> Vec<Finding> {
    let drives = match pool.nvme {
        Some(Size(0)) => Vec::new(),
        _ if pool.nvme_dir.is_empty() => vec![data_dir.to_owned()],
        _ => pool.nvme_dir.clone(),
    };
    let mut findings = Vec::new();
    if !drives.iter().any(|drive| drive == data_dir) {
        findings.push(or_unusable(data_dir, check_room(data_dir, 0)));
    }
    for drive in &drives {
        let wanted_bytes = pool.nvme.map_or(0, |Size(bytes)| still_wanted(drive, &drives, bytes));
        findings.push(or_unusable(drive, check_room(drive, wanted_bytes)));
        findings.extend(check_direct(drive).ok());
    }
    if drives.is_empty() {
        findings.push(Finding::skipped(DIRECT, "--nvme is 0"));
    }
    findings
}

fn nearest(folder: &Path) -> &Path {
    folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."))
}

fn or_unusable(folder: &Path, finding: io::Result<Finding>) -> Finding {
    finding.unwrap_or_else(|error| {
        let detail = format!("cannot write in {}: {}", folder.display(), error.kind());
        Finding::failed(DISK, detail, "Let this user write there, or name another folder.")
    })
}

/// What the tier has yet to write to the disk that `drive` is on, which other drives may share.
fn still_wanted(drive: &Path, drives: &[PathBuf], tier_bytes: u64) -> u64 {
    let disk = |folder: &Path| nearest(folder).metadata().ok().map(|metadata| metadata.dev());
    let share_bytes = tier_bytes / drives.len() as u64;
    let neighbours = drives.iter().filter(|other| disk(other) == disk(drive));
    neighbours.map(|other| share_bytes.saturating_sub(PoolOptions::held_bytes(other))).sum()
}

fn check_room(folder: &Path, wanted_bytes: u64) -> io::Result<Finding> {
    NamedTempFile::new_in(nearest(folder))?;
    let disk = statvfs(nearest(folder))?;
    let free = ByteSize(disk.f_bavail.saturating_mul(disk.f_frsize));
    let detail = format!("{} has {free} free", folder.display());
    Ok(if ByteSize(wanted_bytes) > free {
        let detail = format!("{detail}, and --nvme needs {}", ByteSize(wanted_bytes));
        Finding::failed(DISK, detail, "Lower --nvme, or add a drive with --nvme-dir.")
    } else if free < LEAST_FREE {
        Finding::warning(DISK, detail, "Free some space, or name another folder.")
    } else {
        Finding::ok(DISK, detail)
    })
}

fn check_direct(folder: &Path) -> io::Result<Finding> {
    const REMEDY: &str = "Name a local ext4 or XFS drive with --nvme-dir.";
    let (name, file) = (folder.display(), NamedTempFile::new_in(nearest(folder))?);
    if statfs(file.path())?.f_type == TMPFS_MAGIC {
        return Ok(Finding::warning(DIRECT, format!("{name} is in memory (tmpfs)"), REMEDY));
    }
    let page = MmapMut::map_anon(PAGE_BYTES)?;
    let direct = File::options().write(true).custom_flags(OFlags::DIRECT.bits() as i32).open(&file);
    Ok(match direct.and_then(|mut direct| direct.write_all(&page)) {
        Ok(()) => Finding::ok(DIRECT, format!("{name} takes direct I/O")),
        Err(error) => Finding::warning(
            DIRECT,
            format!("{name} takes no direct I/O: {}", error.kind()),
            REMEDY,
        ),
    })
}
