//! Mutants of binary records. Most keep their length, as a record of fixed fields must.

use std::ops::Range;

use rand::{Rng, rngs::StdRng};

use crate::{Input, pick};

/// Numbers at which counts, lengths and sums go wrong.
#[rustfmt::skip]
pub const EDGES: [u64; 18] = [
    0, 1, 2, 31, 32, 33, 127, 128, 255, 256, 65_536, (1 << 31) - 1, u32::MAX as u64, 1 << 32,
    1 << 53, i64::MAX as u64, 1 << 63, u64::MAX,
];

impl Input for Vec<u8> {
    fn mutate(&mut self, donor: &Self, random: &mut StdRng) {
        let span = span(self.len(), random);
        let noise = match random.random_range(0..8) {
            0 => return self.truncate(span.start),
            1 => return drop(self.drain(span)),
            2 => return self.extend_from_within(span.start..),
            3 => {
                let piece = &donor[self::span(donor.len(), random)];
                return drop(self.splice(span, piece.iter().copied()));
            }
            4 => vec![random.random()],
            5 => vec![0xff; span.len()],
            _ => pick(&EDGES, random).to_le_bytes()[..*pick(&[1, 2, 4, 8], random)].to_vec(),
        };
        self[span.start..].iter_mut().zip(noise).for_each(|(byte, new)| *byte = new);
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.clone()
    }
}

/// A stretch of so many items, which is mostly short and may be empty.
pub fn span(length: usize, random: &mut StdRng) -> Range<usize> {
    let start = random.random_range(0..=length);
    let longest = *pick(&[1, 4, 16, 64], random);
    start..length.min(start + random.random_range(0..=longest))
}
