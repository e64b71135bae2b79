//! What a great many blocks cost: time to restart, memory, and pauses for whoever else uses the pool.
//!
//! The blocks are chains of tokens, as an engine writes them. They are small, as only their number
//! matters here.

use std::{
    env,
    fs::{self, File},
    num::NonZeroUsize,
    ops::Range,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use hearth_kvstore::{
    BLOCK_TOKENS, BlockId, Chain, KeyRoot, NvmeConfig, OpenError, Pool, PoolConfig, Scope, Token,
};

use super::{Figures, Scratch, named};

#[derive(clap::Args)]
pub struct Args {
    /// Blocks on disk. Each takes 4 KiB
    #[arg(long, default_value = "1000000")]
    blocks: NonZeroUsize,
    /// Blocks in each chain
    #[arg(long, default_value = "100", value_parser = clap::value_parser!(u16).range(1..=1024))]
    chain_blocks: u16,
    /// The second half of the benchmark: reopens the folders with this capacity
    #[arg(long, hide = true)]
    restart_with: Option<u64>,
}

const BLOCK_BYTES: usize = 4096;
const DRAM_BYTES: u64 = 8 << 20;
/// The tier is filled as fast as the CPUs allow. Eviction is then timed with this pause for each block:
/// 10,000 a second, which at an engine's block size is more than a drive takes.
const STEADY_INTERVAL: Duration = Duration::from_micros(100);
const PROBE_INTERVAL: Duration = Duration::from_millis(1);
/// Existence checks are timed on a sample of about this many ids, in batches of 1,024.
const CHECKED_IDS: usize = 1 << 20;

pub fn run(args: &Args, dirs: &[PathBuf]) -> anyhow::Result<Figures> {
    let work = Chains { blocks_each: args.chain_blocks.into() };
    let chains = args.blocks.get().div_ceil(work.blocks_each);
    let evicting_chains = chains..chains + chains.div_ceil(20);
    if let Some(capacity_bytes) = args.restart_with {
        let nvme = NvmeConfig { dirs: dirs.to_vec(), capacity_bytes, write_bytes_per_second: None };
        return restart(nvme, &work.tokens(evicting_chains.end - 1));
    }
    let scratch = Scratch::new(dirs, chains.saturating_mul(work.blocks_each), BLOCK_BYTES)?;
    let baseline_bytes = anonymous_bytes()?;
    let pool = open(scratch.config.clone())?;
    let (stored, filling) = probe(&pool, || work.store(&pool, 0..chains, Duration::ZERO));
    stored?;
    let (stored, evicting) = probe(&pool, || work.store(&pool, evicting_chains, STEADY_INTERVAL));
    stored?;
    let mut figures = named([
        ("blocks", stored_blocks(&pool)),
        ("filling_p99_ms", filling.milliseconds(0.99)),
        ("filling_max_ms", filling.milliseconds(1.0)),
        ("evicting_p99_ms", evicting.milliseconds(0.99)),
        ("evicting_max_ms", evicting.milliseconds(1.0)),
        ("bytes_per_block", bytes_per_block(&pool, baseline_bytes)?),
    ]);
    drop(pool);
    figures.extend(restart_in_another_process(args, &scratch.config)?);
    Ok(figures)
}

fn restart_in_another_process(args: &Args, nvme: &NvmeConfig) -> anyhow::Result<Figures> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["bench", "nvme", "scale", "--json"]).stderr(Stdio::inherit());
    command.arg(format!("--blocks={}", args.blocks));
    command.arg(format!("--chain-blocks={}", args.chain_blocks));
    command.arg(format!("--restart-with={}", nvme.capacity_bytes));
    for dir in &nvme.dirs {
        drop_from_page_cache(dir)?;
        command.arg("--dir").arg(dir);
    }
    serde_json::from_slice(&command.output()?.stdout).context("the restart failed")
}

