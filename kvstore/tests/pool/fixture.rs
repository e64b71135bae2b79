//! A stand-in for an engine. Each token's KV is a hash of the whole prefix up to it, so a wrong,
//! stale or misplaced block cannot pass for the right one.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use hearth_kvstore::{
    BLOCK_TOKENS, BlockId, BlockKey, Chain, KeyRoot, ModelIdentity, Namespace, NvmeConfig, Part,
    Pinned, Pool, PoolConfig, Prefix, Scope, Tier, Token,
};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};
use twox_hash::XxHash3_64;

const TOKEN_BYTES: usize = 200;
/// Not a multiple of the alignment, so that padding is exercised.
pub const BLOCK_BYTES: usize = BLOCK_TOKENS * TOKEN_BYTES;
pub const SLOT_BYTES: u64 = 8192;

pub fn model() -> ModelIdentity {
    ModelIdentity {
        weights_digest: [7; 32],
        adapter: None,
        rope: "theta=10000".into(),
        kv_dtype: "bf16".into(),
        layout: "layers=2".into(),
    }
}

pub fn scope(tenant: &str) -> Scope {
    Scope::new(tenant)
}

pub fn chain() -> Chain {
    Chain::new(KeyRoot::new(&model()), scope("acme"))
}

/// Sequences with different seeds share no token.
pub fn sequence(seed: Token, tokens: usize) -> Vec<Token> {
    (seed * 100_000..).take(tokens).collect()
}

pub fn memory_config(dram_slots: u64) -> PoolConfig {
    PoolConfig { poison: true, ..PoolConfig::new(BLOCK_BYTES, dram_slots * SLOT_BYTES) }
}

pub fn config(dir: &Path, dram_slots: u64, nvme_slots: u64) -> PoolConfig {
    let nvme = NvmeConfig::new(dir, nvme_slots * SLOT_BYTES);
    PoolConfig { nvme: Some(nvme), ..memory_config(dram_slots) }
}

pub fn in_memory(dram_slots: u64) -> Pool {
    Pool::open(memory_config(dram_slots)).unwrap()
}

pub fn on_disk(dir: &Path, dram_slots: u64, nvme_slots: u64) -> Pool {
    Pool::open(config(dir, dram_slots, nvme_slots)).unwrap()
}

pub fn store_dir(dir: &Path) -> PathBuf {
    dir.join("blocks-v3")
}

pub fn slab(dir: &Path) -> PathBuf {
    store_dir(dir).join("blocks.slab")
}

pub fn slab_slots(dir: &Path) -> u64 {
    fs::metadata(slab(dir)).unwrap().len() / SLOT_BYTES
}

pub fn used_slots(pool: &Pool, tier: Tier) -> u64 {
    pool.usage().iter().find(|usage| usage.tier == tier).unwrap().used_bytes / SLOT_BYTES
}

fn kv(tokens: &[Token]) -> Vec<u8> {
    let mut state = 0;
    let rows = tokens.iter().map(|token| {
        state = XxHash3_64::oneshot_with_seed(state, &token.to_le_bytes());
        state.to_le_bytes().repeat(TOKEN_BYTES / 8)
    });
    rows.collect::<Vec<_>>().concat()
}

/// Computes and publishes the blocks of `tokens`, for as long as there is room.
pub fn store_in(pool: &Pool, chain: &Chain, tokens: &[Token]) -> Vec<Pinned> {
    let kv = kv(tokens);
    let blocks = chain.keys(tokens).into_iter().zip(kv.chunks(BLOCK_BYTES));
    let published = blocks.map_while(|(key, bytes)| {
        let mut slot = pool.allocate().ok()?;
        slot[..bytes.len()].copy_from_slice(bytes);
        Some(slot.publish(key))
    });
    published.collect()
}

pub fn store(pool: &Pool, tokens: &[Token]) -> Vec<Pinned> {
    store_in(pool, &chain(), tokens)
}

pub fn save(pool: &Pool, tokens: &[Token]) {
    store(pool, tokens);
    pool.flush();
}

/// Asserts that `prefix` holds the right bytes for the start of `tokens`.
pub fn check(prefix: &Prefix, tokens: &[Token]) {
    assert!(prefix.blocks.iter().all(|hit| hit.tokens == BLOCK_TOKENS));
    assert!(prefix.tail.iter().all(|hit| (1..BLOCK_TOKENS).contains(&hit.tokens)));
    let hits = prefix.blocks.iter().chain(&prefix.tail);
    let bytes: Vec<_> = hits.map(|hit| &hit.block[..hit.tokens * TOKEN_BYTES]).collect();
    assert!(bytes.concat() == kv(&tokens[..prefix.tokens()]), "wrong bytes");
}

pub fn lookup(pool: &Pool, tokens: &[Token]) -> Prefix {
    let prefix = pool.lookup(&chain(), tokens);
    check(&prefix, tokens);
    prefix
}

pub fn cached(pool: &Pool, tokens: &[Token]) -> usize {
    lookup(pool, tokens).tokens()
}

pub fn tiers(prefix: &Prefix) -> Vec<Tier> {
    prefix.blocks.iter().chain(&prefix.tail).map(|hit| hit.tier).collect()
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// A pool with no engine.
pub fn store_on_disk(dir: &Path, dram_bytes: usize, nvme_bytes: usize) -> Pool {
    let nvme = Some(NvmeConfig::new(dir, nvme_bytes as u64));
    Pool::open(PoolConfig { nvme, poison: true, ..PoolConfig::store(dram_bytes as u64) }).unwrap()
}

pub fn named(name: u32) -> BlockKey {
    Namespace::new("model", "layout", "acme").key(&name.to_le_bytes(), Part::default())
}

pub fn ids(names: Range<u32>) -> Vec<BlockId> {
    names.map(|name| named(name).id()).collect()
}

/// The bytes of a named block. No two pages of them are alike.
pub fn contents(id: &BlockId, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(id.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub fn put(pool: &Pool, key: BlockKey, length: usize) -> Option<Pinned> {
    let mut room = pool.allocate_many(&[length]).pop()?;
    room.copy_from_slice(&contents(&key.id(), length));
    Some(room.publish(key))
}

pub fn check_named(block: &Pinned) {
    assert!(**block == contents(&block.id(), block.len()), "wrong bytes");
}

/// Also checks the bytes.
pub fn lengths(blocks: &[Option<Pinned>]) -> Vec<Option<usize>> {
    blocks.iter().flatten().for_each(check_named);
    blocks.iter().map(|block| Some(block.as_ref()?.len())).collect()
}
