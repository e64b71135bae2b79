//! Every CPU kernel family against the plain back end, and that against candle's own models.

use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{llama, qwen2, qwen3};
use hearth_kvstore::Token;
use serde_json::from_value;

use super::{
    Fed,
    checkpoints::{Checkpoint, FAMILIES},
    dram_pool, logits_after, random_tokens,
};
use crate::{InstructionSet, Model, batch::Span, plain::PlainModel};

fn stock_logits(checkpoint: &Checkpoint, tokens: &[Token]) -> Result<Vec<f32>> {
    let weights = VarBuilder::from_tensors(checkpoint.tensors.clone(), DType::F32, &Device::Cpu);
    let (config, input) =
        (checkpoint.config.clone(), Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?);
    let logits =
        match checkpoint.config["model_type"].as_str() {
            Some("qwen2") => qwen2::ModelForCausalLM::new(&from_value(config).unwrap(), weights)?
                .forward(&input, 0),
            Some("qwen3") => qwen3::ModelForCausalLM::new(&from_value(config).unwrap(), weights)?
                .forward(&input, 0),
            _ => {
                let config = from_value::<llama::LlamaConfig>(config).unwrap().into_config(false);
                let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu)?;
                llama::Llama::load(weights, &config)?.forward(&input, 0, &mut cache)
            }
        };
    logits?.flatten_all()?.to_vec1()
}

/// In two steps and in scattered slots, so that the second reads what the first has stored.
fn plain_logits(folder: &Path, tokens: &[Token]) -> Vec<f32> {
    let checkpoint = crate::Checkpoint::open(folder).unwrap();
    let plain = PlainModel::load(&checkpoint, &Device::Cpu, 8).unwrap();
    let step = |start: usize, end: usize| {
        let (tokens, addresses) = (&tokens[start..end], vec![5, 2, 7, 0, 3]);
        let span =
            Span { tokens, start, sealed: &[], open: &mut [], addresses, wants_logits: true };
        plain.forward(&[span]).unwrap()
    };
    let cut = tokens.len() / 3;
    if cut > 0 {
        step(0, cut);
    }
    step(cut, tokens.len())
}

fn worst_gap(ours: &[f32], theirs: &[f32]) -> f32 {
    assert_eq!(ours.len(), theirs.len());
    let gaps = ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs());
    gaps.max_by(f32::total_cmp).unwrap()
}

#[test]
fn logits_match_the_plain_back_end_and_the_stock_models() {
    for family in FAMILIES {
        let checkpoint = Checkpoint::new(family);
        let folder = checkpoint.save();
        for length in [1, 33, 150] {
            let tokens = random_tokens(length, 1);
            let expected = plain_logits(folder.path(), &tokens);
            let worst = worst_gap(&expected, &stock_logits(&checkpoint, &tokens).unwrap());
            assert!(worst < 1e-3, "{family}, plain, {length} tokens: {worst}");
            for instructions in InstructionSet::available() {
                let logits =
                    logits_after(&Model::load_for(folder.path(), instructions).unwrap(), &tokens);
                let worst = worst_gap(&logits, &expected);
                assert!(worst < 0.01, "{family}, {instructions}, {length} tokens: {worst}");
            }
        }
    }
}

#[test]
fn one_instruction_set_continues_from_the_blocks_of_another() {
    let (folder, tokens) = (Checkpoint::new("llama").save(), random_tokens(150, 1));
    let load = |instructions| Model::load_for(folder.path(), instructions).unwrap();
    let reader = load(InstructionSet::best());
    let expected = logits_after(&reader, &tokens);
    for writer in InstructionSet::available().into_iter().map(load) {
        assert!(writer.key_root() == reader.key_root());
        let (pool, mut fed) = (dram_pool(&reader, 8), Fed::new(&reader, &tokens));
        Fed::step(&writer, &pool, vec![(&mut fed, 140)]);
        let logits = Fed::step(&reader, &pool, vec![(&mut fed, 10)]).remove(0);
        assert!(logits.iter().zip(&expected).all(|(mixed, own)| (mixed - own).abs() < 0.01));
    }
}
