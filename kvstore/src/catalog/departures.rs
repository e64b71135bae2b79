//! Records the blocks that have left a tier.
//!
//! It counts all of them and remembers the latest by id, so that a miss can be explained and a
//! block that comes back can be noticed.

use std::time::Duration;

use hashbrown::HashTable;

use crate::{BlockId, Departure, Evictions};

/// What a table of 2^18 places takes without growing.
const GENERATION: usize = (1 << 18) / 8 * 7;

/// A note is the start of an id, with these bits in place of its lowest.
const REASON: u64 = 0b0111;
const HAS_RETURNED: u64 = 0b1000;

#[derive(Default)]
pub(crate) struct Departures {
    /// The newer first. When it is full, the older is forgotten.
    generations: [HashTable<u64>; 2],
    counts: [Evictions; Departure::ALL.len()],
}

impl Departures {
    /// `age` is the time since the block's last use.
    pub(super) fn note(&mut self, id: &BlockId, why: Departure, bytes: u64, age: Duration) {
        self.counts[why as usize].count(bytes, age);
        if self.generations[0].len() == GENERATION {
            self.generations.swap(0, 1);
            self.generations[0].clear();
        }
        let note = fingerprint(id) | why as u64;
        let entry =
            self.generations[0].entry(hash(&note), |other| hash(other) == hash(&note), hash);
        entry.insert(note);
    }

    /// Counts a block that enters the tier as wanted again, if its departure is remembered.
    pub fn note_return(&mut self, id: &BlockId) {
        let wanted = hash(&fingerprint(id));
        let mut generations = self.generations.iter_mut();
        let note =
            generations.find_map(|notes| notes.find_mut(wanted, |note| hash(note) == wanted));
        if let Some(note) = note.filter(|note| **note & HAS_RETURNED == 0) {
            self.counts[(*note & REASON) as usize].wanted_again += 1;
            *note |= HAS_RETURNED;
        }
    }

    pub fn last(&self, id: &BlockId) -> Option<Departure> {
        let wanted = hash(&fingerprint(id));
        let mut generations = self.generations.iter();
        let note = generations.find_map(|notes| notes.find(wanted, |note| hash(note) == wanted))?;
        Some(Departure::ALL[(note & REASON) as usize])
    }

    pub fn counts(&self) -> Vec<(Departure, Evictions)> {
        Departure::ALL.into_iter().zip(self.counts).collect()
    }
}

fn fingerprint(id: &BlockId) -> u64 {
    u64::from_le_bytes(id.as_bytes().as_chunks().0[0]) & !(REASON | HAS_RETURNED)
}

/// Ids are hashes already. The cleared bits go to the middle, which a table does not use.
fn hash(note: &u64) -> u64 {
    (note & !(REASON | HAS_RETURNED)).rotate_left(32)
}
