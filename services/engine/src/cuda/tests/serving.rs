//! What a GPU worker runs, short of the driver: the engine over the emulator and HBM's stand-in.

use hearth_kvstore::{Pool, PoolConfig, Scope, Tier, hbm::Slab};

use super::{BOTH, CudaModel, Emulator, config};
use crate::{
    Checkpoint, Device, Engine, Event, Loaded, Model, Request, Sampled, Sampling, Stage, Usage,
};

const BLOCKS: usize = 16;

fn pool_for(model: &Model) -> Pool {
    let block_bytes = model.block_bytes();
    Pool::open(PoolConfig::new(block_bytes, (2 * BLOCKS * block_bytes) as u64)).unwrap()
}

fn ask(engine: &Engine, prompt: &[u32], max_tokens: usize) -> (Usage, Vec<Sampled>) {
    let sampling = Sampling { top_logprobs: Some(engine.spec().vocabulary), ..Sampling::GREEDY };
    let request =
        Request { sampling, ..Request::new(prompt.to_vec(), Scope::new("a"), max_tokens) };
    let mut events = engine.submit(request, Stage::Whole).unwrap();
    let (mut usage, mut tokens) = (Usage::default(), Vec::new());
    while let Some(event) = events.blocking_recv() {
        match event {
            Event::Prompt(counted) => usage = counted,
            Event::Token(token) => tokens.push(token),
            _ => {}
        }
    }
    assert_eq!(tokens.len(), max_tokens);
    (usage, tokens)
}

#[test]
fn turns_from_hbm_and_from_dram_agree_with_the_cpu() {
    let checkpoint = Checkpoint::seeded(config(2, 1, 64)).unwrap();
    let computer = CudaModel::load(&checkpoint, Box::new(Emulator::new(&BOTH))).unwrap();
    let model = Model::around(&checkpoint, computer);
    let (bytes, pool) = (model.block_bytes(), pool_for(&model));
    let (slab, stand_in) = Slab::stand_in(bytes, (BLOCKS * bytes) as u64, 1).unwrap();
    let emulated = Loaded::in_hbm(model, slab).start(pool).unwrap();
    let model = Model::new(&checkpoint, Device::Cpu).unwrap();
    let on_cpu = Engine::start(model.clone(), pool_for(&model)).unwrap();

    let mut prompt: Vec<u32> = Vec::new();
    for tier in [None, Some(Tier::Hbm), Some(Tier::Dram)] {
        if tier == Some(Tier::Dram) {
            emulated.empty_hbm();
        }
        let cached = tier.map(|tier| (tier, prompt.len() - 1));
        prompt.extend((0..62).map(|index| index * index % 97));
        let (usage, reply) = ask(&emulated, &prompt, 4);
        assert_eq!(usage.cached_tokens, cached.into_iter().collect());
        for sampled in reply {
            let expected = ask(&on_cpu, &prompt, 1).1.remove(0).top;
            for (token, logprob) in sampled.top {
                let same = expected.iter().find(|(other, _)| *other == token).unwrap();
                assert!((logprob - same.1).abs() < 0.15, "{tier:?}: {logprob} for {same:?}");
            }
            prompt.push(sampled.token);
        }
    }
    assert_eq!(stand_in.misuses(), 0);
}
