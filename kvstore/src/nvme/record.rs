//! The bytes of one index record. Numbers are little-endian.
//!
//! ```text
//! name   id[32]  layer group:u16  shard:u16
//! value  slot:u64  checksum:u64  sequence:u64  depth:u64  parent[32]  anchor[32]  token:u32...
//! ```

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Slot;
use crate::{BLOCK_TOKENS, BlockId, BlockKey, Token, key::Link};

/// A block holds all layers and all heads, which is group 0 and shard 0.
const LAYER_GROUP: u16 = 0;
const SHARD: u16 = 0;

/// Covers a copy's bytes and its name, so another block's intact bytes fail it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checksum(u64);

impl Checksum {
    pub fn of(id: &BlockId, bytes: &[u8]) -> Self {
        Self(xxh3_64_with_seed(bytes, xxh3_64(&Record::name(id))))
    }
}

/// One stored copy of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub slot: Slot,
    pub checksum: Checksum,
    /// Counts writes. After a restart it stands in for the time of last use.
    pub sequence: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub key: BlockKey,
    pub location: Location,
}

impl Record {
    pub fn name(id: &BlockId) -> Vec<u8> {
        [id.as_bytes().as_slice(), &LAYER_GROUP.to_le_bytes(), &SHARD.to_le_bytes()].concat()
    }

    pub fn encode(&self) -> Vec<u8> {
        let Location { slot, checksum, sequence } = self.location;
        let link = self.key.link();
        let mut value = [slot.0, checksum.0, sequence, link.depth].map(u64::to_le_bytes).concat();
        value.extend(link.parent.as_bytes());
        value.extend(link.anchor);
        value.extend(self.key.tokens().iter().flat_map(|token| token.to_le_bytes()));
        value
    }

    /// `None` unless the value is well formed, and its anchor and tokens hash to the name.
    pub fn decode(name: &[u8], mut value: &[u8]) -> Option<Self> {
        let slot = Slot(u64::from_le_bytes(take(&mut value)?));
        let checksum = Checksum(u64::from_le_bytes(take(&mut value)?));
        let sequence = u64::from_le_bytes(take(&mut value)?);
        let depth = u64::from_le_bytes(take(&mut value)?);
        let parent = BlockId::from_bytes(take(&mut value)?);
        let anchor = take(&mut value)?;
        let (tokens, rest) = value.as_chunks();
        if !rest.is_empty() || !(1..=BLOCK_TOKENS).contains(&tokens.len()) {
            return None;
        }
        let tokens: Vec<_> = tokens.iter().copied().map(Token::from_le_bytes).collect();
        let key = BlockKey::new(Link { anchor, parent, depth }, &tokens);
        let location = Location { slot, checksum, sequence };
        (Self::name(&key.id()) == name).then_some(Self { key, location })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record() -> Record {
        let link = Link { anchor: [0xaa; 32], parent: BlockId::from_bytes([0xbb; 32]), depth: 4 };
        let location = Location { slot: Slot(1), checksum: Checksum(2), sequence: 3 };
        Record { key: BlockKey::new(link, &[5, 0x0607]), location }
    }

    #[test]
    fn the_stored_layout_is_fixed() {
        let mut expected = Vec::new();
        for number in 1..=4 {
            expected.extend([number, 0, 0, 0, 0, 0, 0, 0]);
        }
        expected.extend([[0xbb; 32], [0xaa; 32]].concat());
        expected.extend([5, 0, 0, 0, 7, 6, 0, 0]);
        assert_eq!(record().encode(), expected);
        assert_eq!(Record::decode(&Record::name(&record().key.id()), &expected), Some(record()));
    }

    #[test]
    fn a_value_cut_short_is_refused() {
        let (name, value) = (Record::name(&record().key.id()), record().encode());
        for length in 0..value.len() {
            assert_eq!(Record::decode(&name, &value[..length]), None);
        }
    }

    #[test]
    fn a_checksum_is_bound_to_its_block() {
        let [one, other] = [[1; 32], [2; 32]].map(BlockId::from_bytes);
        assert_ne!(Checksum::of(&one, &[0; 4096]), Checksum::of(&other, &[0; 4096]));
    }
}
