//! Copies the chains that a filling pool will evict next to a store node, before they go.
//!
//! Whole chains are sent, so that a store holds prefixes like any other pool. Eviction itself never
//! waits for this: what it reaches first is lost.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use futures::future::join_all;
use hearth_cluster::Role;
use hearth_kvstore::{BlockId, Pool, Tier, transfer::Cancel};

use crate::{chains, exchange::Exchange};

const INTERVAL: Duration = Duration::from_millis(100);
/// A store that crashes and is soon back never leaves the members, so each is asked this often.
const RESTART_CHECK: Duration = Duration::from_secs(2);
/// Past this many, the homes are forgotten, and a session may be stored a second time.
const MOST_HOMES: usize = 65_536;

pub struct Spiller {
    exchange: Exchange,
    stores: Vec<String>,
    /// Of each store that has answered.
    incarnations: HashMap<String, u64>,
    /// The ends of the chains at risk that have reached a store. They are not sent again if it drops
    /// them: a full store would be rewritten at every pass.
    spilled: HashSet<BlockId>,
    /// The store of each spilled chain, by its last blocks. A session that has grown since goes
    /// there again, so that only its new blocks move.
    homes: HashMap<BlockId, String>,
}

impl Spiller {
    pub fn new(exchange: Exchange) -> Self {
        let (stores, incarnations, spilled, homes) = Default::default();
        Self { exchange, stores, incarnations, spilled, homes }
    }

    pub async fn run(mut self) {
        let exchange = self.exchange.clone();
        // The pool's revision at the last pass that left nothing to try again.
        let mut settled = None;
        let mut checked_at = Instant::now();
        loop {
            tokio::time::sleep(INTERVAL).await;
            let stores = exchange.others(|member| member.role == Role::Store);
            let mut has_changed = stores != self.stores;
            self.stores = stores;
            if has_changed || (!self.spilled.is_empty() && checked_at.elapsed() > RESTART_CHECK) {
                has_changed |= self.has_any_restarted().await;
                checked_at = Instant::now();
            }
            if has_changed {
                settled = None;
                self.spilled.clear();
            }
            let revision = Some(exchange.pool().revision());
            if self.stores.is_empty() || settled == revision {
                continue;
            }
            let pass = exchange.run(move |_, cancel| (self.spill(cancel), self));
            let Some((is_settled, spiller)) = pass.await else { return };
            (self, settled) = (spiller, revision.filter(|_| is_settled));
        }
    }

    async fn has_any_restarted(&mut self) -> bool {
        let answers = self.stores.iter().map(|store| self.exchange.incarnation_of(store));
        let answers = join_all(answers).await;
        self.incarnations.retain(|store, _| self.stores.contains(store));
        let mut has_restarted = false;
        for (store, answer) in self.stores.iter().zip(answers) {
            let Some(incarnation) = answer else { continue };
            has_restarted |= self.incarnations.insert(store.clone(), incarnation) != answer;
        }
        has_restarted
    }

    /// Returns false if a chain is left over because no store answered.
    fn spill(&mut self, cancel: &Cancel) -> bool {
        let mut chains = self.unspilled_chains();
        let mut stores = self.stores.clone();
        stores.retain(|store| {
            let ends: Vec<_> = chains.iter().filter_map(|chain| chain.last().copied()).collect();
            let Ok(held) = self.exchange.held_by(store, &ends, cancel) else { return false };
            let held = ends.into_iter().zip(held).filter(|(_, held)| *held);
            self.spilled.extend(held.map(|(end, _)| end));
            chains.retain(|chain| !self.is_spilled(chain));
            true
        });
        for chain in chains {
            loop {
                let Some(store) = self.home(&chain, &stores) else { return false };
                match self.exchange.push(&store, &chain, cancel) {
                    Ok(pushed) => {
                        self.exchange.metrics().count_pushed("spill", pushed.blocks);
                        self.spilled.extend(chain.last().filter(|_| pushed.is_complete));
                        self.remember(&chain, &store);
                        break;
                    }
                    Err(error) => {
                        tracing::warn!(store, %error, "cannot spill to a store");
                        stores.retain(|other| *other != store);
                    }
                }
            }
        }
        true
    }

    /// The chains at risk of eviction that have not been spilled. It also forgets spilled chains
    /// that are no longer at risk.
    fn unspilled_chains(&mut self) -> Vec<Vec<BlockId>> {
        let pool = self.exchange.pool();
        let mut chains = match blocks_at_risk(pool) {
            0 => Vec::new(),
            at_risk => chains::covering(at_risk, |count| pool.coldest(count)),
        };
        let ends = chains.iter().filter_map(|chain| chain.last().copied());
        self.spilled = ends.filter(|end| self.spilled.contains(end)).collect();
        chains.retain(|chain| !self.is_spilled(chain));
        chains
    }

    fn is_spilled(&self, chain: &[BlockId]) -> bool {
        chain.last().is_none_or(|end| self.spilled.contains(end))
    }

    fn home(&self, chain: &[BlockId], stores: &[String]) -> Option<String> {
        let earlier = chain.iter().rev().find_map(|id| self.homes.get(id));
        match earlier.filter(|store| stores.contains(store)) {
            Some(store) => Some(store.clone()),
            None => chains::by_preference(stores, chain.last()?).first().map(|&store| store.into()),
        }
    }

    fn remember(&mut self, chain: &[BlockId], store: &str) {
        if self.homes.len() >= MOST_HOMES {
            self.homes.clear();
        }
        // The very last may be partial, and then no later turn passes through it.
        self.homes.extend(chain.iter().rev().take(2).map(|id| (*id, store.to_owned())));
    }
}

/// How many blocks would leave the pool if half as many arrived as its DRAM holds.
fn blocks_at_risk(pool: &Pool) -> usize {
    let usage = pool.usage();
    let Some(last) = usage
        .iter()
        .filter(|usage| usage.tier != Tier::Hbm)
        .max_by_key(|usage| usage.capacity_bytes)
    else {
        return 0;
    };
    let excess_bytes =
        (last.used_bytes + pool.dram_bytes() / 2).saturating_sub(last.capacity_bytes);
    pool.block_bytes().map_or(0, |block_bytes| (excess_bytes as usize).div_ceil(block_bytes))
}
