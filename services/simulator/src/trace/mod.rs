//! Recorded traffic, as requests whose prompts are lists of block hashes.
//!
//! Mooncake's traces, WEKA's session files and sessions with runs of hashes are told apart by their
//! fields. A trace that has been read is within every limit, so a replay needs no checks.

mod file;
mod hashes;
mod record;
#[cfg(test)]
mod tests;

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use hashes::Hashes;
use hearth_kvstore::{BlockId, Stop};
use record::{Record, Source};

/// The time over which sessions start if their files do not say when.
pub const DEFAULT_SPREAD: Duration = Duration::from_secs(2 * 3600);

/// A few bytes can name a long run of blocks, so the size of a file does not bound its replay.
const MAX_TRACE_BLOCKS: u64 = 1 << 32;

/// Requests in the order of their arrival.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// The tokens that one hash stands for.
    pub block_tokens: u64,
    /// Zero if the trace does not say which requests belong together.
    pub sessions: usize,
    /// There is at least one request, and the first arrives at zero.
    pub requests: Vec<Request>,
}

/// One call of the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// Below [`Trace::sessions`]. A subagent has its parent's.
    pub session: Option<usize>,
    /// The time since the start of the trace.
    pub arrival: Duration,
    /// How long the recorded server took, or zero. [`stop`](Self::stop) is not known before that.
    pub api_time: Duration,
    /// The last block may hold fewer, and a few at the end may be in no block.
    pub prompt_tokens: u64,
    /// The length of the reply.
    pub output_tokens: u64,
    /// Why the reply ended.
    pub stop: Stop,
    /// Whether an agent, not a person, started this conversation.
    pub subagent: bool,
    /// Equal hashes mean equal blocks only within one scope.
    scope: u64,
    hashes: Hashes,
}

/// Why a trace was refused.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// The file or folder could not be read.
    #[error("cannot read {}", path.display())]
    Unreadable {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        source: io::Error,
    },
    /// It is in no known form, or past a limit.
    #[error("{}, line {line}: {problem}", path.display())]
    Malformed {
        /// The file.
        path: PathBuf,
        /// Counted from 1.
        line: usize,
        /// What is wrong there.
        problem: String,
    },
    /// There is nothing to replay.
    #[error("{} holds no requests", .0.display())]
    Empty(PathBuf),
}

impl Request {
    /// One id for each `group` blocks of the prompt, leaving out an incomplete group. As with real
    /// ids, each one names the whole prefix that it ends.
    pub fn block_ids(&self, group: usize) -> Vec<BlockId> {
        self.hashes.block_ids(self.scope, group)
    }
}

impl Trace {
    /// Reads a file, or the `.json` and `.jsonl` files of a folder.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        Self::read_spread(path.as_ref(), DEFAULT_SPREAD)
    }

    /// As [`read`](Self::read). Sessions with no recorded start begin at even steps over `spread`.
    pub fn read_spread(path: &Path, spread: Duration) -> Result<Self, TraceError> {
        let mut draft = Draft::default();
        for (index, path) in file::list(path)?.iter().enumerate() {
            file::read_records(path, |record| draft.add(record, index as u64))?;
        }
        draft.finish(spread).ok_or_else(|| TraceError::Empty(path.into()))
    }

    /// How many different hashes the trace has: the blocks that a pool with no limit would hold.
    pub(crate) fn distinct_blocks(&self) -> u64 {
        hashes::count_distinct(self.requests.iter().map(|request| (request.scope, &request.hashes)))
    }
}

/// A trace while it is being read.
#[derive(Default)]
struct Draft {
    trace: Trace,
    blocks: u64,
    /// The sessions with no recorded start, in order.
    unplaced: Vec<usize>,
}

impl Draft {
    fn add(&mut self, record: Record, file: u64) -> Result<(), String> {
        let trace = &mut self.trace;
        let Source { block_tokens, is_session, has_start, requests } =
            record.into_source(file, trace.sessions)?;
        if trace.block_tokens != 0 && trace.block_tokens != block_tokens {
            let earlier = trace.block_tokens;
            return Err(format!("blocks of {block_tokens} tokens follow blocks of {earlier}"));
        }
        self.blocks += requests.iter().map(|request| request.hashes.len()).sum::<u64>();
        if self.blocks > MAX_TRACE_BLOCKS {
            return Err(format!("the prompts have more than {MAX_TRACE_BLOCKS} blocks in all"));
        }
        if !has_start {
            self.unplaced.push(trace.sessions);
        }
        trace.block_tokens = block_tokens;
        trace.sessions += usize::from(is_session);
        trace.requests.extend(requests);
        Ok(())
    }

    fn finish(self, spread: Duration) -> Option<Trace> {
        let Self { mut trace, unplaced, .. } = self;
        for request in &mut trace.requests {
            if let Some(Ok(place)) = request.session.map(|index| unplaced.binary_search(&index)) {
                let start = spread.mul_f64(place as f64 / unplaced.len() as f64);
                request.arrival = request.arrival.saturating_add(start);
            }
        }
        trace.requests.sort_by_key(|request| request.arrival);
        let first = trace.requests.first()?.arrival;
        for request in &mut trace.requests {
            request.arrival -= first;
        }
        Some(trace)
    }
}
