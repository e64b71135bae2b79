//! What the stand-in computes and caches. A block's KV is a hash of its prefix, and a reply is a hash
//! of the KV that was read, so a wrong block changes the reply.

use std::hash::{DefaultHasher, Hash, Hasher};

use hearth_kvstore::{
    BLOCK_TOKENS, BlockId, BlockKey, Chain, KeyRoot, Part, Scope, Token, transfer::Client,
};
use serde_json::{Value, json};

pub const ROOT: KeyRoot = KeyRoot::from_bytes([0x11; 32]);
pub const SHARDS: u16 = 2;
pub const SHARD_BYTES: usize = 4096;

#[derive(Default)]
pub struct Model {
    pub pool: Option<Client>,
    /// Its own cache: vLLM's hash of each block, and Hearth's id.
    pub blocks: Vec<(u64, BlockId)>,
}

pub struct Prefilled {
    /// Of the prompt and its KV.
    pub digest: u64,
    pub events: Vec<Value>,
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn compute(prefix: &[Token], part: Part) -> Vec<u8> {
    hash((prefix, part)).to_le_bytes().repeat(SHARD_BYTES / 8)
}

fn parts() -> impl Iterator<Item = Part> {
    (0..SHARDS).map(|shard| Part { layer_group: 0, shard })
}

impl Model {
    /// Does for `request` what vLLM and Hearth's connector do.
    pub fn prefill(&mut self, request: &Value) -> Prefilled {
        let tokens: Vec<Token> = serde_json::from_value(request["prompt"].clone()).unwrap();
        let (salt, hearth) = (&request["cache_salt"], &request["kv_transfer_params"]["hearth"]);
        let scope = Scope {
            purge_epoch: hearth["purge_epoch"].as_u64().unwrap(),
            global_blocks: hearth["global_blocks"].as_u64().unwrap() as usize,
            ..Scope::new(hearth["tenant"].as_str().unwrap())
        };
        let keys = Chain::new(ROOT, scope).keys(&tokens);
        let (mut digest, mut parent, mut events) = (hash(&tokens), None, Vec::new());
        let (mut local, mut cached) = (0, 0);
        for (index, key) in keys[..tokens.len() / BLOCK_TOKENS].iter().enumerate() {
            let prefix = &tokens[..(index + 1) * BLOCK_TOKENS];
            let name = hash((salt.as_str(), prefix));
            let may_hit = cached == index && prefix.len() < tokens.len();
            let is_local =
                may_hit && local == index && self.blocks.iter().any(|(held, _)| *held == name);
            let loaded = (may_hit && !is_local).then(|| self.load(key)).flatten();
            local += usize::from(is_local);
            cached += usize::from(is_local || loaded.is_some());
            let kv = loaded.unwrap_or_else(|| parts().map(|part| compute(prefix, part)).collect());
            self.save(key, &kv);
            digest = hash((digest, kv));
            if !is_local {
                self.blocks.push((name, key.id()));
                events.push(json!({
                    "type": "BlockStored",
                    "block_hashes": [name],
                    "parent_block_hash": parent,
                    "token_ids": key.tokens(),
                    "block_size": BLOCK_TOKENS,
                    "medium": "GPU",
                    "extra_keys": [(index == 0).then_some([salt])],
                }));
            }
            parent = Some(name);
        }
        events.push(json!({
            "type": "HearthScheduled",
            "attempt": hearth["attempt"],
            "cached_tokens": cached * BLOCK_TOKENS,
            "local_tokens": local * BLOCK_TOKENS,
        }));
        Prefilled { digest, events }
    }

    /// Drops its newest `count` blocks.
    pub fn evict(&mut self, count: usize) -> Value {
        let kept = self.blocks.len().saturating_sub(count);
        let hashes: Vec<_> = self.blocks.drain(kept..).map(|(name, _)| name).collect();
        json!({ "type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU" })
    }

    fn load(&self, key: &BlockKey) -> Option<Vec<Vec<u8>>> {
        let load = |part| {
            let mut bytes = vec![0; SHARD_BYTES];
            let loaded = self.pool.as_ref()?.get(&mut [(key.id().part(part), &mut bytes)]).ok()?;
            loaded[0].is_hit().then_some(bytes)
        };
        parts().map(load).collect()
    }

    fn save(&self, key: &BlockKey, kv: &[Vec<u8>]) {
        let blocks = parts().zip(kv).map(|(part, bytes)| (key.part(part), &bytes[..]));
        self.pool.as_ref().map(|pool| pool.put(&blocks.collect::<Vec<_>>()));
    }
}
