//! The NVMe tier when nothing goes wrong: spilling, restarts, capacity and the folder.

use std::{fs, os::unix::fs::PermissionsExt, thread};

use hearth_kvstore::{OpenError, Pool, Tier};
use tempfile::tempdir;

use crate::fixture::*;

#[test]
fn blocks_evicted_from_dram_come_back_from_disk() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 70));
    let pool = on_disk(dir.path(), 4, 64);
    save(&pool, &tokens);
    save(&pool, &sequence(1, 96));
    assert_eq!(pool.lookup_resident(&chain(), &tokens).tokens(), 32);
    assert!(pool.would_read(&chain(), &tokens));
    assert_eq!(tiers(&lookup(&pool, &tokens)), [Tier::Dram, Tier::Nvme, Tier::Nvme]);
    assert!(!pool.would_read(&chain(), &tokens));
    assert_eq!(tiers(&lookup(&pool, &tokens)), [Tier::Dram; 3]);
    assert_eq!(slab_slots(dir.path()), 6);
}

#[test]
fn a_restore_stops_where_dram_is_full() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 20 * 32));
    save(&on_disk(dir.path(), 32, 64), &tokens);
    assert_eq!(cached(&on_disk(dir.path(), 6, 64), &tokens), 6 * 32);
}

#[test]
fn concurrent_restores_share_one_copy_of_each_block() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 40 * 32));
    save(&on_disk(dir.path(), 40, 64), &tokens);
    let pool = on_disk(dir.path(), 40, 64);
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(cached(&pool, &tokens), tokens.len()));
        }
    });
    assert_eq!(pool.available_blocks(), 40);
}

#[test]
fn a_tail_is_read_only_if_it_beats_the_one_in_dram_by_four_tokens() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 20));
    save(&on_disk(dir.path(), 4, 8), &tokens);
    let pool = on_disk(dir.path(), 4, 8);
    store(&pool, &tokens[..10]);
    for (length, expected) in [(13, (10, Tier::Dram)), (14, (14, Tier::Nvme))] {
        assert_eq!(pool.would_read(&chain(), &tokens[..length]), expected.1 == Tier::Nvme);
        let tail = lookup(&pool, &tokens[..length]).tail.unwrap();
        assert_eq!((tail.tokens, tail.tier), expected);
    }
}

#[test]
fn a_growing_tail_keeps_one_copy_on_disk() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 32));
    let pool = on_disk(dir.path(), 8, 8);
    for length in [5, 20, 10, 32] {
        save(&pool, &tokens[..length]);
        assert_eq!(used_slots(&pool, Tier::Nvme), 1);
    }
    drop(pool);
    let pool = on_disk(dir.path(), 8, 8);
    assert_eq!((used_slots(&pool, Tier::Nvme), cached(&pool, &tokens[..5])), (1, 5));
}

#[test]
fn chains_in_use_do_not_age_out_of_the_disk() {
    let (dir, [hot, pinned]) = (tempdir().unwrap(), [0, 1].map(|seed| sequence(seed, 64)));
    let pool = on_disk(dir.path(), 64, 8);
    let guards = store(&pool, &pinned);
    save(&pool, &hot);
    let mut watch = pool.watch();
    watch.drain();
    for seed in 2..12 {
        save(&pool, &sequence(seed, 64));
        pool.lookup_resident(&chain(), &hot);
    }
    let kept = [chain().block_ids(&hot), chain().block_ids(&pinned)].concat();
    assert!(watch.drain().events.iter().all(|event| !kept.contains(&event.id)));
    drop((guards, pool));
    let pool = on_disk(dir.path(), 64, 8);
    assert_eq!((cached(&pool, &hot), cached(&pool, &pinned), slab_slots(dir.path())), (64, 64, 8));
}

#[test]
fn a_chain_longer_than_the_disk_keeps_its_head() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 10 * 32));
    save(&on_disk(dir.path(), 16, 4), &tokens);
    assert_eq!(cached(&on_disk(dir.path(), 16, 4), &tokens), 4 * 32);
}

#[test]
fn eviction_after_a_restart_starts_at_the_end_of_the_oldest_chain() {
    let (dir, chains) = (tempdir().unwrap(), [0, 1, 2].map(|seed| sequence(seed, 64)));
    for tokens in &chains {
        save(&on_disk(dir.path(), 8, 5), tokens);
    }
    let pool = on_disk(dir.path(), 8, 5);
    assert_eq!(chains.map(|tokens| cached(&pool, &tokens)), [32, 64, 64]);
}

#[test]
fn a_smaller_capacity_or_a_newer_format_gives_space_back() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 10 * 32));
    save(&on_disk(dir.path(), 16, 16), &tokens);
    assert_eq!(cached(&on_disk(dir.path(), 16, 3), &tokens), 3 * 32);
    assert_eq!(slab_slots(dir.path()), 3);

    fs::write(dir.path().join("notes.txt"), "not the pool's").unwrap();
    let older = dir.path().join("blocks-v1-6400");
    fs::create_dir(&older).unwrap();
    assert_eq!(cached(&on_disk(dir.path(), 16, 16), &tokens), 3 * 32);
    assert!(!older.exists() && dir.path().join("notes.txt").exists());
}

#[test]
fn the_folder_is_private_exclusive_and_versioned() {
    let parent = tempdir().unwrap();
    let dir = parent.path().join("kv");
    let pool = on_disk(&dir, 4, 4);
    save(&pool, &[1]);
    for folder in [dir.clone(), store_dir(&dir)] {
        assert_eq!(fs::metadata(folder).unwrap().permissions().mode() & 0o777, 0o700);
    }
    assert!(matches!(Pool::open(config(&dir, 4, 4)), Err(OpenError::InUse { .. })));
    drop(pool);

    fs::create_dir(dir.join("blocks-v4")).unwrap();
    let refused = Pool::open(config(&dir, 4, 4));
    assert!(matches!(refused, Err(OpenError::NewerFormat { version: 4, .. })));
    assert_eq!(slab_slots(&dir), 1);
}
