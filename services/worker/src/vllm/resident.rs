//! Which blocks are in vLLM's own cache, by Hearth's ids.
//!
//! An event gives a block's tokens and its parent, and a first block's cache salt stands for its
//! scope, so each id is derived as the gateway derived it. A block whose parent is unknown can never
//! be named. After lost events the salts therefore change: vLLM starts new chains, from the pool.

use std::collections::{HashMap, hash_map::Entry};

use hearth_kvstore::{BLOCK_TOKENS, BlockEvent, BlockId, Chain, KeyRoot, Scope, Tier};
use tokio::sync::broadcast;

use super::events::{Hash, Stored};

/// Past this many scopes, all are forgotten.
const MOST_SALTS: usize = 65_536;
/// A watcher that is further behind gets a new snapshot.
const KEPT_CHANGES: usize = 65_536;

pub struct Resident {
    root: KeyRoot,
    /// Makes the salts, so that nobody can guess them.
    salt_key: [u8; 32],
    scopes: HashMap<String, Scope>,
    blocks: HashMap<Hash, Block>,
    /// How many of `blocks` have each id. A global block has a hash for each tenant.
    ids: HashMap<BlockId, usize>,
    changes: broadcast::Sender<BlockEvent>,
}

struct Block {
    id: BlockId,
    after: Chain,
    /// vLLM keeps both if two requests compute one block, and reports each.
    copies: usize,
}

impl Resident {
    pub fn new(root: KeyRoot) -> Self {
        Self {
            root,
            salt_key: rand::random(),
            scopes: HashMap::new(),
            blocks: HashMap::new(),
            ids: HashMap::new(),
            changes: broadcast::Sender::new(KEPT_CHANGES),
        }
    }

    /// What keeps the blocks of `scope` apart from all others in vLLM.
    pub fn salt(&mut self, scope: &Scope) -> String {
        if self.scopes.len() >= MOST_SALTS {
            self.forget();
        }
        let mut hasher = blake3::Hasher::new_keyed(&self.salt_key);
        for number in [scope.purge_epoch, scope.writer.purge_stamp, scope.global_blocks as u64] {
            hasher.update(&number.to_le_bytes());
        }
        let salt = hasher.update(scope.tenant.as_bytes()).finalize().to_string();
        self.scopes.entry(salt.clone()).or_insert_with(|| scope.clone());
        salt
    }

    /// Passes over the blocks of requests that this worker did not send.
    pub fn store(&mut self, event: &Stored) {
        let chain = match &event.parent_block_hash {
            Some(parent) => self.blocks.get(parent).map(|parent| parent.after.clone()),
            None => {
                let scope = event.salt().and_then(|salt| self.scopes.get(salt));
                scope.map(|scope| Chain::new(self.root, scope.clone()))
            }
        };
        let is_aligned = event.token_ids.len() == event.block_hashes.len() * BLOCK_TOKENS;
        let Some(mut chain) = chain.filter(|_| is_aligned) else { return };
        for (hash, tokens) in event.block_hashes.iter().zip(event.token_ids.chunks(BLOCK_TOKENS)) {
            let key = chain.key(tokens);
            chain.advance(&key);
            match self.blocks.entry(*hash) {
                Entry::Occupied(known) => known.into_mut().copies += 1,
                Entry::Vacant(place) => {
                    place.insert(Block { id: key.id(), after: chain.clone(), copies: 1 });
                    self.count_in(key.id());
                }
            }
        }
    }

    pub fn remove(&mut self, hashes: &[Hash]) {
        for hash in hashes {
            let Entry::Occupied(mut block) = self.blocks.entry(*hash) else { continue };
            block.get_mut().copies -= 1;
            if block.get().copies == 0 {
                let id = block.remove().id;
                self.count_out(id);
            }
        }
    }

    /// vLLM has emptied its cache.
    pub fn clear(&mut self) {
        self.blocks.clear();
        for (id, _) in self.ids.drain() {
            let _ = self.changes.send(change(id, true));
        }
    }

    /// What vLLM holds is no longer known. No later request will hit it.
    pub fn forget(&mut self) {
        self.clear();
        self.scopes.clear();
        self.salt_key = rand::random();
    }

