//! What transfers and spilling use: batches by id, checksums, the ends of the eviction order, the arena.

use std::{fs::File, os::unix::fs::FileExt};

use hearth_kvstore::{BlockId, BlockKey, Checksum, POISON, Pool, PoolConfig, Tier};
use tempfile::tempdir;

use crate::fixture::*;

const BYTES: usize = 4096;

fn chain_ids(tokens: &[u32]) -> Vec<BlockId> {
    chain().keys(tokens).iter().map(BlockKey::id).collect()
}

#[test]
fn a_batch_finds_each_block_in_whichever_tier_has_it() {
    let dir = tempdir().unwrap();
    let pool = store_on_disk(dir.path(), 4 * BYTES, 16 * BYTES);
    for name in 0..6 {
        put(&pool, named(name), BYTES);
        pool.flush();
    }
    let asked = [0, 9, 2, 0, 1].map(|name| named(name).id());
    let (dram, nvme) = (Some(Tier::Dram), Some(Tier::Nvme));
    assert_eq!(pool.locate(&asked), [nvme, None, dram, nvme, nvme]);
    assert_eq!(lengths(&pool.pin_many(&asked)), [None, None, Some(BYTES), None, None]);
    let blocks = pool.get(&asked);
    assert_eq!(lengths(&blocks), [Some(BYTES), None, Some(BYTES), Some(BYTES), Some(BYTES)]);
    assert_eq!(lengths(&pool.get(&ids(3..6))).iter().flatten().count(), 1);
    pool.release(blocks.into_iter().flatten().collect());
    assert_eq!(pool.usage()[0].pinned_bytes, 0);
}

#[test]
fn a_block_from_disk_has_its_whole_key_and_its_checksum() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 70));
    save(&on_disk(dir.path(), 8, 8), &tokens);
    let pool = on_disk(dir.path(), 8, 8);
    for (block, key) in pool.get(&chain_ids(&tokens)).iter().zip(chain().keys(&tokens)) {
        let block = block.as_ref().unwrap();
        assert_eq!((block.key(), block.checksum()), (&key, Checksum::of(&key.id(), block)));
    }
    assert_eq!(pool.lookup_resident(&chain(), &tokens[..67]).tokens(), 67);
}

#[test]
fn a_given_checksum_goes_to_disk_so_bytes_that_changed_after_it_miss() {
    let dir = tempdir().unwrap();
    let pool = store_on_disk(dir.path(), 4 * BYTES, 4 * BYTES);
    let blocks = pool.allocate_many(&[BYTES; 2]).into_iter().zip(0..).map(|(mut room, name)| {
        room.copy_from_slice(&contents(&named(name).id(), BYTES));
        let checksum = Checksum::of(&named(name).id(), &room);
        room[7] ^= name as u8;
        (room, named(name), Some(checksum))
    });
    pool.publish_many(blocks.collect());
    pool.flush();
    drop(pool);
    let pool = store_on_disk(dir.path(), 4 * BYTES, 4 * BYTES);
    assert_eq!(lengths(&pool.get(&ids(0..2))), [Some(BYTES), None]);
}

#[test]
fn the_coldest_chains_are_whole_and_peeking_keeps_them_coldest() {
    let dir = tempdir().unwrap();
    let shared = sequence(9, 32);
    let chains = [0, 1, 2].map(|seed| [shared.clone(), sequence(seed, 40)].concat());
    let [first, second, third] = chains.each_ref().map(|tokens| chain_ids(tokens));
    for pool in [in_memory(8), on_disk(dir.path(), 4, 8)] {
        chains.iter().for_each(|tokens| save(&pool, tokens));
        assert_eq!(pool.coldest(2), [first.clone(), second.clone()]);
        assert_eq!(pool.warmest(2), [third.clone(), second.clone()]);
        assert!(pool.peek(&first).iter().all(Option::is_some));
        assert_eq!(pool.coldest(9), [first.clone(), second.clone(), third.clone()]);
        pool.get(&first);
        assert_eq!(pool.coldest(9), [second.clone(), third.clone(), first.clone()]);
    }
}

#[test]
fn a_named_parent_outlives_its_child_and_a_cycle_of_parents_still_leaves() {
    let dir = tempdir().unwrap();
    let pool = store_on_disk(dir.path(), 16 * BYTES, 4 * BYTES);
    let put_all = |links: &[(u32, u32)]| {
        for &(name, parent) in links {
            put(&pool, named(name).with_parent(named(parent).id()), BYTES);
            pool.flush();
        }
    };
    put_all(&[(0, 0), (1, 0), (2, 3), (3, 2)]);
    assert_eq!(pool.coldest(1), [ids(0..2)]);
    put_all(&[(4, 4), (5, 5), (6, 6), (7, 7)]);
    assert_eq!(pool.coldest(9), [4, 5, 6, 7].map(|name| ids(name..name + 1)));
}

#[test]
fn a_shared_arena_can_be_read_but_not_changed_and_freed_memory_is_poisoned() {
    assert!(in_memory(4).arena().memfd().is_none());
    let pool = Pool::open(PoolConfig { shareable: true, ..memory_config(600) }).unwrap();
    let _first = pool.allocate().unwrap();
    let (block, arena) = (put(&pool, named(0), 5000).unwrap(), pool.arena());
    let range = arena.address_range();
    assert_eq!(range.start.addr() + block.offset(), block.as_ptr().addr());
    assert_eq!(range.end.addr() - range.start.addr(), 600 * SLOT_BYTES as usize);

    let file = File::from(arena.memfd().unwrap().try_clone_to_owned().unwrap());
    let (offset, mut seen) = (block.offset() as u64, vec![0; 5000]);
    file.read_exact_at(&mut seen, offset).unwrap();
    assert!(seen == *block);
    assert!(file.write_at(&[0], offset).is_err() && file.set_len(0).is_err());

    drop(block);
    drop(pool.allocate_many(&[BLOCK_BYTES; 600]));
    file.read_exact_at(&mut seen, offset).unwrap();
    assert!(seen.iter().all(|byte| *byte == POISON));
}

#[test]
fn a_leading_run_ends_at_the_first_gap_and_is_let_go_of_with_its_last_block() {
    let dir = tempdir().unwrap();
    let (pool, tokens) = (on_disk(dir.path(), 320, 320), sequence(0, 300 * 32));
    save(&pool, &tokens);
    for gap in [0, 1, 128, 299, 300] {
        let mut ids = chain_ids(&tokens);
        ids.insert(gap, named(0).id());
        let mut run = pool.pin_leading(&ids);
        assert!(run.iter().map(|block| block.id()).eq(ids[..gap].iter().copied()));
        let last = run.pop();
        pool.release(run);
        assert_eq!(pool.available_blocks(), 320 - gap);
        drop(last);
        assert_eq!((pool.available_blocks(), pool.usage()[0].pinned_bytes), (320, 0));
    }
}
