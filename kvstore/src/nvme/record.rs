//! The bytes of a drive's index. Numbers in names are big-endian, so that they sort; the rest are
//! little-endian.
//!
//! ```text
//! record   name   0  page:u32
//!          value  id[32]  bytes:u32  checksum:u64  used at:u64  key
//! listing  name   1  anchor[32]  token:u32...          no value
//! ```
//!
//! Records come in address order. In the listing, the sibling that shares the most tokens with a
//! key is next to it.

use crate::{
    BLOCK_TOKENS, BlockId, BlockKey, Checksum, MAX_BLOCK_BYTES, Owner, Token,
    key::{Link, take},
    space::Pages,
};

pub(super) const RECORD: u8 = 0;
const LISTING: u8 = 1;
/// A later time is taken for damage. The clock could overflow from there.
const LATEST_USE: u64 = 1 << 62;

/// All that is known of one copy of a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub page: Pages,
    pub key: BlockKey,
    pub block_bytes: u32,
    pub checksum: Checksum,
    /// When it was written, by the tier's clock. After a restart it stands in for the last use.
    pub used_at: u64,
}

/// The part of a record that is kept in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Summary {
    pub page: Pages,
    pub id: BlockId,
    pub attachment: Option<BlockId>,
    pub owner: Owner,
    pub block_bytes: u32,
    pub has_tokens: bool,
    pub used_at: u64,
}

/// A record to delete.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Removal {
    pub page: Pages,
    /// It is in the listing too.
    pub has_tokens: bool,
}

impl Record {
    pub fn name(page: Pages) -> [u8; 5] {
        let mut name = [RECORD; 5];
        name[1..].copy_from_slice(&page.to_be_bytes());
        name
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut value = Vec::with_capacity(52 + BlockKey::MAX_ENCODED_BYTES);
        value.extend(self.key.id().as_bytes());
        value.extend(self.block_bytes.to_le_bytes());
        value.extend(self.checksum.to_bits().to_le_bytes());
        value.extend(self.used_at.to_le_bytes());
        self.key.encode(&mut value);
        value
    }

    /// `None` unless the value is well formed, and its key hashes to its id.
    pub fn decode(page: Pages, mut value: &[u8]) -> Option<Self> {
        let (id, block_bytes, checksum, used_at) = decode_head(&mut value)?;
        let key = BlockKey::decode(&mut value).filter(|key| key.id() == id && value.is_empty())?;
        Some(Self { page, key, block_bytes, checksum, used_at })
    }
}

impl Summary {
    /// `None` unless the record is well formed. Its id is checked only when the block is read:
    /// hashing a million keys would slow every start.
    pub fn decode(name: &[u8], mut value: &[u8]) -> Option<Self> {
        let page = Pages::from_be_bytes(name.strip_prefix(&[RECORD])?.try_into().ok()?);
        let (id, block_bytes, _, used_at) = decode_head(&mut value)?;
        let (link, owner, tokens) = Link::decode(&mut value)?;
        let (has_tokens, attachment) = (tokens > 0, link.attachment(tokens > 0));
        let is_whole = tokens <= BLOCK_TOKENS && value.len() == tokens * size_of::<Token>();
        is_whole.then_some(Self { page, id, attachment, owner, block_bytes, has_tokens, used_at })
    }
}

fn decode_head(value: &mut &[u8]) -> Option<(BlockId, u32, Checksum, u64)> {
    let id = BlockId::from_bytes(take(value)?);
    let block_bytes = u32::from_le_bytes(take(value)?);
    let checksum = Checksum::from_bits(u64::from_le_bytes(take(value)?));
    let used_at = u64::from_le_bytes(take(value)?);
    let is_sound = (1..=MAX_BLOCK_BYTES).contains(&(block_bytes as usize)) && used_at < LATEST_USE;
    is_sound.then_some((id, block_bytes, checksum, used_at))
}

/// The name in the listing of the block that holds `tokens` at `link`.
pub(super) fn listing_name(link: &Link, tokens: &[Token]) -> Vec<u8> {
    let tokens = tokens.iter().flat_map(|token| token.to_be_bytes());
    [LISTING].into_iter().chain(link.anchor).chain(tokens).collect()
}

