use Role::{Both, Decode, Prefill, Store};
use Tier::{Dram, Hbm, Nvme};

use super::*;
use crate::Targets;

fn placed(nodes: &[Node]) -> Placement {
    Scene::new(nodes).place(&prompt(BLOCKS, 0))
}

fn holders(placement: &Placement) -> Vec<(&str, usize)> {
    placement.holders.iter().map(|holder| (&holder.transfer_address[..], holder.blocks)).collect()
}

#[test]
fn the_fastest_copy_wins_and_the_prediction_adds_up() {
    let nodes = [("a", Nvme), ("b", Hbm), ("c", Dram)];
    let nodes = nodes.map(|(address, tier)| node(address, Both).holding(BLOCKS, tier));
    assert_eq!(placed(&nodes).decoder, "b");

    let from_disk = placed(&nodes[..1]);
    let expected = 32_000.0 * (RATES.nvme_token + RATES.dram_token + RATES.context) + RATES.step;
    assert!((from_disk.ttft.as_secs_f64() - expected).abs() < 1e-3, "{from_disk:?}");
    assert_eq!((from_disk.matched_blocks, from_disk.holders.len()), (BLOCKS, 0));
}

#[test]
fn a_prefix_is_copied_away_from_a_full_worker_unless_computing_is_sooner() {
    let warm = node("warm", Both).holding(BLOCKS, Hbm);
    let mut cold = node("cold", Both);
    assert_eq!(placed(&[warm.clone().decoding(1, 30_000), cold.clone()]).decoder, "warm");

    let full = warm.decoding(4, 399_000).behind(4, 20.0);
    let moved = placed(&[full.clone(), cold.clone()]);
    assert_eq!((&moved.decoder[..], holders(&moved)), ("cold", vec![("warm:transfer", BLOCKS)]));

    cold.load.rates = Some(v1::WorkerRates { peer_token: 1e-3, ..RATES });
    let recomputed = placed(&[full, cold]);
    assert_eq!((&recomputed.decoder[..], holders(&recomputed)), ("cold", vec![]));
}

#[test]
fn stores_and_draining_workers_give_blocks_and_take_no_turns() {
    let mut draining = node("draining", Both).holding(BLOCKS, Dram);
    draining.member.draining = true;
    let (store, slow) = (node("store", Store), node("slow", Store));
    let nodes = [draining, store.holding(900, Dram), slow.holding(900, Nvme), node("new", Both)];
    let placement = placed(&nodes);
    assert_eq!(placement.decoder, "new");
    assert_eq!(holders(&placement), [("draining:transfer", BLOCKS), ("store:transfer", 900)]);
}

#[test]
fn a_burst_is_spread_before_any_worker_reports_it() {
    let scene = Scene::new(&["a", "b", "c"].map(|address| node(address, Both)));
    let mut decoders: Vec<_> = (1..=3).map(|own| scene.place(&prompt(0, own)).decoder).collect();
    decoders.sort();
    assert_eq!(decoders, ["a", "b", "c"]);
}

#[test]
fn forks_are_computed_where_their_shared_prefix_is_being_computed() {
    let scene = Scene::new(&["a", "b", "c", "d"].map(|address| node(address, Both)));
    let first = scene.place(&prompt(980, 1)).decoder;
    for branch in 2..=6 {
        let fork = scene.place(&prompt(980, branch));
        assert_eq!(fork.prefiller.unwrap_or(fork.decoder), first);
    }
    assert_ne!(scene.place(&prompt(10, 7)).decoder, first);
}

#[test]
fn forks_follow_their_prefix_to_a_worker_that_has_just_started() {
    let new = Node { uptime: Duration::ZERO, ..node("new", Both).holding(300, Hbm) };
    let scene = Scene::new(&[node("old", Both), new]);
    for branch in 1..=4 {
        assert_eq!(scene.place(&prompt(980, branch)).decoder, "new", "{branch}");
    }
}

#[test]
fn a_new_worker_takes_less_than_its_share_until_it_is_warm() {
    let taken_by_new = |uptime| {
        let scene = Scene::new(&[node("old", Both), Node { uptime, ..node("new", Both) }]);
        let placements = (1..=12).map(|own| scene.place(&prompt(0, own)[..8]));
        placements.filter(|placement| placement.decoder == "new").count()
    };
    assert!((1..=3).contains(&taken_by_new(Duration::ZERO)));
    assert_eq!(taken_by_new(SLOW_START), 6);
}

