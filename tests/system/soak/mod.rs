//! A cluster of real processes under twice the load that it sustains, and under faults. `make soak`
//! runs it, `HEARTH_SOAK_SECONDS` says how long the faults go on, and `HEARTH_FAULT_SEED` picks them.
//!
//! No token may be wrong, no acknowledged turn lost and no stream stuck, and every failure must be
//! retryable. Outside the faults, only load is a reason to fail.

mod attempt;
mod conversation;
mod faults;
mod fleet;
mod load;
mod network;
mod resources;
#[path = "../../seeds.rs"]
mod seeds;
mod tally;

use std::time::{Duration, Instant};

use rand::{SeedableRng, rngs::StdRng};
use tokio::{
    sync::{Mutex, RwLock},
    time::sleep,
};

use self::{
    attempt::Door,
    faults::Dealer,
    fleet::{FIRST_WORKER, Launcher, Member, OPERATOR_KEY},
    load::Load,
    tally::Tally,
};
use crate::{
    grpc::Client,
    http::total,
    server::{Server, Site, hearth, output_of},
};

const NAME: &str = "soak::a_cluster_keeps_its_promises_under_overload_and_faults";
const WARM_UP: Duration = Duration::from_secs(20);
const CALIBRATION: Duration = Duration::from_secs(30);
/// The cluster has this long to get over the last fault, and as long again to show that it has.
const RECOVERY: Duration = Duration::from_secs(20);
/// For the calls that a load balancer has already sent to a gateway that it is taking out.
const DEREGISTRATION: Duration = Duration::from_secs(1);
/// Counters that show that the soak reached what it is meant to.
const EVIDENCE: [&str; 8] = [
    "hearth_failovers_total",
    "hearth_hand_off_seconds_count",
    "hearth_failed_hand_offs_total",
    "hearth_cached_tokens_total{tier=\"nvme\"}",
    "hearth_cached_tokens_total{tier=\"peer\"}",
    "hearth_pushed_blocks_total",
    "hearth_nvme_write_failures_total",
    "hearth_evicted_blocks_total{tier=\"nvme\",reason=\"damaged\"}",
];

#[tokio::test]
#[ignore = "takes 25 minutes; `make soak` runs it"]
async fn a_cluster_keeps_its_promises_under_overload_and_faults() {
    let site = Site::new().await;
    if !network::is_inside() {
        // The model's files cannot be downloaded from inside.
        start_reference(&site).await.kill().await;
        return network::run_inside(NAME).await;
    }
    let seed = seeds::seeds(1).next().unwrap();
    let length = Duration::from_secs(seeds::variable("HEARTH_SOAK_SECONDS", 1200));
    let (mut random, tally) = (StdRng::seed_from_u64(seed), Tally::new());
    let launcher = RwLock::new(Launcher::new(&site).await);
    let mut members = launcher.read().await.start_all().await;
    let doors = members[..2].iter().map(|gateway| Door::new(gateway.server())).collect();
    let load = Load::new(doors, &tally, StdRng::from_rng(&mut random));

    let capacity = load.measure_capacity(WARM_UP, CALIBRATION).await;
    let offered = 2.0 * capacity;
    tally.say(&format!("it sustains {capacity:.1} turns a second, and is offered {offered:.1}"));
    load.offer(offered, sleep(WARM_UP)).await;
    let baseline = resources::at_rest(&members, &tally).await;

    load.faults_are_on.set(true);
    let faults = async {
        let (end, bridge, served) = (Instant::now() + length, Mutex::new(()), load.served());
        let mut dealer = || {
            let random = StdRng::from_rng(&mut random);
            Dealer { launcher: &launcher, bridge: &bridge, tally: &tally, random }
        };
        let (others, workers) = members.split_at_mut(FIRST_WORKER);
        tokio::join!(
            dealer().play(&["gateway", "scheduler", "etcd"], others, end),
            dealer().play(&["prefill", "decode", "store"], workers, end),
        );
        tally.add("attempts served during the faults", load.served() - served);
        sleep(RECOVERY).await;
    };
    load.offer(offered, faults).await;
    load.faults_are_on.set(false);
    load.offer(offered, check_recovery(&members, &load, &tally)).await;
    resources::check_against(&baseline, &members, &tally).await;
    for series in EVIDENCE {
        for member in &members {
            tally.add(series, total(member.server(), series).await);
        }
    }

    let launcher = launcher.read().await;
    load.offer(offered, restart_in_turn(&launcher, &mut members, &load, &tally)).await;
    resources::at_rest(&members, &tally).await;
    load.check(&Client::new(&start_reference(&site).await)).await;
    for member in &mut members {
        member.kill().await;
    }
    tally.report();
    assert_eq!(tally.violations(), 0, "HEARTH_FAULT_SEED={seed}");
}

async fn start_reference(site: &Site) -> Server {
    let mut command = site.up_command(&["--engine", "sim", "--sim", "cost=0", "--prefill", "0"]);
    command.env("HEARTH_NVME", "0").env("HEARTH_LOG", "warn");
    Server::start(command).await
}

/// Every engine gets work again, and each gateway hears from every member.
async fn check_recovery(members: &[Member], load: &Load<'_>, tally: &Tally) {
    let engines = members.iter().filter(|member| ["prefill", "decode"].contains(&member.role));
    let computed =
        async |member: &Member| total(member.server(), "hearth_engine_computed_tokens_total").await;
    let served = load.served();
    let checks = engines.map(async |member| {
        let before = computed(member).await;
        sleep(RECOVERY).await;
        if computed(member).await == before {
            tally.violation("gets no work", &member.name);
        }
    });
    futures::future::join_all(checks).await;
    let rate = (load.served() - served) as f64 / RECOVERY.as_secs_f64();
    tally.say(&format!("after the faults it serves {rate:.1} turns a second"));

    for gateway in members.iter().filter(|member| member.role == "gateway") {
        let mut command = hearth(&["status", "--json", "--operator-key", OPERATOR_KEY]);
        command.args(["--endpoint", &gateway.server().grpc]);
        let status: serde_json::Value = output_of(command, "").await.parse().unwrap();
        if status["state"] != "ready"
            || status["members"].as_array().unwrap().len() != members.len()
        {
            tally.violation("misses a member", &format!("{} reports {status}", gateway.name));
        }
    }
}

/// A rolling restart of every member. The gateways are the first, in the order of their doors.
async fn restart_in_turn(
    launcher: &Launcher<'_>,
    members: &mut [Member],
    load: &Load<'_>,
    tally: &Tally,
) {
    let served = load.served();
    for (number, member) in members.iter_mut().enumerate() {
        let door = load.doors.get(number);
        door.inspect(|door| door.is_open.set(false));
        sleep(DEREGISTRATION).await;
        tally.say(&format!("restarting {}", member.name));
        member.stop().await;
        launcher.start(member).await;
        door.inspect(|door| door.is_open.set(true));
        sleep(DEREGISTRATION).await;
    }
    tally.add("attempts served during the rolling restart", load.served() - served);
}
