//! The running engine: the cache, the batch and the hand-off change no bit of a reply.

use std::{path::Path, thread};

use hearth_kvstore::{NvmeConfig, Pool, PoolConfig, Scope, Tier, Token};
use tempfile::TempDir;

use super::{
    checkpoints::{Checkpoint, VOCABULARY, WINDOW},
    dram_pool, random_tokens,
    requests::{B, Reply, assert_nothing_stays_pinned, request, run, run_apart},
};
use crate::{Engine, Event, Finish, Model, Refusal, Request, Stage};

pub fn scope(tenant: &str) -> Scope {
    Scope::new(tenant)
}

fn model() -> Model {
    Model::load(Checkpoint::new("llama").save().path()).unwrap()
}

fn engine(blocks: usize) -> Engine {
    let model = model();
    let pool = dram_pool(&model, blocks);
    Engine::start(model, pool).unwrap()
}

fn engine_on_disk(folder: &Path, blocks: usize) -> Engine {
    let model = model();
    let block_bytes = model.block_bytes();
    let nvme = Some(NvmeConfig::new(folder, 64 << 20));
    let dram_bytes = (blocks * block_bytes.next_multiple_of(4096)) as u64;
    Engine::start(
        model,
        Pool::open(PoolConfig { nvme, ..PoolConfig::new(block_bytes, dram_bytes) }).unwrap(),
    )
    .unwrap()
}

#[test]
fn cold_warm_from_disk_and_disaggregated_give_the_same_bits() {
    for length in [1, B - 1, B, B + 1, 2 * B, 530] {
        let request = request(&random_tokens(length, 1), 40);
        let folder = TempDir::new().unwrap();
        let tiered = engine_on_disk(folder.path(), 24);
        let cold = run(&tiered, &request);
        assert_eq!((cold.cached(), cold.tokens.len(), cold.finish), (0, 40, Some(Finish::Length)));

        let warm = run(&tiered, &request);
        assert_eq!((warm.cached(), &warm.tokens), (length - 1, &cold.tokens));

        tiered.pool().flush();
        assert_nothing_stays_pinned(&tiered);
        drop((0..24).map(|_| tiered.pool().allocate().unwrap()).collect::<Vec<_>>());
        let loaded = run(&tiered, &request);
        assert_eq!(loaded.usage.cached_tokens.get(&Tier::Nvme).copied().unwrap_or(0), length - 1);
        assert_eq!(loaded.tokens, cold.tokens);

        let shared = engine(24);
        assert_eq!(run_apart(&shared, &shared, &request), cold.tokens);
        assert_eq!(
            run_apart(&engine(24), &engine(24), &request),
            cold.tokens,
            "with the blocks lost"
        );
        assert_nothing_stays_pinned(&shared);
    }
}

#[test]
fn a_turn_resumes_at_the_last_computed_token_or_where_it_diverges() {
    let (warm, mut prompt) = (engine(16), random_tokens(45, 1));
    let first = run(&warm, &request(&prompt, 30));
    prompt.extend(first.tokens.iter().map(|sampled| sampled.token));
    prompt.extend(random_tokens(9, 2));
    for cached in [45 + 29, 50, 7] {
        if cached < 74 {
            prompt[cached] = (prompt[cached] + 1) % VOCABULARY as Token;
        }
        let next = request(&prompt, 5);
        let reply = run(&warm, &next);
        assert_eq!((reply.cached(), reply.tokens), (cached, run(&engine(16), &next).tokens));
    }
    assert_eq!(run(&warm, &Request { scope: scope("b"), ..request(&prompt, 1) }).cached(), 0);
}

#[test]
fn a_crowd_that_overflows_the_pool_is_preempted_and_gets_the_same_bits() {
    // Any three prompts fit in the pool together, and no two whole replies do.
    let requests: Vec<_> =
        (0..8).map(|seed| request(&random_tokens(20 + 5 * seed, seed as u64), 150)).collect();
    let alone: Vec<_> = requests.iter().map(|request| run(&engine(16), request).tokens).collect();
    let folder = TempDir::new().unwrap();
    for crowded in [engine(9), engine_on_disk(folder.path(), 9)] {
        let crowded = &crowded;
        thread::scope(|scope| {
            for (index, (request, alone)) in requests.iter().zip(&alone).enumerate() {
                scope.spawn(move || {
                    let tokens = if index % 2 == 0 {
                        run(crowded, request).tokens
                    } else {
                        run_apart(crowded, crowded, request)
                    };
                    assert_eq!(&tokens, alone);
                });
            }
        });
        assert_nothing_stays_pinned(crowded);
    }
}

#[test]
fn prompts_that_arrive_together_compute_their_shared_prefix_once() {
    let (engine, shared) = (engine(64), random_tokens(200, 1));
    let submit = |last| {
        engine.submit(request(&[&shared[..], &[last; 40]].concat(), 1), Stage::Whole).unwrap()
    };
    let mut cached = [1, 2, 3].map(submit).map(|events| Reply::read(events).cached());
    cached.sort_unstable();
    assert_eq!(cached, [0, 200, 200]);
}

#[test]
fn replies_end_on_a_stop_token_the_window_the_pool_or_a_dropped_reader() {
    let (engine, prompt) = (engine(32), random_tokens(10, 1));
    let free = run(&engine, &request(&prompt, usize::MAX));
    assert_eq!((free.tokens.len(), free.finish), (WINDOW - 10, Some(Finish::Length)));
    assert_eq!(
        run(&self::engine(9), &request(&prompt, usize::MAX)).tokens,
        free.tokens[..8 * B - 10]
    );

    for last in [0, 2] {
        let stopping =
            Request { stop_tokens: vec![free.tokens[last].token], ..request(&prompt, 50) };
        let stopped = run(&engine, &stopping);
        assert_eq!(
            (&stopped.tokens[..], stopped.finish),
            (&free.tokens[..=last], Some(Finish::Stop))
        );
        assert_eq!(run_apart(&engine, &engine, &stopping), stopped.tokens);
    }

    let prompt = random_tokens(50, 2);
    assert!(run(&engine, &request(&prompt, 0)).tokens.is_empty());
    let mut events = engine.submit(request(&prompt, 500), Stage::Whole).unwrap();
    assert!(
        matches!(events.blocking_recv(), Some(Event::Prompt(usage)) if usage.cached_tokens[&Tier::Dram] == 49)
    );
    drop(events);
    assert_nothing_stays_pinned(&engine);
}

#[test]
fn impossible_requests_are_refused() {
    let refusal = |blocks, request| engine(blocks).submit(request, Stage::Whole).err().unwrap();
    assert!(
        matches!(refusal(32, request(&[1; WINDOW], 1)), Refusal::TooLong { most, .. } if most == WINDOW - 1)
    );
    assert!(refusal(9, request(&[1; 8 * B], 1)).to_string().contains("--dram"));
    assert!(matches!(refusal(9, request(&[], 1)), Refusal::Invalid(_)));
    assert!(matches!(refusal(9, request(&[VOCABULARY as Token], 1)), Refusal::Invalid(_)));
}
