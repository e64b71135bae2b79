//! Several schedulers follow a changing cluster over a bad network, in virtual time.
//!
//! At every tick, placements name only members and a long-paused worker is unreachable. Once the
//! faults stop, every replica's index must come to equal the truth.

#![allow(clippy::unwrap_used)]

mod cluster;
mod network;
mod replica;
#[path = "../../../../tests/seeds.rs"]
mod seeds;

use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng, rngs::SmallRng};

use self::{cluster::Cluster, replica::Replica};

const TICK: Duration = Duration::from_millis(250);
const STORMS: usize = 3;
const STORM_TICKS: usize = 100;
/// Long enough for a dead stream to fall silent, and for another to take over its pool.
const CALM_TICKS: usize = 36;

/// A flaw that the simulation must find.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    /// A lost message does not use up its sequence number.
    HiddenLoss,
    /// An idle stream is silent, and nobody minds.
    NoHeartbeat,
}

struct Simulation {
    random: SmallRng,
    now: Instant,
    flaw: Option<Flaw>,
    cluster: Cluster,
    replicas: [Replica; 3],
}

impl Simulation {
    fn run(seed: u64, flaw: Option<Flaw>) -> Result<(), String> {
        let now = Instant::now();
        let mut simulation = Self {
            random: SmallRng::seed_from_u64(seed),
            now,
            flaw,
            cluster: Cluster::new(now),
            replicas: [(); 3].map(|()| Replica::new(flaw)),
        };
        for _ in 0..STORMS {
            (0..STORM_TICKS).try_for_each(|_| simulation.tick(true))?;
            simulation.cluster.resume_all();
            (0..CALM_TICKS).try_for_each(|_| simulation.tick(false))?;
            for replica in &simulation.replicas {
                replica.check_index(&simulation.cluster)?;
            }
        }
        Ok(())
    }

    fn tick(&mut self, stormy: bool) -> Result<(), String> {
        self.now += TICK;
        if stormy {
            self.cluster.change(&mut self.random, self.now);
        }
        for replica in &mut self.replicas {
            if stormy && self.random.random_ratio(1, 150) {
                *replica = Replica::new(self.flaw);
            }
            // Each replica hears of the membership in its own time.
            if !stormy || self.random.random_ratio(1, 3) {
                replica.set_members(self.cluster.members(), self.now);
            }
            replica.tick(&self.cluster, stormy, &mut self.random, self.now);
            replica.check_placement(&mut self.random, self.now)?;
            if self.flaw.is_none() {
                replica.check_paused(&self.cluster, self.now)?;
            }
        }
        Ok(())
    }
}

#[test]
fn every_replica_comes_to_know_the_truth() {
    for seed in seeds::seeds(16) {
        let outcome = std::panic::catch_unwind(|| Simulation::run(seed, None));
        if let Err(failure) = outcome.unwrap_or_else(|_| Err("a panic".into())) {
            panic!("HEARTH_FAULT_SEED={seed}: {failure}");
        }
    }
}

#[test]
fn planted_flaws_are_found() {
    for flaw in [Flaw::HiddenLoss, Flaw::NoHeartbeat] {
        let failure = (1..=16).find_map(|seed| Simulation::run(seed, Some(flaw)).err());
        assert!(failure.unwrap().contains("the index"));
    }
}
