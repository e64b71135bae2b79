//! A row's bits depend on its own context alone.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

use super::{
    Fed,
    checkpoints::{Checkpoint, FAMILIES},
    dram_pool, logits_after, random_tokens,
};
use crate::{InstructionSet, Model};

#[test]
fn chunks_and_batches_change_no_bit() {
    // Each sequence is a list of chunk lengths: single tokens, and runs that cross block boundaries.
    let batches = vec(vec(prop_oneof![Just(1_usize), 30..35_usize, 1..140_usize], 1..5), 1..5);
    let config = Config {
        cases: 6,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    for family in FAMILIES {
        let folder = Checkpoint::new(family).save();
        for instructions in InstructionSet::available() {
            let model = Model::load_for(folder.path(), instructions).unwrap();
            let check = |chunks: Vec<Vec<usize>>| {
                let pool = dram_pool(&model, 80);
                let prompt =
                    |(seed, chunks): (u64, &Vec<usize>)| random_tokens(chunks.iter().sum(), seed);
                let mut fed: Vec<_> =
                    (0..).zip(&chunks).map(|each| Fed::new(&model, &prompt(each))).collect();
                for step in 0..chunks.iter().map(Vec::len).max().unwrap() {
                    let batch: Vec<_> = fed
                        .iter_mut()
                        .zip(&chunks)
                        .filter_map(|(fed, chunks)| Some((fed, *chunks.get(step)?)))
                        .collect();
                    let alone: Vec<_> = batch
                        .iter()
                        .map(|(fed, count)| {
                            logits_after(&model, &fed.tokens[..fed.computed + count])
                        })
                        .collect();
                    prop_assert!(
                        Fed::step(&model, &pool, batch) == alone,
                        "{family}, {instructions}, step {step}"
                    );
                }
                Ok(())
            };
            TestRunner::new(config.clone()).run(&batches, check).unwrap();
        }
    }
}
