//! Accounts, quotas, purges and the record of evictions.

use std::{
    collections::HashSet,
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use hearth_kvstore::{
    BLOCK_TOKENS, BlockKey, Chain, Departure, Evictions, Holding, KeyRoot, Pool, Purged, Scope,
    TenantId, Tier, TierReport, Token, Writer,
};
use proptest::prelude::*;

use crate::fixture::*;

fn chain_of(tenant: &str, session: u64, purge_stamp: u64) -> Chain {
    let writer = Writer { session, purge_stamp };
    Chain::new(KeyRoot::new(&model()), Scope { writer, ..scope(tenant) })
}

fn report(pool: &Pool, tier: Tier) -> TierReport {
    pool.report().into_iter().find(|report| report.usage.tier == tier).unwrap()
}

/// Used and leased, in blocks.
fn holding(pool: &Pool, tier: Tier, tenant: &str) -> [u64; 2] {
    let found = report(pool, tier).tenants.into_iter().find(|(id, _)| *id == TenantId::of(tenant));
    let Holding { used_bytes, leased_bytes } = found.unwrap_or_default().1;
    [used_bytes / SLOT_BYTES, leased_bytes / SLOT_BYTES]
}

fn evictions(pool: &Pool, tier: Tier, why: Departure) -> Evictions {
    report(pool, tier).evictions[why as usize].1
}

fn purge(pool: &Pool, tenant: &str, session: Option<u64>) -> bool {
    let mut purged = Purged::default();
    purged.add(TenantId::of(tenant), session, 1);
    pool.condemn(&Arc::new(purged));
    pool.sweep().unwrap()
}

fn is_in_files(dir: &Path, bytes: &[u8]) -> bool {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).any(|path| match path.is_dir() {
        true => is_in_files(&path, bytes),
        false => fs::read(path).unwrap_or_default().windows(bytes.len()).any(|at| at == bytes),
    })
}

#[test]
fn a_purged_session_leaves_both_tiers_and_the_files_but_not_what_others_build_on() {
    let dir = tempfile::tempdir().unwrap();
    let shared = sequence(1, 2 * BLOCK_TOKENS);
    let [secret, other] = [2, 3].map(|seed| [shared.clone(), sequence(seed, 70)].concat());
    let pool = on_disk(dir.path(), 32, 32);
    let kv = store_in(&pool, &chain_of("acme", 1, 0), &secret)[3][..64].to_vec();
    store_in(&pool, &chain_of("acme", 2, 0), &other);
    store_in(&pool, &chain_of("bolt", 1, 0), &secret[..64]);
    pool.flush();
    // The owners are read back from the disk.
    drop(pool);
    let pool = on_disk(dir.path(), 32, 32);
    assert_eq!(holding(&pool, Tier::Nvme, "acme"), [8, 0]);
    let tokens: Vec<_> = secret[100..104].iter().flat_map(|token| token.to_le_bytes()).collect();
    assert!(is_in_files(dir.path(), &kv) && is_in_files(dir.path(), &tokens));

    let (running, _) = (lookup(&pool, &secret), lookup(&pool, &other));
    assert!(!purge(&pool, "acme", Some(1)));
    drop(running);
    assert!(pool.sweep().unwrap());
    assert_eq!([cached(&pool, &secret), cached(&pool, &other)], [shared.len(), other.len()]);
    assert_eq!(evictions(&pool, Tier::Nvme, Departure::Purged).blocks, 3);
    assert_eq!(holding(&pool, Tier::Nvme, "bolt"), [2, 0]);
    assert!(!is_in_files(dir.path(), &kv) && !is_in_files(dir.path(), &tokens));
}

#[test]
fn a_purge_covers_late_arrivals_and_spares_what_is_written_after_it() {
    let (pool, [late, fresh]) = (in_memory(16), [1, 2].map(|seed| sequence(seed, 64)));
    put(&pool, named(1), 100);
    assert!(purge(&pool, "acme", None));
    store_in(&pool, &chain_of("acme", 1, 0), &late);
    store_in(&pool, &chain_of("acme", 1, 1), &fresh);
    put(&pool, named(2), 100);
    assert!(pool.sweep().unwrap());
    assert_eq!([cached(&pool, &late), cached(&pool, &fresh)], [0, 64]);
    assert_eq!(lengths(&pool.get(&ids(1..3))), [None, Some(100)]);
}

