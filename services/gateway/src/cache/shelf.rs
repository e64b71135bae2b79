//! A map that is bounded in bytes, and forgets what was used longest ago.

use lru::LruCache;
use parking_lot::Mutex;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::auth::TenantName;

/// What an entry costs beside its value: its key, its links and the allocator's share.
const ENTRY_BYTES: usize = 160;

/// Names a sequence of things within one tenant. The tenant is not hashed with them, so that no
/// choice of content reaches another tenant's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    tenant: u64,
    content: [u8; 16],
}

impl Key {
    pub fn root(tenant: &TenantName) -> Self {
        Self { tenant: xxh3_64(tenant.as_str().as_bytes()), content: [0; 16] }
    }

    pub fn then(self, digest: u128) -> Self {
        let content = xxh3_128([self.content, digest.to_le_bytes()].as_flattened());
        Self { content: content.to_le_bytes(), ..self }
    }

    pub fn then_text(self, text: &str) -> Self {
        self.then(xxh3_128(text.as_bytes()))
    }

    pub fn digest(self) -> u128 {
        u128::from_le_bytes(self.content)
    }
}

pub struct Shelf<Value> {
    capacity_bytes: usize,
    state: Mutex<State<Value>>,
}

struct State<Value> {
    entries: LruCache<Key, (Value, usize)>,
    used_bytes: usize,
}

impl<Value> Shelf<Value> {
    pub fn new(capacity_bytes: usize) -> Self {
        let state = State { entries: LruCache::unbounded(), used_bytes: 0 };
        Self { capacity_bytes, state: Mutex::new(state) }
    }

    pub fn get(&self, key: Key) -> Option<Value>
    where
        Value: Clone,
    {
        self.read(key, Value::clone)
    }

    pub fn read<Part>(&self, key: Key, read: impl FnOnce(&Value) -> Part) -> Option<Part> {
        self.state.lock().entries.get(&key).map(|(value, _)| read(value))
    }

    pub fn put(&self, key: Key, value: Value, bytes: usize) {
        self.update(key, |_| (value, bytes));
    }

    /// Replaces an entry by the value and the size that `change` makes of it.
    pub fn update(&self, key: Key, change: impl FnOnce(Option<Value>) -> (Value, usize)) {
        let mut state = self.state.lock();
        let (value, bytes) = change(state.take(key));
        let bytes = bytes + size_of::<Value>() + ENTRY_BYTES;
        // One entry must not empty the shelf.
        if bytes > self.capacity_bytes / 2 {
            return;
        }
        state.entries.put(key, (value, bytes));
        state.used_bytes += bytes;
        while state.used_bytes > self.capacity_bytes
            && let Some((_, (_, bytes))) = state.entries.pop_lru()
        {
            state.used_bytes -= bytes;
        }
    }

    pub fn remove(&self, key: Key) {
        let removed = self.state.lock().take(key);
        drop(removed);
    }

    /// Removes those entries of `root`'s tenant that should not stay.
    pub fn retain(&self, root: Key, mut stays: impl FnMut(Key, &Value) -> bool) {
        let mut state = self.state.lock();
        let entries = state.entries.iter().filter(|(key, _)| key.tenant == root.tenant);
        let unwanted = entries.filter(|(key, (value, _))| !stays(**key, value));
        let unwanted: Vec<_> = unwanted.map(|(key, _)| *key).collect();
        let removed: Vec<_> = unwanted.into_iter().map(|key| state.take(key)).collect();
        drop((state, removed));
    }

    /// Makes an entry the next to be forgotten.
    pub fn demote(&self, key: Key) {
        self.state.lock().entries.demote(&key);
    }

    pub fn used_bytes(&self) -> usize {
        self.state.lock().used_bytes
    }
}

impl<Value> State<Value> {
    fn take(&mut self, key: Key) -> Option<Value> {
        let (value, bytes) = self.entries.pop(&key)?;
        self.used_bytes -= bytes;
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn key(number: u8) -> Key {
        Key::root(&TenantName::unchecked("red")).then(number.into())
    }

    #[test]
    fn the_demoted_go_first_and_then_the_least_used() {
        let shelf = Shelf::new(3 * (1000 + ENTRY_BYTES));
        (0..3).for_each(|number| shelf.put(key(number), (), 1000));
        shelf.get(key(0));
        shelf.demote(key(2));
        (3..5).for_each(|number| shelf.put(key(number), (), 1000));
        let kept: Vec<_> = (0..5).filter(|&number| shelf.get(key(number)).is_some()).collect();
        assert_eq!(kept, [0, 3, 4]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_counts_what_it_holds_and_stays_within_its_bound(
            steps in prop::collection::vec((0..8_u8, prop::option::of(0..3000_usize)), 0..60),
        ) {
            let shelf = Shelf::new(5000);
            for (number, bytes) in steps {
                match bytes {
                    Some(bytes) => shelf.put(key(number), bytes, bytes),
                    None => shelf.remove(key(number)),
                }
                let held = (0..8).filter_map(|number| shelf.get(key(number)));
                let held: usize = held.map(|bytes| bytes + size_of::<usize>() + ENTRY_BYTES).sum();
                prop_assert_eq!(shelf.used_bytes(), held);
                prop_assert!(held <= 5000);
            }
        }
    }
}
