//! `hearth bench nvme`: the pool's disk tier alone, on files of its own that it deletes again.

mod scale;
mod speed;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use hearth_kvstore::NvmeConfig;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    case: Case,
    /// A folder on the drive to measure; repeat it for several drives
    #[arg(long = "dir", value_name = "DIR", default_value = ".", global = true)]
    dirs: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Case {
    /// Time writes and reads of blocks of one size
    Speed(speed::Args),
    /// Measure restart time, memory and pauses with a million blocks
    Scale(scale::Args),
}

/// Named results, in the order in which to show them.
type Figures = Map<String, Value>;

fn named<const COUNT: usize>(figures: [(&str, f64); COUNT]) -> Figures {
    figures.map(|(name, value)| (name.into(), output::round(value, 3).into())).into_iter().collect()
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let figures = match &args.case {
        Case::Speed(speed) => speed::run(speed, &args.dirs)?,
        Case::Scale(scale) => scale::run(scale, &args.dirs)?,
    };
    if args.json {
        output::print_json(&Value::Object(figures))?;
    } else {
        let rows: Vec<_> =
            figures.into_iter().map(|(name, value)| [name, value.to_string()]).collect();
        output::print(&output::table(&rows))?;
    }
    Ok(())
}

/// A tier in temporary folders.
struct Scratch {
    config: NvmeConfig,
    _folders: Vec<TempDir>,
}

impl Scratch {
    /// Makes folders for a tier with room for at least `blocks`.
    fn new(dirs: &[PathBuf], blocks: usize, block_bytes: usize) -> anyhow::Result<Self> {
        let share_bytes = padded(block_bytes).saturating_mul(blocks.div_ceil(dirs.len()) as u64);
        let folder = |dir: &PathBuf| {
            let disk = rustix::fs::statvfs(dir)?;
            let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
            // A file system with no fixed size reports a size of zero.
            ensure!(
                disk.f_blocks == 0 || free_bytes > share_bytes,
                "it needs {}",
                ByteSize(share_bytes)
            );
            Ok(TempDir::with_prefix_in("hearth-bench-", dir)?)
        };
        let folders = dirs.iter().map(|dir| {
            folder(dir).with_context(|| format!("cannot run the benchmark in {}", dir.display()))
        });
        let folders = folders.collect::<anyhow::Result<Vec<_>>>()?;
        let config = NvmeConfig {
            dirs: folders.iter().map(|folder| folder.path().into()).collect(),
            capacity_bytes: share_bytes.saturating_mul(dirs.len() as u64),
            write_bytes_per_second: None,
        };
        Ok(Self { config, _folders: folders })
    }
}

/// The room that a block takes on every tier.
fn padded(block_bytes: usize) -> u64 {
    block_bytes.next_multiple_of(4096) as u64
}
