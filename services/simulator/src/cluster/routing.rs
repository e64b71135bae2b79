//! The policies that are compared: the production scheduler, and three baselines.
//!
//! A baseline sees each worker's true state at the moment of the request, and refuses nothing. It
//! runs whole turns on every worker, those set aside for prefill included.

use std::collections::HashMap;

use super::{scheduled::Scheduled, worker::Worker, workload::Prompt};

/// A sticky session counts against its worker for this long after its latest turn.
const ACTIVE_SECONDS: f64 = 300.0;
/// Dynamo's credit for a block in HBM, in DRAM and on NVMe.
const TIER_CREDITS: [f64; 3] = [1.0, 0.75, 0.25];
/// The credit for a block that a peer has. It crosses two links, where one in DRAM crosses one.
const PEER_CREDIT: f64 = 0.5;

/// How a baseline picks a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Baseline {
    /// A session stays where it began, on the worker whose active sessions had the fewest tokens.
    Sticky,
    /// The fewest blocks to prefill and to decode with, less a credit for cached ones.
    Dynamo,
    /// Each in turn.
    RoundRobin,
}

/// Who places requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// The production index, placement and admission.
    Hearth(hearth_scheduler::Policy),
    /// Each worker has only its own tiers.
    Local(Baseline),
    /// The chosen worker fetches what it lacks from the peer that holds most.
    Fetching(Baseline),
}

pub struct Route {
    pub decoder: usize,
    pub prefiller: Option<usize>,
    pub holders: Vec<usize>,
}

pub enum Router {
    Hearth(Box<Scheduled>),
    Baseline(BaselineRouter),
}

pub struct BaselineRouter {
    baseline: Baseline,
    fetches: bool,
    routed: usize,
    homes: HashMap<usize, usize>,
    /// For each session, its worker, its latest prompt's tokens, and the time of that.
    active: HashMap<usize, (usize, u64, f64)>,
}

impl BaselineRouter {
    pub fn new(baseline: Baseline, fetches: bool) -> Self {
        Self { baseline, fetches, routed: 0, homes: HashMap::new(), active: HashMap::new() }
    }

    pub fn route(&mut self, prompt: &Prompt, workers: &[Worker], now: f64) -> Route {
        self.routed += 1;
        // Ties go to each worker in turn.
        let rotated = (0..workers.len()).map(|offset| (self.routed + offset) % workers.len());
        let rotated: Vec<_> = rotated.collect();
        let cheapest = |cost: &dyn Fn(usize) -> f64| {
            let costs = rotated.iter().map(|&worker| (worker, cost(worker)));
            costs.min_by(|one, other| one.1.total_cmp(&other.1)).map_or(0, |(worker, _)| worker)
        };
        let holder = self.fetches.then(|| {
            cheapest(&|worker| {
                let held = workers[worker].memory.held(prompt);
                held.on_disk as f64 / 4.0 - held.blocks as f64
            })
        });
        let decoder = match self.baseline {
            Baseline::RoundRobin => rotated[0],
            Baseline::Dynamo => {
                let remote = holder.map_or(0, |holder| workers[holder].memory.held(prompt).blocks);
                cheapest(&|worker| dynamo_cost(&workers[worker], prompt, remote))
            }
            Baseline::Sticky => {
                let home = *self.homes.entry(prompt.session).or_insert_with(|| {
                    self.active.retain(|_, (_, _, seen)| now - *seen < ACTIVE_SECONDS);
                    let mut tokens = vec![0; workers.len()];
                    self.active.values().for_each(|(home, held, _)| tokens[*home] += held);
                    cheapest(&|worker| tokens[worker] as f64)
                });
                self.active.insert(prompt.session, (home, prompt.tokens, now));
                home
            }
        };
        Route { decoder, prefiller: None, holders: holder.into_iter().collect() }
    }
}

/// Dynamo's cost function. It counts tokens, which orders workers as counting blocks does.
fn dynamo_cost(worker: &Worker, prompt: &Prompt, remote_blocks: usize) -> f64 {
    let held = worker.memory.held(prompt);
    let tokens = |blocks| prompt.tokens_in(blocks) as f64;
    let by_tier = [held.in_hbm, held.in_dram(), held.on_disk].into_iter().zip(TIER_CREDITS);
    let credit = by_tier.map(|(blocks, credit)| credit * tokens(blocks)).sum::<f64>()
        + PEER_CREDIT * tokens(remote_blocks.saturating_sub(held.blocks));
    let demand = worker.demand();
    let to_prefill = (demand.pending_tokens + prompt.tokens) as f64 - credit;
    to_prefill.max(0.0) + demand.committed_tokens as f64
}