/// The key that `name` lists, if it is well formed and at `link`.
pub(super) fn listed_key(link: &Link, name: &[u8]) -> Option<BlockKey> {
    let (tokens, rest) = name.strip_prefix(&[LISTING])?.strip_prefix(&link.anchor)?.as_chunks();
    let tokens: Vec<_> = tokens.iter().copied().map(Token::from_be_bytes).collect();
    let is_sound = rest.is_empty() && (1..=BLOCK_TOKENS).contains(&tokens.len());
    is_sound.then(|| BlockKey::new(*link, &tokens))
}

#[cfg(test)]
mod tests {
    use hearth_fuzz::Fuzz;

    use super::*;
    use crate::{Departure, nvme::NvmeTier};

    const LINK: Link =
        Link { anchor: [0xaa; 32], parent: BlockId::from_bytes([0xbb; 32]), depth: 4 };

    fn record(tokens: &[Token]) -> Record {
        let (key, checksum) = (BlockKey::new(LINK, tokens), Checksum::from_bits(2));
        Record { page: 0x0102, key, block_bytes: 1, checksum, used_at: 3 }
    }

    #[test]
    fn the_stored_layout_is_fixed() {
        let record = record(&[5, 0x0607]);
        let mut expected = record.key.id().as_bytes().to_vec();
        expected.extend([1, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0]);
        expected.extend([[0xaa; 32], [0xbb; 32]].concat());
        expected.extend([4, 0, 0, 0, 0, 0, 0, 0, 2, 5, 0, 0, 0, 7, 6, 0, 0]);
        assert_eq!(
            (Record::name(record.page), record.encode()),
            ([0, 0, 0, 1, 2], expected.clone())
        );
        assert_eq!(Record::decode(record.page, &expected), Some(record.clone()));

        let listed = [&[1][..], &[0xaa; 32], &[0, 0, 0, 5, 0, 0, 6, 7]].concat();
        assert_eq!(listing_name(&LINK, record.key.tokens()), listed);
        assert_eq!(listed_key(&LINK, &listed), Some(record.key));
    }

    #[test]
    fn fuzzed_records_are_refused_or_read_exactly_and_never_break_the_tier() {
        const PAGES: Pages = 1 << 14;
        let entry = |count: usize| {
            let record = Record { page: count as Pages, ..record(&vec![7; count]) };
            [&Record::name(record.page)[..], &record.encode()].concat()
        };
        let (mut tier, mut page) = (NvmeTier::new(0, PAGES, 1), 0);
        let samples: Vec<_> = (0..=BLOCK_TOKENS).map(entry).collect();
        Fuzz::new(20_000).with_memory(8 << 20).run(&samples, |entry| {
            let (name, value) = entry.split_at(entry.len().min(5));
            if let Some(record) = Record::decode(0, value) {
                assert_eq!(record.encode(), value);
                let summary = Summary::decode(&Record::name(0), value).unwrap();
                assert_eq!(
                    (summary.id, summary.block_bytes),
                    (record.key.id(), record.block_bytes)
                );
            }
            let summary = Summary::decode(name, value).ok_or("it is no record")?;
            // At its own page, which is soon taken, and at a free one.
            page += 1;
            tier.resume(0, PAGES, Summary { page, ..summary });
            tier.resume(0, PAGES, summary);
            Ok::<_, &str>(())
        });
        assert!(tier.tree().len() > BLOCK_TOKENS);
        let ids: Vec<_> = tier.tree().scan(0..usize::MAX).map(|(id, _)| id).collect();
        ids.iter().for_each(|id| tier.discard(id, Departure::Damaged));
        assert_eq!(tier.usage().used_bytes, 0);
    }

    #[test]
    fn a_fuzzed_listing_is_refused_or_read_exactly() {
        let samples = [1, 2, BLOCK_TOKENS].map(|count| listing_name(&LINK, &vec![7; count]));
        Fuzz::new(20_000).run(&samples, |name| {
            let key = listed_key(&LINK, name).ok_or("it is no listing")?;
            assert_eq!(listing_name(&LINK, key.tokens()), *name);
            Ok::<_, &str>(())
        });
    }
}
