//! The CUDA back end on the emulator, against the plain back end.

mod planning;
mod serving;

use std::sync::atomic::Ordering;

use candle_core::Device;
use hearth_kvstore::BLOCK_TOKENS;
use serde_json::{Value, json};

use super::{
    card::Card,
    check::{Oracle, TOLERANCE, miniature},
    emulator::Emulator,
    jobs::{Attend, TensorCores},
    model::{CudaModel, Stepper},
    plan::Target,
    weights::place,
};
use crate::{
    Checkpoint, Model, StepError,
    batch::{Carry, Span},
    model::Computer,
};

const BOTH: [TensorCores; 2] = [TensorCores::Hopper, TensorCores::Ampere];

fn config(query_heads: usize, kv_heads: usize, head_size: usize) -> Value {
    json!({
        "model_type": "llama", "vocab_size": 99, "max_position_embeddings": 4096,
        "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 24,
        "num_attention_heads": query_heads, "num_key_value_heads": kv_heads, "head_dim": head_size,
    })
}

fn smallest() -> Checkpoint {
    Checkpoint::seeded(config(1, 1, 64)).unwrap()
}

fn span<'a>(tokens: &'a [u32], start: usize, addresses: Vec<u64>) -> Span<'a> {
    Span { tokens, start, sealed: &[], open: &mut [], addresses, wants_logits: true }
}

fn assert_kernels_match(checkpoint: &Checkpoint) {
    let oracle = Oracle::new(checkpoint, &Device::Cpu).unwrap();
    for cores in BOTH {
        let error = oracle.error_of(&mut Emulator::new(&BOTH), cores).unwrap();
        assert!(error < TOLERANCE / 2.0, "{cores:?}: {error}");
    }
}

#[test]
fn kernels_match_with_groups_that_do_not_divide_a_tile() {
    assert_kernels_match(&Checkpoint::seeded(config(6, 2, 64)).unwrap());
}

#[test]
fn kernels_match_with_large_heads_their_norms_biases_and_yarn() {
    let mut config = config(2, 1, 128);
    config["model_type"] = "qwen3".into();
    config["tie_word_embeddings"] = true.into();
    config["rope_scaling"] = json!({ "rope_type": "yarn", "factor": 4.0 });
    assert_kernels_match(&miniature(&Checkpoint::seeded(config).unwrap().config));
}

#[test]
fn a_card_that_computes_wrongly_does_not_serve() {
    let mut card = Emulator::new(&[TensorCores::Ampere]);
    // Decode reads the first layer's KV in every layer: a job starts with the layer's offset.
    card.tamper = |kernel, job| {
        if kernel.starts_with("attend_narrow") {
            job[..8].fill(0);
        }
    };
    let error = CudaModel::load(&smallest(), Box::new(card)).err().unwrap().to_string();
    assert!(error.contains("CUDA") && error.contains("self-check failed"), "{error}");
}

#[test]
fn kernels_that_fail_the_check_give_way_to_ones_that_pass() {
    let mut card = Emulator::new(&BOTH);
    card.tamper = |kernel, job| {
        if kernel.starts_with("attend_hopper") {
            // Its output lands on the queries, and what should hold it stays stale.
            let sound: Attend = bytemuck::pod_read_unaligned(job);
            job.copy_from_slice(bytemuck::bytes_of(&Attend { attended: sound.qkv, ..sound }));
        }
    };
    let checkpoint = smallest();
    let model = CudaModel::load(&checkpoint, Box::new(card)).unwrap();
    let gpu = model.profile().gpu.unwrap();
    assert_eq!(gpu.kernels, "ampere");
    assert!((78 << 30..79 << 30).contains(&gpu.spare_bytes));
    let on_cpu = Model::new(&checkpoint, crate::Device::Cpu).unwrap();
    assert_ne!(Model::around(&checkpoint, model).key_root(), on_cpu.key_root());
}

#[test]
fn a_partial_block_keeps_nothing_of_its_last_user_and_other_blocks_are_untouched() {
    let (mut card, checkpoint) = (Emulator::new(&BOTH), smallest());
    let target = Target { cores: BOTH[0], multiprocessors: card.multiprocessors() };
    let mut stepper = Stepper::new(&checkpoint, &mut card, target).unwrap();
    let bytes = stepper.weights.block_bytes();
    let slab = place(&mut card, &vec![0xff; 3 * bytes]).unwrap();
    let addresses = vec![slab.address + 2 * bytes as u64, slab.address];
    stepper.step(&mut card, &[span(&[7; 35], 0, addresses.clone())]).unwrap();
    stepper.step(&mut card, &[span(&[8], 35, addresses)]).unwrap();

    let words: &[u32] = bytemuck::cast_slice(card.finish(&slab, 0, 3 * bytes / 4).unwrap());
    let [tail, unused, _] = [0, 1, 2].map(|slot| &words[slot * bytes / 4..][..bytes / 4]);
    assert!(unused.iter().all(|&word| word == u32::MAX));
    for (line, words) in tail.chunks(64 / 2).enumerate() {
        assert_eq!(words.iter().all(|&word| word == 0), line % BLOCK_TOKENS >= 4, "line {line}");
    }
}

