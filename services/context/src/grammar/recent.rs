//! A small cache of values that were recently made from a text, such as compiled grammars.
//!
//! There are two generations. When the newer one is full the older is dropped, and an entry that is
//! used moves to the newer.

use std::collections::HashMap;
use std::mem;

/// An entry is taken to grow with the bytes of its grammar, from a fixed part. A generation holds
/// 64 small entries, or a few of the largest.
const ENTRY_WEIGHT: usize = 32 << 10;
const GENERATION_WEIGHT: usize = 2 << 20;

pub struct Recent<V> {
    newer: HashMap<String, (V, usize)>,
    older: HashMap<String, (V, usize)>,
    newer_weight: usize,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new(), newer_weight: 0 }
    }
}

impl<V: Clone> Recent<V> {
    pub fn get(&mut self, text: &str) -> Option<V> {
        if let Some((value, _)) = self.newer.get(text) {
            return Some(value.clone());
        }
        let (value, bytes) = self.older.remove(text)?;
        self.insert(text, value.clone(), bytes);
        Some(value)
    }

    pub fn insert(&mut self, text: &str, value: V, bytes: usize) {
        if self.newer_weight >= GENERATION_WEIGHT {
            self.older = mem::take(&mut self.newer);
            self.newer_weight = 0;
        }
        self.newer_weight += ENTRY_WEIGHT + bytes;
        self.newer.insert(text.to_owned(), (value, bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_is_used_and_stays_small() {
        let mut recent = Recent::default();
        recent.insert("used", 0, 4);
        for number in 1..1000 {
            recent.insert(&number.to_string(), number, 3);
            assert_eq!(recent.get("used"), Some(0));
            assert!(recent.newer.len() + recent.older.len() <= 128);
        }
        assert_eq!((recent.get("1"), recent.get("999")), (None, Some(999)));
    }
}