#[test]
fn blocks_of_format_2_still_hit_and_any_purge_removes_them() {
    let (dir, mut bytes) = (tempfile::tempdir().unwrap(), Vec::new());
    named(1).encode(&mut bytes);
    let without_owner = [&bytes[..72], &[0]].concat();
    let pool = store_on_disk(dir.path(), 1 << 20, 1 << 20);
    put(&pool, BlockKey::decode(&mut &without_owner[..]).unwrap(), 100);
    pool.flush();
    drop(pool);
    fs::rename(store_dir(dir.path()), dir.path().join("blocks-v2")).unwrap();

    let pool = store_on_disk(dir.path(), 1 << 20, 1 << 20);
    assert_eq!(lengths(&pool.get(&ids(1..2))), [Some(100)]);
    assert_eq!(report(&pool, Tier::Nvme).tenants[0].0, TenantId::UNKNOWN);
    assert!(purge(&pool, "anybody", Some(7)));
    assert_eq!(lengths(&pool.get(&ids(1..2))), [None]);
}

#[test]
fn a_quota_takes_the_tenants_own_coldest_blocks_and_soonest_leases() {
    let (pool, now) = (in_memory(32), Instant::now());
    let [foreign, hour, minute, cold, warm] = [1, 2, 3, 4, 5].map(|seed| sequence(seed, 128));
    store_in(&pool, &chain_of("bolt", 1, 0), &foreign);
    for tokens in [&hour, &minute, &cold, &warm] {
        store(&pool, tokens);
    }
    pool.lease(&chain().block_ids(&hour), Duration::from_hours(1), now);
    pool.lease(&chain().block_ids(&minute), Duration::from_mins(1), now);
    pool.limit_bytes(TenantId::of("acme"), Tier::Dram, 11 * SLOT_BYTES);
    assert_eq!(holding(&pool, Tier::Dram, "acme"), [11, 8]);
    assert_eq!([cached(&pool, &cold), cached(&pool, &warm)], [0, 96]);

    pool.limit_leases(TenantId::of("acme"), 5 * SLOT_BYTES);
    pool.limit_bytes(TenantId::of("acme"), Tier::Dram, 4 * SLOT_BYTES);
    assert_eq!((cached(&pool, &hour), holding(&pool, Tier::Dram, "acme")), (128, [4, 4]));
    assert_eq!(holding(&pool, Tier::Dram, "bolt"), [4, 0]);
    assert_eq!(evictions(&pool, Tier::Dram, Departure::Quota).blocks, 12);
}

#[test]
fn evictions_are_counted_with_their_age_and_again_if_they_come_back() {
    let (pool, [first, second]) = (in_memory(4), [1, 2].map(|seed| sequence(seed, 128)));
    store(&pool, &first);
    pool.advance(Instant::now() + Duration::from_secs(600));
    store(&pool, &second);
    store(&pool, &first[..96]);
    let evicted = evictions(&pool, Tier::Dram, Departure::Evicted);
    assert_eq!((evicted.blocks, evicted.wanted_again), (7, 3));
    assert_eq!((evicted.by_age[0], evicted.by_age[10]), (3, 4));
}

proptest! {
    #![proptest_config(seeded(64))]

    /// A block is one of two, so that chains share prefixes.
    #[test]
    fn accounts_add_up_whatever_is_stored_leased_evicted_and_purged(
        steps in prop::collection::vec((0..8_u8, 1..4_u64, prop::collection::vec(0..2_u32, 1..5)), 1..60),
    ) {
        let (pool, now) = (in_memory(10), Instant::now());
        let (mut chains, mut leased) = (Vec::new(), HashSet::new());
        for (action, session, blocks) in steps {
            let tokens: Vec<Token> = blocks.iter().flat_map(|&block| [block; BLOCK_TOKENS]).collect();
            let ids = chain().block_ids(&tokens);
            match action {
                0 => drop(purge(&pool, "acme", Some(session))),
                1 => pool.limit_bytes(TenantId::of("acme"), Tier::Dram, session * SLOT_BYTES),
                2 | 3 => {
                    store_in(&pool, &chain_of("acme", session, 0), &tokens);
                    pool.lease(&ids, Duration::from_mins(session), now);
                    leased.extend(ids.iter().copied());
                    prop_assert!(holding(&pool, Tier::Dram, "acme")[1] >= ids.len() as u64);
                }
                _ => drop(store_in(&pool, &chain_of("acme", session, 0), &tokens)),
            }
            chains.push(ids);
            let covered = chains.iter().flat_map(|ids| &ids[..pool.leased_blocks(ids)]);
            let covered: HashSet<_> = covered.copied().collect();
            let [used, under_lease] = holding(&pool, Tier::Dram, "acme");
            prop_assert_eq!(used, used_slots(&pool, Tier::Dram));
            prop_assert!(covered.is_subset(&leased));
prop_assert_eq!(under_lease, covered.len() as u64);
        }
        chains.iter().for_each(|ids| pool.end_leases(ids));
        prop_assert_eq!(holding(&pool, Tier::Dram, "acme")[1], 0);
    }
}