fn restart(nvme: NvmeConfig, newest_tokens: &[Token]) -> anyhow::Result<Figures> {
    let (baseline_bytes, started) = (anonymous_bytes()?, Instant::now());
    let pool = open(nvme)?;
    let restart = started.elapsed();
    let cut = &newest_tokens[..newest_tokens.len() - 5];
    ensure!(pool.lookup(&chain(), cut).tokens() == cut.len(), "a chain was lost");
    let bytes_per_block = bytes_per_block(&pool, baseline_bytes)?;

    let (snapshot, watching) = probe(&pool, || pool.watch().drain());
    let mut ids: Vec<_> = snapshot.events.iter().map(|event| event.id).take(CHECKED_IDS).collect();
    // Ids are hashes, so this shuffles them.
    ids.sort_unstable();
    let started = Instant::now();
    let found: usize = ids.chunks(1024).map(|ids| pool.locate(ids).iter().flatten().count()).sum();
    Ok(named([
        ("million_exists_per_s", found as f64 / started.elapsed().as_secs_f64() / 1e6),
        ("snapshot_max_ms", watching.milliseconds(1.0)),
        ("restart_s", restart.as_secs_f64()),
        ("restarted_blocks", stored_blocks(&pool)),
        ("restarted_bytes_per_block", bytes_per_block),
    ]))
}

fn open(nvme: NvmeConfig) -> Result<Pool, OpenError> {
    Pool::open(PoolConfig { nvme: Some(nvme), ..PoolConfig::new(BLOCK_BYTES, DRAM_BYTES) })
}

fn stored_blocks(pool: &Pool) -> f64 {
    pool.usage().last().map_or(0, |nvme| nvme.used_bytes) as f64 / BLOCK_BYTES as f64
}

/// All that the process has gained but the arena: RocksDB, threads and the allocator's slack too.
fn bytes_per_block(pool: &Pool, baseline_bytes: u64) -> anyhow::Result<f64> {
    Ok(anonymous_bytes()?.saturating_sub(baseline_bytes + DRAM_BYTES) as f64 / stored_blocks(pool))
}

struct Chains {
    blocks_each: usize,
}

impl Chains {
    fn tokens(&self, number: usize) -> Vec<Token> {
        (0..self.blocks_each * BLOCK_TOKENS)
            .map(|position| (number + position * 7919) as Token)
            .collect()
    }

    fn store(&self, pool: &Pool, numbers: Range<usize>, interval: Duration) -> anyhow::Result<()> {
        for number in numbers {
            let keys = chain().keys(&self.tokens(number));
            let rooms = pool.allocate_many(&vec![BLOCK_BYTES; keys.len()]);
            ensure!(rooms.len() == keys.len(), "the disk has stalled");
            let blocks = rooms.into_iter().zip(keys).map(|(room, key)| (room, key, None));
            pool.release(pool.publish_many(blocks.collect()));
            thread::sleep(interval * self.blocks_each as u32);
        }
        pool.flush();
        Ok(())
    }
}

fn chain() -> Chain {
    let scope = Scope::new("bench");
    Chain::new(KeyRoot::from_bytes([0; 32]), scope)
}

/// How long single existence checks took, shortest first.
struct Waits(Vec<Duration>);

impl Waits {
    fn milliseconds(&self, quantile: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * quantile) as usize].as_secs_f64() * 1e3
    }
}

/// Checks for a block every millisecond while `work` runs.
fn probe<T>(pool: &Pool, work: impl FnOnce() -> T) -> (T, Waits) {
    let (done, mut waits) = (AtomicBool::new(false), Vec::new());
    let result = thread::scope(|scope| {
        scope.spawn(|| {
            while waits.is_empty() || !done.load(Ordering::Relaxed) {
                let started = Instant::now();
                pool.locate(&[BlockId::from_bytes([0; 32])]);
                waits.push(started.elapsed());
                thread::sleep(PROBE_INTERVAL);
            }
        });
        let result = work();
        done.store(true, Ordering::Relaxed);
        result
    });
    waits.sort_unstable();
    (result, Waits(waits))
}

/// The process's resident memory, less mapped files.
fn anonymous_bytes() -> anyhow::Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    Ok(line.context("cannot read this process's memory use")?.trim().parse::<u64>()? * 1024)
}

/// So that the restart reads from the disk, as it would after a reboot.
fn drop_from_page_cache(path: &Path) -> anyhow::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| drop_from_page_cache(&entry?.path()));
    }
    let file = File::open(path)?;
    file.sync_all()?;
    Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
}
