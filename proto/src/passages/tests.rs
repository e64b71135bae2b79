use std::future::ready;

use futures::executor::block_on;
use hearth_kvstore::{Chain, KeyRoot, Scope};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn ids_of(tokens: &[Token]) -> Vec<BlockId> {
    let scope = Scope::new("red");
    Chain::new(KeyRoot::from_bytes([0; 32]), scope).block_ids(tokens)
}

/// Returns what the callee made of the prompt, and how many blocks each call left out.
fn send(passages: &Passages, tokens: &[Token], seen_tokens: usize) -> (Restored, Vec<usize>) {
    let (ids, mut calls) = (ids_of(tokens), Vec::new());
    let restored = block_on(abridged(seen_tokens / BLOCK_TOKENS, |skipped| {
        calls.push(skipped);
        let (after, block_ids) = abridge(&ids, skipped);
        ready(passages.restore(&after, &block_ids, &tokens[skipped * BLOCK_TOKENS..]))
    }));
    let restored = restored.unwrap();
    passages.keep(&restored);
    (restored, calls)
}

#[test]
fn a_known_start_is_left_out_and_a_forgotten_one_is_sent_again() {
    let (passages, tokens) = (Passages::default(), Vec::from_iter(0..5000));
    assert_eq!(send(&passages, &tokens[..4200], 0).1, [0]);
    assert_eq!(send(&passages, &tokens, 4200).1, [128]);
    assert_eq!(send(&passages, &tokens[..3000], 2048).1, [32]);
    passages.clear();
    assert_eq!(send(&passages, &tokens, 4200).1, [128, 0]);
}

#[test]
fn ids_that_lead_in_a_circle_are_not_known() {
    let passages = Passages::default();
    let id = BlockId::from_bytes([1; 32]);
    passages.keep(&Restored { ids: vec![id; 64], skipped: 0, tokens: Vec::new() });
    let refusal = passages.restore_ids(id.as_bytes(), &[]).unwrap_err();
    assert_eq!(refusal.code(), Code::FailedPrecondition);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

    #[test]
    fn every_prompt_arrives_whole_however_little_is_remembered(
        capacity_bytes in 0..40_000_usize,
        turns in prop::collection::vec((0..6000_usize, 0..2_u32, 0..2500_usize), 1..12),
    ) {
        let (passages, mut tokens) = (Passages::with_capacity(capacity_bytes), Vec::new());
        for (kept, token, count) in turns {
            tokens.truncate(kept);
            let seen_tokens = tokens.len();
            tokens.resize(seen_tokens + count, token);
            let (restored, _) = send(&passages, &tokens, seen_tokens);
            prop_assert!(restored.tokens == tokens && restored.ids == ids_of(&tokens));
            let state = passages.0.lock();
            let held: isize = state.passages.iter().map(|(_, passage)| passage.bytes()).sum();
            prop_assert!(state.free_bytes >= 0);
            prop_assert_eq!(held + state.free_bytes, capacity_bytes as isize);
        }
    }
}