#[test]
fn an_idle_empty_pool_takes_sessions_from_a_full_one_but_not_a_burst() {
    let mut nodes = [node("full", Both).holding(990, Hbm), node("empty", Both)];
    let (blocks, place) = (prompt(990, 1), |nodes: &[Node], request| {
        Scene::new(nodes).try_place(request).unwrap().decoder
    });
    let (new, running) = (request(&blocks), Request { continuing: true, ..request(&blocks) });
    assert_eq!(place(&nodes, &new), "full");
    nodes[0].load.pool_fill = 1.0;
    assert_eq!([place(&nodes, &new), place(&nodes, &running)], ["empty", "full"]);

    let scene = Scene::new(&nodes);
    let burst = [1, 2].map(|own| scene.place(&prompt(990, own)).decoder);
    assert_eq!(burst, ["empty", "full"]);
}

#[test]
fn auto_hands_over_a_long_suffix_and_keeps_a_short_one() {
    let hands_over = |pool, blocks| {
        let nodes = [node("d", Decode), node("p", Prefill)];
        placed(&nodes.map(|node| Node { pool, ..node.holding(blocks, Hbm) })).prefiller.is_some()
    };
    for pool in [None, Some(1)] {
        assert!(hands_over(pool, 0));
        assert!(hands_over(pool, 900));
        assert!(!hands_over(pool, 995));
    }
    assert_eq!(placed(&[node("a", Both), node("b", Both)]).prefiller, None);
    assert_eq!(placed(&[node("d", Decode), node("p", Prefill).behind(20, 20.0)]).prefiller, None);
}

#[test]
fn one_idle_prefill_worker_serves_many_idle_decoders() {
    let mut scene = Scene::new(&[node("d1", Decode), node("d2", Decode), node("p", Prefill)]);
    for (own, decoder) in (1..).zip(["d1", "d2", "d1"]) {
        let placement = scene.place(&prompt(0, own));
        assert_eq!((placement.prefiller.as_deref(), &placement.decoder[..]), (Some("p"), decoder));
        scene.now += Duration::from_secs(5);
    }
}

#[test]
fn workers_that_have_measured_nothing_follow_the_prefix_and_refuse_nobody() {
    let targets = Targets { ttft: Some(Duration::from_millis(1)), inter_token: None };
    let mut nodes = [node("cold", Both), node("warm", Both).holding(900, Dram)];
    nodes.iter_mut().for_each(|node| node.load = v1::WorkerLoad::default());
    let scene = Scene::under(Policy { targets, ..Policy::default() }, &nodes);
    assert_eq!(scene.place(&prompt(BLOCKS, 0)).decoder, "warm");
    for own in 1..50 {
        scene.place(&prompt(0, own));
    }
}

#[test]
fn only_a_busy_cluster_refuses_and_a_refusal_leaves_no_load_behind() {
    let targets = Targets { ttft: Some(Duration::from_millis(500)), inter_token: None };
    let mut scene = Scene::under(Policy { targets, ..Policy::default() }, &[node("a", Both)]);
    let idle = scene.place(&prompt(0, 1)).ttft;
    assert!(idle > Duration::from_secs(1));

    let second = prompt(0, 2);
    let refusal = scene.try_place(&request(&second));
    assert!(matches!(refusal, Err(Refusal::Overload(_))));
    assert_eq!(scene.try_place(&request(&second)), refusal);
    assert!(scene.try_place(&Request { resuming: true, ..request(&second) }).is_ok());
    assert!(scene.try_place(&Request::new(&[], 0)).is_ok());

    scene.now += Duration::from_secs(3);
    assert_eq!(scene.place(&prompt(0, 3)).ttft, idle);
}

#[test]
fn idle_work_stays_on_one_worker_and_changes_no_later_placement() {
    let policy = Policy { disaggregate: Disaggregate::Always, ..Policy::default() };
    let nodes = [node("prefills", Prefill), node("decodes", Decode)];
    let (scene, blocks) = (Scene::under(policy, &nodes), prompt(0, 1));
    let idle = scene.try_place(&Request { idle: true, ..request(&blocks) }).unwrap();
    assert_eq!((&idle.decoder[..], idle.prefiller), ("decodes", None));
    assert_eq!(scene.place(&blocks), Scene::under(policy, &nodes).place(&blocks));
}
