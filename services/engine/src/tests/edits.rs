//! Cache edits: carried KV lands where it should, and stays out of every exact request's way.

use hearth_kvstore::{Chain, Splice, Stretch, Token};
use proptest::prelude::*;
use serde_json::json;

use super::{
    dram_pool, random_tokens,
    requests::{B, assert_nothing_stays_pinned, request, run},
};
use crate::{Checkpoint, Engine, Loaded, Model, Refusal, Request, Sampled, Stage};

/// On a log-probability. Keys are rounded a second time.
const TOLERANCE: f32 = 0.03;

/// With one layer, a token's KV depends only on its position, so that an edit loses nothing.
fn checkpoint(layers: usize, head_size: usize) -> Checkpoint {
    let config = json!({
        "model_type": "llama", "vocab_size": super::checkpoints::VOCABULARY,
        "max_position_embeddings": 4096, "num_hidden_layers": layers, "hidden_size": 32,
        "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": head_size, "rope_scaling": { "rope_type": "yarn", "factor": 4.0 },
    });
    Checkpoint::seeded(config).unwrap()
}

fn engine(layers: usize, head_size: usize) -> Engine {
    let model = Model::new(&checkpoint(layers, head_size), crate::Device::Cpu).unwrap();
    let pool = dram_pool(&model, 64);
    Engine::start(model, pool).unwrap()
}

/// `whole` in stretches of `kept` tokens, between which `cut` tokens give way to `filler` new ones.
fn shortened(engine: &Engine, whole: &[Token], [kept, cut, filler]: [usize; 3]) -> Request {
    let (mut prompt, mut stretches) = (whole[..kept].to_vec(), Vec::new());
    for from in (kept + cut..whole.len()).step_by(kept + cut) {
        prompt.extend(random_tokens(filler, from as u64));
        let tokens = kept.min(whole.len() - from);
        stretches.push(Stretch { from, to: prompt.len(), tokens });
        prompt.extend(&whole[from..][..tokens]);
    }
    let mut edited = request(&prompt, 1);
    let source = Chain::new(engine.key_root(), edited.scope.clone()).block_ids(whole);
    let splice = Splice::new(source.into(), stretches).unwrap();
    edited.scope.record(splice.edit());
    Request { splice: Some(splice), ..edited }
}

fn gap(one: &[Sampled], other: &[Sampled]) -> f32 {
    let pairs = one[0].top.iter().zip(&other[0].top);
    pairs.map(|(one, other)| (one.1 - other.1).abs()).fold(0.0, f32::max)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default()
    })]

    #[test]
    fn carried_kv_is_that_of_its_new_position(
        kept in 1..90_usize, cut in 1..90_usize, filler in 0..9_usize, is_padded: bool,
    ) {
        let (engine, whole) = (engine(1, if is_padded { 24 } else { 64 }), random_tokens(300, 1));
        run(&engine, &request(&whole, 0));
        let edited = shortened(&engine, &whole, [kept, cut, filler]);
        let carried = run(&engine, &edited);
        prop_assert!(carried.usage.carried_tokens > 0 || edited.prompt.len() <= kept + filler + 1);
        let gap = gap(&carried.tokens, &run(&engine, &request(&edited.prompt, 1)).tokens);
        prop_assert!(gap < TOLERANCE, "{gap}");
        assert_nothing_stays_pinned(&engine);
    }
}

#[test]
fn other_tokens_kv_would_be_noticed() {
    let (engine, whole) = (engine(1, 64), random_tokens(300, 1));
    run(&engine, &request(&whole, 0));
    let mut edited = shortened(&engine, &whole, [100, 50, 0]);
    edited.prompt[100..200].copy_from_slice(&whole[100..200]);
    let exact = run(&engine, &request(&edited.prompt, 1));
    assert!(gap(&run(&engine, &edited).tokens, &exact.tokens) > TOLERANCE);
}

#[test]
fn an_edit_changes_nothing_for_its_source_or_for_the_exact_prompt() {
    let model = Model::new(&checkpoint(2, 64), crate::Device::Cpu).unwrap();
    let in_hbm = Loaded::on_stand_in(model.clone(), 64 * model.block_bytes() as u64).unwrap();
    let (whole, fresh) = (random_tokens(10 * B + 5, 1), engine(2, 64));
    for engine in [engine(2, 64), in_hbm.start(dram_pool(&model, 64)).unwrap()] {
        let before = run(&engine, &request(&whole, 8));
        let edited = shortened(&engine, &whole, [4 * B + 3, 2 * B, 4]);
        let carried = run(&engine, &edited);
        assert_eq!(carried.usage.carried_tokens, 4 * B - 3);
        assert_eq!(carried.cached(), 8 * B - 3);

        let exact = run(&engine, &request(&edited.prompt, 1));
        assert_eq!(exact.cached(), 4 * B + 3);
        assert_eq!(exact.tokens, run(&fresh, &request(&edited.prompt, 1)).tokens);
        assert_ne!(exact.tokens, carried.tokens);
        let after = run(&engine, &request(&whole, 8));
        assert_eq!((after.cached(), after.tokens), (whole.len() - 1, before.tokens));

        let again = run(&engine, &Request { splice: None, ..edited.clone() });
        assert_eq!((again.cached(), again.tokens), (edited.prompt.len() - 1, carried.tokens));
    }
}

#[test]
fn what_the_cache_lacks_is_computed_exactly() {
    let whole = random_tokens(10 * B, 1);
    for (held_blocks, carried_tokens) in [(0, 0), (6, 0), (8, 2 * B)] {
        let engine = engine(2, 64);
        run(&engine, &request(&whole[..held_blocks * B + 1], 0));
        let edited = shortened(&engine, &whole, [4 * B, 2 * B, 0]);
        let reply = run(&engine, &edited);
        assert_eq!(reply.usage.carried_tokens, carried_tokens);
        let exact = run(&engine, &request(&edited.prompt, 1));
        assert_eq!(reply.tokens == exact.tokens, carried_tokens == 0);
    }
}

#[test]
fn a_splice_is_refused_unless_its_record_keys_the_blocks() {
    let (engine, whole) = (engine(1, 64), random_tokens(300, 1));
    let edited = shortened(&engine, &whole, [100, 50, 0]);
    let other = shortened(&engine, &whole, [100, 51, 0]);
    for scope in [request(&whole, 0).scope, other.scope] {
        let refusal = engine.submit(Request { scope, ..edited.clone() }, Stage::Whole).err();
        assert!(matches!(refusal, Some(Refusal::Invalid(_))));
    }
}
