//! A cluster in virtual time: the production index, placement, admission and eviction code, around
//! workers whose work is priced by a cost model. A run is a function of its inputs.

mod hardware;
mod memory;
mod outcome;
mod queue;
mod routing;
mod run;
mod scheduled;
#[cfg(test)]
mod tests;
mod worker;
mod workload;

use std::time::Duration;

pub use hardware::Hardware;
use hearth_kvstore::Eviction;
pub use outcome::Outcome;
pub use routing::{Baseline, Routing};
pub use workload::Workload;

use self::run::Run;

/// A cluster has capacity for a load if nine requests in ten get their first token within this.
pub const CAPACITY_TTFT: Duration = Duration::from_secs(10);

const MOST_WORKERS: usize = 1024;
const MOST_LOAD: f64 = 64.0;
/// The search for a capacity ends once it is known to this share.
const CAPACITY_PRECISION: f64 = 0.02;
/// How fast the search raises the load.
const CAPACITY_STEP: f64 = 1.5;
/// Far above any real rate.
const MOST_SECONDS: f64 = 10.0;
/// Later than any trace ends, and long before a clock overflows.
const LAST_SECOND: f64 = 1e11;

/// One configuration to simulate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cluster {
    /// Its workers.
    pub hardware: Hardware,
    /// Who places requests on them.
    pub routing: Routing,
    /// The policy of every tier, under every routing.
    pub eviction: Eviction,
    /// How many copies of the trace's sessions run. It need not be whole.
    pub load: f64,
}

/// Why a simulation was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClusterError {
    /// The trace is past a limit.
    #[error("a cluster is simulated on at most {0} distinct blocks")]
    TraceTooLarge(u64),
    /// There are no decode workers, or too many workers.
    #[error("a cluster needs a decode worker, and has at most {MOST_WORKERS} workers")]
    Workers,
    /// The load is out of range.
    #[error("the load must be above 0 and at most {MOST_LOAD}")]
    Load,
    /// A size that divides others is zero.
    #[error("DRAM, a token's KV and a chunk must each be larger than 0")]
    Empty,
    /// A rate is no short duration.
    #[error("every rate must be between 0 and {MOST_SECONDS} seconds")]
    Rate,
    /// Virtual time ran out.
    #[error("at these rates the trace would take more than {LAST_SECOND:e} seconds")]
    Endless,
}

impl Cluster {
    /// Serves the whole workload.
    pub fn run(&self, workload: &Workload) -> Result<Outcome, ClusterError> {
        self.check()?;
        let mut run = Run::new(self, workload);
        while run.advance()? {}
        Ok(run.outcome())
    }

    /// `None` as soon as more than a tenth of the requests are known to miss [`CAPACITY_TTFT`].
    fn run_within_capacity(&self, workload: &Workload) -> Result<Option<Outcome>, ClusterError> {
        self.check()?;
        let most_late = workload.requests(self.load) / 10;
        let mut run = Run::new(self, workload);
        while run.advance()? {
            if run.late() > most_late {
                return Ok(None);
            }
        }
        Ok(Some(run.outcome()))
    }

    /// The highest load, up to 64, at which the p90 TTFT is within [`CAPACITY_TTFT`], and the
    /// outcome there. The search starts at this cluster's load. `None` if it is below 1/64.
    pub fn capacity(&self, workload: &Workload) -> Result<Option<(f64, Outcome)>, ClusterError> {
        let (mut met, mut missed, mut load) = (None, None, self.load);
        loop {
            let cluster = Self { load, ..*self };
            match cluster.run_within_capacity(workload)? {
                Some(outcome) => met = Some((load, outcome)),
                None => missed = Some(load),
            }
            load = match (&met, missed) {
                (Some((low, _)), Some(high)) if high - low > low * CAPACITY_PRECISION => {
                    low.midpoint(high)
                }
                (Some((low, _)), None) if *low < MOST_LOAD => MOST_LOAD.min(low * CAPACITY_STEP),
                (None, Some(high)) if high > MOST_LOAD.recip() => high / 2.0,
                _ => return Ok(met),
            };
        }
    }

    /// Whether it can be simulated.
    pub fn check(&self) -> Result<(), ClusterError> {
        let Hardware { prefill_workers, decode_workers, dram_bytes, token_bytes, rates, .. } =
            self.hardware;
        let steps = [rates.step, rates.token, rates.pair, rates.context];
        let loads = [rates.dram_token, rates.nvme_token, rates.peer_token];
        if decode_workers == 0 || prefill_workers.saturating_add(decode_workers) > MOST_WORKERS {
            Err(ClusterError::Workers)
        } else if !(self.load > 0.0 && self.load <= MOST_LOAD) {
            Err(ClusterError::Load)
        } else if [dram_bytes, token_bytes, rates.chunk_tokens].contains(&0) {
            Err(ClusterError::Empty)
        } else if !steps.iter().chain(&loads).all(|rate| (0.0..=MOST_SECONDS).contains(rate)) {
            Err(ClusterError::Rate)
        } else {
            Ok(())
        }
    }
}
