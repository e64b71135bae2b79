//! The tier over the stand-in, whose copies complete late and out of order.

mod lifecycle;
mod random;

use std::{
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::*;
use crate::{
    BLOCK_TOKENS, BlockEvent, BlockKey, Chain, KeyRoot, NvmeConfig, PoolConfig, Scope, Tier,
    TierUsage, Token,
};

const B: usize = BLOCK_TOKENS;
/// Not a whole number of pages, so that padding is copied too.
const BLOCK_BYTES: usize = 4000;
const SLOT_BYTES: u64 = 4096;

struct Rig {
    hbm: Hbm,
    device: StandIn,
    pool: Pool,
    chain: Chain,
    _folder: Option<TempDir>,
}

impl Rig {
    fn new(slots: u64, frames: u64, has_nvme: bool, seed: u64) -> Self {
        let folder = has_nvme.then(|| TempDir::new().unwrap());
        let nvme = folder.as_ref().map(|dir| NvmeConfig::new(dir.path().to_owned(), 16 << 20));
        let config = PoolConfig::new(BLOCK_BYTES, frames * SLOT_BYTES);
        let pool = Pool::open(PoolConfig { nvme, poison: true, ..config }).unwrap();
        let (slab, device) = Slab::stand_in(BLOCK_BYTES, slots * SLOT_BYTES, seed).unwrap();
        let scope = Scope::new("a");
        let chain = Chain::new(KeyRoot::from_bytes([1; 32]), scope);
        Self { hbm: Hbm::attach(&pool, slab).unwrap(), device, pool, chain, _folder: folder }
    }

    fn compute(&self, keys: &[BlockKey]) -> Result<Vec<Pinned>, PoolFull> {
        let publish = |(slot, key): (Writing, &BlockKey)| {
            self.device.write(slot.address(), &content(key.id()));
            slot.publish(key.clone())
        };
        Ok(self.hbm.allocate(keys.len())?.into_iter().zip(keys).map(publish).collect())
    }

    fn assert_holds(&self, address: u64, id: BlockId) {
        let mut block = vec![0; BLOCK_BYTES];
        self.device.read(address, &mut block);
        assert!(block == content(id), "the slot of {id:?} has other bytes");
    }

    /// The tier of each block of the prefix, whose bytes are checked.
    fn look_up(&self, tokens: &[Token]) -> Vec<Tier> {
        let hits = self.hbm.lookup(&self.chain, tokens);
        hits.iter().for_each(|hit| self.assert_holds(hit.block.address(), hit.block.id()));
        hits.iter().map(|hit| hit.tier).collect()
    }

    fn empty_dram(&self) {
        self.pool.flush();
        drop(self.pool.allocate_many(&vec![BLOCK_BYTES; self.pool.capacity_blocks()]));
    }

    fn usage(&self) -> TierUsage {
        self.pool.usage()[0]
    }
}

/// A test that fails while copies are paused would otherwise wait for them for ever.
impl Drop for Rig {
    fn drop(&mut self) {
        self.device.set_paused(false);
    }
}

fn content(id: BlockId) -> Vec<u8> {
    let mut block = vec![0; BLOCK_BYTES];
    blake3::Hasher::new().update(id.as_bytes()).finalize_xof().fill(&mut block);
    block
}

fn ids(keys: &[BlockKey]) -> Vec<BlockId> {
    keys.iter().map(BlockKey::id).collect()
}

fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_prefix_is_reported_under_the_tier_that_held_it_and_streams_through_a_small_dram() {
    let (rig, tokens) = (Rig::new(64, 8, true, 1), vec![7; 40 * B + 5]);
    let keys = rig.chain.keys(&tokens);
    for key in keys.chunks(1) {
        rig.compute(key).unwrap();
        rig.pool.flush();
    }
    assert_eq!(rig.look_up(&tokens), [Tier::Hbm; 41]);

    rig.hbm.evict_all();
    rig.empty_dram();
    assert!(rig.hbm.lookup_resident(&rig.chain, &tokens).is_empty());
    drop(rig.pool.get(&ids(&keys[..4])));
    assert_eq!(rig.look_up(&tokens[..2 * B]), [Tier::Dram; 2]);
    let expected = [&[Tier::Hbm; 2][..], &[Tier::Dram; 2], &[Tier::Nvme; 37]].concat();
    assert_eq!(rig.look_up(&tokens), expected);

    let diverging = [&tokens[..3 * B + 9], &[8]].concat();
    let hits = rig.hbm.lookup_resident(&rig.chain, &diverging);
    assert_eq!(hits.iter().map(|hit| hit.tokens).collect::<Vec<_>>(), [B, B, B, 9]);
    assert_eq!(rig.device.misuses(), 0);
}

#[test]
fn peers_read_blocks_that_only_hbm_holds_and_a_block_in_use_is_written_through_again() {
    let rig = Rig::new(8, 4, false, 1);
    let keys = rig.chain.keys(&[7; 3 * B]);
    let (blocks, ids) = (rig.compute(&keys).unwrap(), ids(&keys));
    rig.empty_dram();
    assert_eq!(rig.pool.locate(&ids), [Some(Tier::Hbm); 3]);
    assert!(rig.pool.pin(&ids[0]).is_none());
    for (block, id) in rig.pool.get(&ids).into_iter().zip(&ids) {
        assert!(*block.unwrap() == content(*id));
    }

    rig.empty_dram();
    blocks.into_iter().for_each(|block| block.write_through());
    rig.hbm.evict_all();
    assert_eq!(rig.pool.locate(&ids), [Some(Tier::Dram); 3]);
}

#[test]
fn nothing_is_visible_or_reused_until_its_copy_has_ended() {
    let (rig, tokens) = (Rig::new(4, 8, false, 1), [7; B]);
    let keys = rig.chain.keys(&tokens);
    rig.device.set_paused(true);
    rig.compute(&keys).unwrap();
    eventually(|| rig.device.pending_copies() == 1);
    assert!(rig.pool.pin(&keys[0].id()).is_none());
    assert_eq!(rig.pool.available_blocks(), 7);
    assert!(rig.hbm.allocate(4).is_err());
    rig.device.set_paused(false);
    rig.hbm.evict_all();

    rig.device.set_paused(true);
    thread::scope(|scope| {
        let loading = scope.spawn(|| rig.look_up(&tokens));
        eventually(|| rig.device.pending_copies() == 1);
        let seen = (rig.hbm.pin(&keys[0].id()).is_some(), rig.hbm.available_blocks());
        let frames = rig.pool.available_blocks();
        rig.device.set_paused(false);
        assert_eq!((seen, frames), ((false, 3), 7));
        assert_eq!(loading.join().unwrap(), [Tier::Dram]);
    });
    assert_eq!(rig.device.misuses(), 0);
}

#[test]
fn a_full_dram_costs_cache_and_never_blocks_the_engine() {
    let rig = Rig::new(4, 4, false, 1);
    let frames = rig.pool.allocate_many(&[BLOCK_BYTES; 4]);
    let [lost, kept] = [1, 2].map(|token| rig.chain.keys(&[token; 4 * B]));
    rig.compute(&lost).unwrap();
    eventually(|| rig.compute(&kept).is_ok());
    rig.pool.flush();
    drop(frames);
    eventually(|| rig.pool.pin_many(&ids(&kept)).iter().all(Option::is_some));
    assert_eq!(rig.pool.locate(&ids(&lost)), [None; 4]);
}

#[test]
fn a_copy_that_fails_publishes_nothing_and_ends_the_tier() {
    for direction in [slab::Direction::Up, slab::Direction::Down] {
        let rig = Rig::new(8, 8, false, 1);
        let (below, above) = (rig.chain.keys(&[1; 2 * B]), rig.chain.keys(&[2; B]));
        rig.compute(&below).unwrap();
        rig.hbm.evict_all();
        assert_eq!(rig.hbm.check(), Ok(()));
        rig.device.break_down();
        if direction == slab::Direction::Up {
            assert!(rig.look_up(&[1; 2 * B]).is_empty());
            assert_eq!(rig.usage().used_bytes, 0);
        } else {
            rig.compute(&above).unwrap();
            rig.pool.flush();
            assert!(rig.pool.get(&ids(&above))[0].is_none());
        }
        assert!(rig.hbm.allocate(1).is_err());
        assert!(rig.hbm.check().unwrap_err().to_string().contains("CUDA"));
        eventually(|| rig.pool.usage().iter().all(|tier| tier.pinned_bytes == 0));
    }
}

#[test]
fn a_watcher_gets_hbm_in_its_snapshot_and_hears_when_only_hbm_changes() {
    let rig = Rig::new(4, 4, false, 1);
    let keys = rig.chain.keys(&[7; B]);
    rig.compute(&keys).unwrap();
    rig.pool.flush();
    let event = |tier, removed| BlockEvent { id: keys[0].id(), tier, removed };
    let mut watch = rig.pool.watch();
    assert_eq!(watch.drain().events, [event(Tier::Dram, false), event(Tier::Hbm, false)]);
    rig.hbm.evict_all();
    assert_eq!(watch.drain().events, [event(Tier::Hbm, true)]);
}

#[test]
fn the_copy_benchmark_moves_every_block() {
    let (slab, device) = Slab::stand_in(BLOCK_BYTES, 64 * SLOT_BYTES, 1).unwrap();
    let rates = timing::measure(slab).unwrap();
    assert!(rates.scattered_up > 0.0 && rates.large_down > 0.0 && device.misuses() == 0);
}

#[test]
fn what_cannot_be_had_is_refused_by_name() {
    // Without a driver this fails for want of one, and with one for want of such a GPU.
    let error = Slab::on_gpu(4096, BLOCK_BYTES, 1 << 20).err().unwrap();
    assert!(error.to_string().contains("CUDA"), "{error}");
    assert!(matches!(Slab::stand_in(BLOCK_BYTES, 9000, 1), Err(HbmError::TooSmall { .. })));
    let (slab, _) = Slab::stand_in(BLOCK_BYTES, 1 << 20, 1).unwrap();
    assert!(matches!(Hbm::attach(&Rig::new(4, 4, false, 1).pool, slab), Err(HbmError::WrongPool)));
}
