//! Stored bytes come back intact or as a miss, and a disk that fails costs only cache.

use std::{fs, path::Path};

use hearth_kvstore::{Departure, Tier};
use tempfile::tempdir;

use crate::fixture::*;

const SLOT: usize = SLOT_BYTES as usize;

fn rewrite(path: &Path, damage: impl Fn(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    damage(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_slab_is_a_miss_and_heals_in_one_recompute() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(Damage, usize); 5] = [
        (|slab| slab[5 * SLOT + 100] ^= 1, 5),
        (|slab| slab.truncate(3 * SLOT + 100), 3),
        (|slab| slab.copy_within(..SLOT, 2 * SLOT), 2),
        (|slab| slab.fill(0), 0),
        (|slab| slab[20 * SLOT] ^= 1, 20),
    ];
    for (damage, intact_blocks) in cases {
        let (dir, tokens) = (tempdir().unwrap(), sequence(0, 20 * 32 + 7));
        save(&on_disk(dir.path(), 32, 32), &tokens);
        rewrite(&slab(dir.path()), damage);

        let pool = on_disk(dir.path(), 32, 32);
        assert_eq!(cached(&pool, &tokens), intact_blocks * 32);
        let departure = pool.departure(&chain().keys(&tokens)[intact_blocks].id());
        // What lies past the end of a slab is not even listed when the pool opens.
        let was_cut = intact_blocks == 3;
        assert_eq!(departure, (!was_cut).then_some((Tier::Nvme, Departure::Damaged)));
        assert!(used_slots(&pool, Tier::Nvme) < 21);
        save(&pool, &tokens);
        drop(pool);
        assert_eq!(cached(&on_disk(dir.path(), 32, 32), &tokens), tokens.len());
    }
}

#[test]
fn damage_to_any_file_of_the_index_never_stops_the_tier() {
    let damages: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| rewrite(path, |bytes| bytes.truncate(bytes.len() / 2)),
        |path| rewrite(path, |bytes| bytes.iter_mut().step_by(50).for_each(|byte| *byte ^= 0x55)),
    ];
    for kind in ["CURRENT", "MANIFEST", ".log", ".sst", "OPTIONS"] {
        for damage in damages {
            let (dir, chains) = (tempdir().unwrap(), [0, 1, 2].map(|seed| sequence(seed, 70)));
            // The second start turns the first one's log into a table.
            save(&on_disk(dir.path(), 16, 16), &chains[0]);
            save(&on_disk(dir.path(), 16, 16), &chains[1]);
            let files = fs::read_dir(store_dir(dir.path()).join("index")).unwrap();
            let files = files.map(|file| file.unwrap());
            let hit: Vec<_> =
                files.filter(|file| file.file_name().to_string_lossy().contains(kind)).collect();
            assert!(!hit.is_empty(), "no {kind} file");
            hit.iter().for_each(|file| damage(&file.path()));

            let pool = on_disk(dir.path(), 16, 16);
            lookup(&pool, &chains[0]);
            lookup(&pool, &chains[1]);
            save(&pool, &chains[2]);
            drop(pool);
            assert_eq!(cached(&on_disk(dir.path(), 16, 16), &chains[2]), 70, "after {kind}");
        }
    }
}

/// A flush ends at a failed write, which may have begun before its obstacle was removed.
fn catch_up(pool: &hearth_kvstore::Pool) {
    assert!((0..8).any(|_| pool.flush_within(std::time::Duration::from_secs(30))));
}

#[test]
fn serving_goes_on_while_slab_writes_fail_and_saving_resumes_after() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 70));
    let pool = on_disk(dir.path(), 6, 16);
    fs::create_dir(slab(dir.path())).unwrap();
    for seed in 1..10 {
        assert_eq!(store(&pool, &sequence(seed, 96)).len(), 3);
    }
    save(&pool, &tokens);
    assert_eq!((cached(&pool, &tokens), used_slots(&pool, Tier::Nvme)), (70, 0));

    fs::remove_dir(slab(dir.path())).unwrap();
    catch_up(&pool);
    drop(pool);
    assert_eq!(cached(&on_disk(dir.path(), 6, 16), &tokens), 70);
}

#[test]
fn an_index_that_could_not_be_written_catches_up() {
    let (dir, tokens) = (tempdir().unwrap(), sequence(0, 70));
    let index = store_dir(dir.path()).join("index");
    fs::create_dir(store_dir(dir.path())).unwrap();
    fs::write(&index, "in the way").unwrap();
    let pool = on_disk(dir.path(), 6, 16);
    save(&pool, &tokens);
    assert!(pool.watch().drain().events.iter().all(|event| event.tier == Tier::Dram));

    fs::remove_file(index).unwrap();
    catch_up(&pool);
    drop(pool);
    assert_eq!(cached(&on_disk(dir.path(), 6, 16), &tokens), 70);
}
