//! Changing any input of a key changes the key, and tenants share only what is global.

use std::collections::HashSet;

use hearth_kvstore::{BlockId, BlockKey, Chain, KeyRoot, ModelIdentity, Pool, Scope};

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
