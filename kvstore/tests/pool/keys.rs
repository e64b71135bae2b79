//! Changing any input of a key changes the key, and tenants share only what is global.

use std::collections::HashSet;

use hearth_kvstore::{
    BlockId, BlockKey, Chain, KeyRoot, ModelIdentity, Namespace, Part, Pool, Scope,
};
use proptest::{collection::vec, prelude::*};

use crate::fixture::*;

/// Computed from the encoding in docs/pool.md by a separate implementation.
#[test]
fn golden_vectors() {
    let scope = Scope { purge_epoch: 3, global_blocks: 1, ..scope("acme") };
    let keys = Chain::new(KeyRoot::new(&model()), scope).keys(&sequence(0, 70));
    assert_eq!(
        keys.iter().map(|key| key.id().to_string()).collect::<Vec<_>>(),
        [
            "af6f1d51bf8e5dad470266524b126ce4f16c5db76dae3dd332b6705ae8ede552",
            "a1a503e43ede3a3dcdd16f1cd7927d5fcb5f37c923248b2ab1f34e2ff68cbc50",
            "fbaac36fccab80b16600fd1c8a682459f5471ad1d1f1e4cefa26efe0739ccf38",
        ]
    );
}

#[test]
fn every_input_is_part_of_the_key() {
    type Edit = fn(&mut ModelIdentity, &mut Scope, &mut Vec<u32>);
    let edits: [Edit; 14] = [
        |_, _, _| {},
        |model, _, _| model.weights_digest[31] ^= 1,
        |model, _, _| model.adapter = Some(String::new()),
        |model, _, _| model.adapter = Some("tools".into()),
        |model, _, _| model.rope.push('0'),
        |model, _, _| model.kv_dtype.push('x'),
        |model, _, _| model.layout.push('0'),
        // The same text, with the boundary between two fields moved.
        |model, _, _| model.layout.insert(0, model.kv_dtype.pop().unwrap()),
        |_, scope, _| scope.tenant.push('2'),
        |_, scope, _| scope.purge_epoch += 1,
        |_, scope, _| scope.global_blocks += 1,
        |_, _, tokens| tokens[0] += 1,
        |_, _, tokens| tokens[39] += 1,
        |_, _, tokens| tokens.push(0),
    ];
    let ids: HashSet<BlockId> = HashSet::from_iter(edits.map(|edit| {
        let (mut model, mut scope, mut tokens) = (model(), scope("acme"), sequence(0, 40));
        edit(&mut model, &mut scope, &mut tokens);
        Chain::new(KeyRoot::new(&model), scope).keys(&tokens)[1].id()
    }));
    assert_eq!(ids.len(), edits.len());
}

#[test]
fn stepping_gives_the_same_keys_as_deriving_them_at_once() {
    let (mut stepped, tokens) = (chain(), sequence(0, 70));
    let keys = chain().keys(&tokens);
    for (key, block) in keys.iter().zip(tokens.chunks_exact(32)) {
        assert_eq!(&stepped.key(block), key);
        stepped.advance(key);
    }
    assert_eq!(stepped.key(&tokens[64..]), keys[2]);
    assert_eq!(chain().block_ids(&tokens), Vec::from_iter(keys[..2].iter().map(BlockKey::id)));
}

#[test]
fn tenants_share_only_global_blocks_on_both_tiers() {
    let (dir, tokens) = (tempfile::tempdir().unwrap(), sequence(0, 70));
    let chain = |tenant, purge_epoch, global_blocks| {
        Chain::new(KeyRoot::new(&model()), Scope { purge_epoch, global_blocks, ..scope(tenant) })
    };
    let assert_isolated = |pool: &Pool| {
        let cached = |chain| pool.lookup(&chain, &tokens).tokens();
        assert_eq!(cached(chain("rival", 0, 0)), 0);
        assert_eq!(cached(chain("rival", 0, 1)), 32);
        assert_eq!(cached(chain("acme", 1, 1)), 32);
        assert_eq!(cached(chain("acme", 0, 0)), 70);
        assert_eq!(cached(chain("acme", 0, 1)), 70);
    };
    let pool = on_disk(dir.path(), 16, 16);
    store_in(&pool, &chain("acme", 0, 0), &tokens);
    store_in(&pool, &chain("acme", 0, 1), &tokens);
    assert_isolated(&pool);
    pool.flush();
    drop(pool);
    assert_isolated(&on_disk(dir.path(), 16, 16));
}

#[test]
fn every_input_of_a_named_key_but_its_parent_is_part_of_its_id() {
    let id = |[model, layout, tenant, name]: [&str; 4], layer_group, shard| {
        Namespace::new(model, layout, tenant).key(name.as_bytes(), Part { layer_group, shard }).id()
    };
    let ids = [
        id(["m", "l", "t", "n"], 0, 0),
        id(["M", "l", "t", "n"], 0, 0),
        id(["m", "L", "t", "n"], 0, 0),
        id(["m", "l", "T", "n"], 0, 0),
        id(["m", "l", "t", "N"], 0, 0),
        id(["ml", "", "t", "n"], 0, 0),
        id(["m", "l", "t", "n"], 1, 0),
        id(["m", "l", "t", "n"], 0, 1),
    ];
    assert_eq!(HashSet::from(ids).len(), ids.len());
    assert_eq!(
        id(["m", "l", "t", "n"], 1, 2).to_string(),
        "acbce22c6b63958ffa879dd3500ef257be590bc883c6f87be637c30ba767f325"
    );

    let child = named(1).with_parent(named(0).id());
    assert_eq!((child.id(), child.parent()), (named(1).id(), Some(named(0).id())));
    assert_eq!(chain().key(&[1]).with_parent(child.id()), chain().key(&[1]));
}

#[test]
fn keys_survive_their_encoding_and_a_cut_one_is_refused() {
    let mut keys = chain().keys(&sequence(0, 40));
    keys.extend([named(0), named(1).with_parent(named(0).id())]);
    let mut bytes = Vec::new();
    keys.iter().for_each(|key| key.encode(&mut bytes));
    let mut rest = bytes.as_slice();
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| BlockKey::decode(&mut rest))), keys);
    for length in 0..BlockKey::MAX_ENCODED_BYTES {
        assert_eq!(BlockKey::decode(&mut &bytes[..length]), None);
    }
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn any_bytes_are_refused_or_are_the_encoding_of_a_key(bytes in vec(0..40u8, 60..260)) {
        let (mut rest, mut again) = (bytes.as_slice(), Vec::new());
        if let Some(key) = BlockKey::decode(&mut rest) {
            key.encode(&mut again);
            prop_assert!(key.tokens().len() <= 32);
            prop_assert_eq!([again.as_slice(), rest].concat(), bytes);
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn skipping_blocks_by_id_leads_where_hashing_them_does(
        first in 1..4_usize, second in 1..4_usize, global_blocks in 0..8_usize,
    ) {
        let scope = Scope { global_blocks, ..Scope::new("acme") };
        let mut chain = Chain::new(KeyRoot::from_bytes([0; 32]), scope);
        let tokens: Vec<_> = (0..250).collect();
        let (keys, passed) = (chain.keys(&tokens), first + second);
        chain.skip(first, keys[first - 1].id());
        chain.skip(second, keys[passed - 1].id());
        prop_assert_eq!(chain.keys(&tokens[passed * 32..]), &keys[passed..]);
    }
}