#[test]
fn another_turns_tokens_past_the_end_of_a_sequence_change_nothing() {
    let (mut card, checkpoint) = (Emulator::new(&BOTH), smallest());
    for (cores, added) in [(BOTH[0], 1), (BOTH[0], 20), (BOTH[1], 20)] {
        let target = Target { cores, multiprocessors: 1 };
        let mut stepper = Stepper::new(&checkpoint, &mut card, target).unwrap();
        let block = card.allocate(stepper.weights.block_bytes()).unwrap();
        let [clean, dirty] = [0, 0x7e].map(|byte| {
            stepper.step(&mut card, &[span(&[1, 2, 3], 0, vec![block.address])]).unwrap();
            let line_bytes = 64 * 2;
            for page in (0..block.bytes).step_by(BLOCK_TOKENS * line_bytes) {
                let unused = vec![byte; (BLOCK_TOKENS - 3) * line_bytes];
                card.upload(&unused, &block, page + 3 * line_bytes).unwrap();
            }
            let next = span(&[4; 20][..added], 3, vec![block.address]);
            stepper.step(&mut card, &[next]).unwrap().to_vec()
        });
        assert_eq!(clean, dirty, "{cores:?}, {added} tokens");
    }
}

#[test]
fn carried_kv_is_that_of_its_new_position() {
    // With one layer, a token's KV depends on nothing else.
    let mut config = config(4, 2, 128);
    config["num_hidden_layers"] = 1.into();
    let (mut card, checkpoint) = (Emulator::new(&BOTH), Checkpoint::seeded(config).unwrap());
    let target = Target { cores: BOTH[1], multiprocessors: 1 };
    let mut stepper = Stepper::new(&checkpoint, &mut card, target).unwrap();
    let bytes = stepper.weights.block_bytes();
    let slab = place(&mut card, &vec![0xff; 7 * bytes]).unwrap();
    let [whole, carried, computed] = [0..3, 3..5, 5..7]
        .map(|slots| Vec::from_iter(slots.map(|slot| slab.address + (slot * bytes) as u64)));

    let tokens: Vec<u32> = (0..90).collect();
    stepper.step(&mut card, &[span(&tokens, 0, whole.clone())]).unwrap();
    let (source, target) = (span(&[], 96, whole), span(&tokens[37..89], 0, carried.clone()));
    stepper.carry(&mut card, &Carry { source, from: 37, distance: 37, target }).unwrap();
    let got = stepper.step(&mut card, &[span(&[89], 52, carried)]).unwrap().to_vec();
    let expected = stepper.step(&mut card, &[span(&tokens[37..], 0, computed)]).unwrap();
    assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.1), "{got:?} {expected:?}");
}

#[test]
fn running_out_of_memory_is_an_error_after_which_smaller_steps_go_on() {
    let (mut card, checkpoint) = (Emulator::new(&BOTH), smallest());
    let target = Target { cores: BOTH[0], multiprocessors: 1 };
    let mut stepper = Stepper::new(&checkpoint, &mut card, target).unwrap();
    let block = card.allocate(stepper.weights.block_bytes()).unwrap();
    let mut step = |card: &mut Emulator, tokens: &[u32]| {
        stepper.step(card, &[span(tokens, 0, vec![block.address])]).map(<[f32]>::to_vec)
    };
    let before = step(&mut card, &[1, 2]).unwrap();
    card.free_bytes.store(0, Ordering::Relaxed);
    assert!(matches!(step(&mut card, &[1; 30]).unwrap_err().into(), StepError::OutOfMemory));
    assert_eq!(step(&mut card, &[1, 2]).unwrap(), before);

    let error = Stepper::new(&checkpoint, &mut card, target).err().unwrap().to_string();
    assert!(error.contains("CUDA") && error.contains("OUT_OF_MEMORY"), "{error}");
}

#[test]
fn shapes_without_a_kernel_are_refused_by_name() {
    let mut odd_width = config(1, 1, 64);
    odd_width["intermediate_size"] = 101.into();
    for (config, named) in
        [(config(2, 1, 80), "size 80"), (config(17, 1, 64), "has 17"), (odd_width, "101")]
    {
        let loaded =
            CudaModel::load(&Checkpoint::seeded(config).unwrap(), Box::new(Emulator::new(&BOTH)));
        let error = loaded.err().unwrap().to_string();
        assert!(error.contains("CUDA") && error.contains(named), "{error}");
    }
}