    pub fn holds(&self, id: &BlockId) -> bool {
        self.ids.contains_key(id)
    }

    /// How many of vLLM's blocks are known to be cached.
    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// The blocks that it holds now, and every change from then on.
    pub fn watch(&self) -> (Vec<BlockEvent>, broadcast::Receiver<BlockEvent>) {
        (self.ids.keys().map(|id| change(*id, false)).collect(), self.changes.subscribe())
    }

    fn count_in(&mut self, id: BlockId) {
        let count = self.ids.entry(id).or_default();
        *count += 1;
        if *count == 1 {
            let _ = self.changes.send(change(id, false));
        }
    }

    fn count_out(&mut self, id: BlockId) {
        let Entry::Occupied(mut count) = self.ids.entry(id) else { return };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
            let _ = self.changes.send(change(id, true));
        }
    }
}

fn change(id: BlockId, removed: bool) -> BlockEvent {
    BlockEvent { id, tier: Tier::Hbm, removed }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::HashSet,
        hash::{BuildHasher, RandomState},
    };

    use rand::{Rng, SeedableRng, rngs::StdRng};
    use serde_json::json;

    use super::*;

    const ROOT: KeyRoot = KeyRoot::from_bytes([3; 32]);

    fn scope(tenant: &str, purge_epoch: u64, global_blocks: usize) -> Scope {
        Scope { purge_epoch, global_blocks, ..Scope::new(tenant) }
    }

    #[test]
    fn every_part_of_a_scope_is_in_its_salt_and_no_salt_outlives_a_loss() {
        let mut resident = Resident::new(ROOT);
        let mut purged = scope("a", 0, 0);
        purged.writer.purge_stamp = 1;
        let scopes =
            [purged, scope("a", 0, 0), scope("b", 0, 0), scope("a", 1, 0), scope("a", 0, 1)];
        let mut salts: HashSet<_> = scopes.iter().map(|scope| resident.salt(scope)).collect();
        assert!(salts.contains(&resident.salt(&scopes[0])));
        resident.forget();
        salts.insert(resident.salt(&scopes[0]));
        assert_eq!(salts.len(), 6);
    }

    /// Prompts of two words collide, so blocks get copies, and global ones several hashes.
    #[test]
    fn a_watcher_sees_the_gateways_ids_of_exactly_the_blocks_that_are_held() {
        for seed in 0..20 {
            let (mut random, hasher) = (StdRng::seed_from_u64(seed), RandomState::new());
            let mut resident = Resident::new(ROOT);
            let (_, mut changes) = resident.watch();
            let (mut held, mut seen) = (Vec::new(), HashSet::new());
            for _ in 0..60 {
                let scope = scope(["a", "b"][random.random_range(0..2)], 0, 1);
                let salt = resident.salt(&scope);
                let words = (0..random.random_range(1..4)).map(|_| random.random_range(0..2));
                let tokens: Vec<u32> = words.flat_map(|word| [word; BLOCK_TOKENS]).collect();
                let mut parent = None;
                for (index, id) in Chain::new(ROOT, scope).block_ids(&tokens).iter().enumerate() {
                    let prefix = &tokens[..(index + 1) * BLOCK_TOKENS];
                    let hash = hasher.hash_one((&salt, prefix));
                    let event = json!({
                        "block_hashes": [hash],
                        "parent_block_hash": parent.replace(hash),
                        "token_ids": prefix[index * BLOCK_TOKENS..],
                        "extra_keys": [(index == 0).then_some([&salt])],
                    });
                    resident.store(&serde_json::from_value(event).unwrap());
                    held.push((Hash(hash), *id));
                }
                while held.len() > 6 {
                    resident.remove(&[held.swap_remove(random.random_range(0..held.len())).0]);
                }
                while let Ok(BlockEvent { id, removed, .. }) = changes.try_recv() {
                    assert!(if removed { seen.remove(&id) } else { seen.insert(id) });
                }
                assert_eq!(seen, held.iter().map(|(_, id)| *id).collect(), "seed {seed}");
            }
        }
    }
}
