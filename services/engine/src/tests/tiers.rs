//! The whole engine over the HBM tier's stand-in: no tier changes a bit of a reply.

use std::thread;

use hearth_kvstore::{
    NvmeConfig, Pool, PoolConfig, Scope, Tier,
    hbm::{Hbm, Slab, StandIn},
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

use super::{
    checkpoints::Checkpoint,
    dram_pool, random_tokens,
    requests::{B, Reply, assert_nothing_stays_pinned, eventually, request, run, run_apart},
    sim,
};
use crate::{Engine, Loaded, Model, Request, Stage, runner::Runner, stand_in::Staged};

struct Rig {
    engine: Engine,
    device: StandIn,
    _folder: Option<TempDir>,
}

impl Rig {
    fn new(runner: impl Runner, slots: usize, frames: usize, has_nvme: bool, seed: u64) -> Self {
        let block_bytes = runner.spec().block_bytes;
        let bytes = |blocks: usize| (blocks * block_bytes.next_multiple_of(4096)) as u64;
        let folder = has_nvme.then(|| TempDir::new().unwrap());
        let nvme = folder.as_ref().map(|dir| NvmeConfig::new(dir.path().to_owned(), 64 << 20));
        let config =
            PoolConfig { nvme, poison: true, ..PoolConfig::new(block_bytes, bytes(frames)) };
        let (slab, device) = Slab::stand_in(block_bytes, bytes(slots), seed).unwrap();
        let hbm = Hbm::attach(&Pool::open(config).unwrap(), slab).unwrap();
        let runner = Staged::new(runner, device.clone(), bytes(slots)).unwrap();
        Self { engine: Engine::run(runner, hbm).unwrap(), device, _folder: folder }
    }

    fn empty_dram(&self) {
        let pool = self.engine.pool();
        pool.flush();
        assert_nothing_stays_pinned(&self.engine);
        drop(std::iter::from_fn(|| pool.allocate().ok()).collect::<Vec<_>>());
    }
}

fn model() -> Model {
    Model::load(Checkpoint::new("llama").save().path()).unwrap()
}

#[test]
fn cached_equals_recomputed_from_every_tier() {
    let model = model();
    for length in [B - 1, 2 * B + 1, 300] {
        let request = request(&random_tokens(length, 1), 40);
        let cold =
            run(&Engine::start(model.clone(), dram_pool(&model, 16)).unwrap(), &request).tokens;
        let rig = Rig::new(model.clone(), 16, 16, true, length as u64);
        assert_eq!(run(&rig.engine, &request).tokens, cold);
        for tier in [Tier::Hbm, Tier::Dram, Tier::Nvme] {
            if tier > Tier::Hbm {
                rig.engine.empty_hbm();
            }
            if tier > Tier::Dram {
                rig.empty_dram();
            }
            let Reply { usage, tokens, .. } = run(&rig.engine, &request);
            assert_eq!((usage.cached_tokens, &tokens), ([(tier, length - 1)].into(), &cold));
        }
        assert_eq!(run_apart(&rig.engine, &rig.engine, &request), cold);
        assert_nothing_stays_pinned(&rig.engine);
        assert_eq!(rig.device.misuses(), 0);
    }
}

#[test]
fn on_every_tier_a_tenant_hits_its_own_blocks_and_misses_anothers() {
    let rig = Rig::new(sim::runner(""), 32, 32, true, 1);
    let own = request(&random_tokens(2 * B + 9, 1), 1);
    run(&rig.engine, &own);
    for tier in [Tier::Hbm, Tier::Dram, Tier::Nvme] {
        if tier > Tier::Hbm {
            rig.engine.empty_hbm();
        }
        if tier > Tier::Dram {
            rig.empty_dram();
        }
        let foreign = Request { scope: Scope::new(tier.to_string()), ..own.clone() };
        assert_eq!(run(&rig.engine, &foreign).cached(), 0, "{tier}");
        assert_eq!(run(&rig.engine, &own).usage.cached_tokens, [(tier, 2 * B + 8)].into());
    }
}

#[test]
fn a_hand_off_is_read_through_a_pool_far_smaller_than_it_and_can_be_prefetched() {
    let request = request(&random_tokens(30 * B + 7, 1), 20);
    let prefiller = Rig::new(sim::runner(""), 40, 4, false, 1);
    let Reply { lease, mut tokens, .. } =
        Reply::read(prefiller.engine.submit(request.clone(), Stage::Prefill).unwrap());
    prefiller.engine.empty_hbm();

    let decoder = Rig::new(sim::runner(""), 40, 40, false, 2).engine;
    for id in lease.ids() {
        let block = prefiller.engine.pool().get(&[*id]).remove(0).unwrap();
        let mut copy = decoder.pool().allocate().unwrap();
        copy.copy_from_slice(&block);
        copy.publish(block.key().clone());
    }
    assert_eq!(decoder.prefetch(&lease.ids()[..10]), 10);
    let tiers = decoder.pool().locate(&lease.ids()[9..11]);
    assert_eq!(tiers, [Some(Tier::Hbm), Some(Tier::Dram)]);

    let lease = decoder.hold(lease.ids());
    assert_eq!(lease.ids().len(), 31);
    let stage = Stage::Decode { first_token: Some(tokens[0].token), lease };
    tokens.extend(Reply::read(decoder.submit(request.clone(), stage).unwrap()).tokens);
    assert_eq!(tokens, run(&sim::engine("", 40), &request).tokens);
}

#[test]
fn others_are_served_while_a_prefix_loads() {
    let (rig, returning) = (Rig::new(sim::runner(""), 32, 32, false, 1), request(&[5; 200], 3));
    let cold = run(&rig.engine, &returning).tokens;
    rig.engine.empty_hbm();
    rig.device.set_paused(true);
    let loading = rig.engine.submit(returning, Stage::Whole).unwrap();
    eventually("the prefix is on its way", || rig.device.pending_copies() > 0);
    let served = run(&rig.engine, &request(&[6; 100], 50)).tokens.len();
    let had_to_wait = loading.is_empty();
    rig.device.set_paused(false);
    assert_eq!((served, had_to_wait), (50, true));
    let loaded = Reply::read(loading);
    assert_eq!((loaded.cached(), loaded.tokens), (199, cold));
}

#[test]
fn sessions_that_overflow_every_tier_get_the_same_replies() {
    let reference = sim::engine("", 512);
    for seed in 0..8 {
        let (slots, frames) = (16 + 3 * seed as usize, [4, 12, 64][seed as usize % 3]);
        let rig = Rig::new(sim::runner("chunk=50"), slots, frames, seed % 4 == 0, seed);
        let session = |user: u64| {
            let mut random = StdRng::seed_from_u64(8 * seed + user);
            let mut prompt = random_tokens(70, user % 2);
            for _ in 0..5 {
                prompt.extend(random_tokens(random.random_range(1..30), random.random()));
                let request = request(&prompt, random.random_range(2..50));
                let reply = match random.random_range(0..3) {
                    0 => run_apart(&rig.engine, &rig.engine, &request),
                    1 => run(&rig.engine, &request).tokens,
                    _ => {
                        rig.engine.submit(request, Stage::Whole).unwrap().blocking_recv();
                        continue;
                    }
                };
                assert_eq!(reply, run(&reference, &request).tokens, "seed {seed}");
                prompt.extend(reply.iter().map(|sampled| sampled.token));
            }
        };
        thread::scope(|scope| (0..6).for_each(|user| drop(scope.spawn(move || session(user)))));
        assert_nothing_stays_pinned(&rig.engine);
        assert_eq!(rig.device.misuses(), 0, "seed {seed}");
    }
}

#[test]
fn a_device_that_fails_stops_the_engine_and_a_prompt_beyond_hbm_is_refused() {
    let rig = Rig::new(sim::runner(""), 64, 8, false, 1);
    rig.device.break_down();
    run(&rig.engine, &request(&[5; 40], 1));
    rig.engine.pool().flush();
    assert_eq!(run(&rig.engine, &request(&[6; 40], 1)).finish, None);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(rig.engine.failed());

    let model = model();
    let (pool, hbm_bytes) = (dram_pool(&model, 64), 8 * model.block_bytes() as u64);
    let small = Loaded::on_stand_in(model, hbm_bytes).unwrap().start(pool).unwrap();
    assert!(small.check(&request(&[1; 8 * B], 1)).unwrap_err().to_string().contains("--hbm"));
}
