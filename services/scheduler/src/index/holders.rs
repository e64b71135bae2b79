//! Encodes in one 64-bit word which pools hold a block.
//!
//! Most blocks have few holders, and the word lists them. For more it names a row of bits in the
//! table. Either way, two blocks' words tell whether they have the same holders.

use hearth_kvstore::Tier;

/// The most pools that one index holds.
pub const MOST_POOLS: usize = 1 << 12;
/// The most holders that a word lists.
pub const MOST_LISTED: usize = 4;
pub const TIERS: [Tier; 3] = [Tier::Hbm, Tier::Dram, Tier::Nvme];
/// The pools whose bits share a word of a row.
pub const GROUP_POOLS: usize = u64::BITS as usize;

const IN_ROW: u64 = 1 << 63;
const ROW_BITS: u64 = u32::MAX as u64;
const SIGNATURE_BITS: u64 = !(IN_ROW | ROW_BITS);

/// A pool's place in rows and in answers. Below [`MOST_POOLS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolNumber(pub(super) u16);

impl PoolNumber {
    pub(super) fn group(self) -> usize {
        usize::from(self.0) / GROUP_POOLS
    }

    pub(super) fn bit(self) -> u64 {
        1 << (usize::from(self.0) % GROUP_POOLS)
    }
}

/// One tier of one pool.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    pub pool: PoolNumber,
    pub tier: Tier,
}

impl Lane {
    /// The lanes whose bits are set in one group of a row.
    pub fn all_in(group: usize, words: [u64; 3]) -> impl Iterator<Item = Self> {
        TIERS.into_iter().zip(words).flat_map(move |(tier, word)| {
            let pool = move |bit| PoolNumber((group * GROUP_POOLS + bit) as u16);
            set_bits(word).map(move |bit| Self { pool: pool(bit), tier })
        })
    }

    /// Its share of a row's signature. SplitMix64's mixing keeps shares from cancelling.
    fn signature(self) -> u64 {
        let lane = u64::from(self.pool.0) << 2 | self.tier as u64;
        let mut bits = (lane + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits & SIGNATURE_BITS
    }
}

/// What happened to a block.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    pub lane: Lane,
    pub removed: bool,
}

/// With the top bit clear, four 16-bit fields in falling order: each a pool's number above a bit
/// for each tier, or zero. With it set, a 31-bit signature of a row's bits, and the row's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holders(pub u64);

impl Holders {
    pub const NONE: Self = Self(0);

    /// Names a row in which no bit is set yet.
    pub fn empty_row(row: u32) -> Self {
        Self(IN_ROW | u64::from(row))
    }

    pub fn row(self) -> Option<u32> {
        (self.0 & IN_ROW != 0).then_some(self.0 as u32)
    }

    /// The word for the same row, once `lane`'s bit has been flipped there.
    pub fn flipped(self, lane: Lane) -> Self {
        Self(self.0 ^ lane.signature())
    }

    /// Whether they are the same holders. Unlike rows pass for alike once in 2^31 times.
    pub fn alike(self, other: Self) -> bool {
        let ignored = if self.row().is_some() { ROW_BITS } else { 0 };
        (self.0 ^ other.0) & !ignored == 0
    }

    /// Each listed pool, with a bit for each of its tiers. Not for a word that names a row.
    pub fn listed(self) -> impl Iterator<Item = (PoolNumber, u16)> {
        let fields = self.fields().into_iter().take_while(|&field| field != 0);
        fields.map(|field| (PoolNumber(field >> 3), field & 0b111))
    }

    pub fn listed_lanes(self) -> impl Iterator<Item = Lane> {
        self.listed().flat_map(|(pool, tiers)| {
            set_bits(tiers.into()).map(move |tier| Lane { pool, tier: TIERS[tier] })
        })
    }

    /// The list after `change`, or `None` if it would be too long.
    pub fn listed_after(self, Change { lane, removed }: Change) -> Option<Self> {
        let (pool, tier) = (lane.pool.0 << 3, 1 << lane.tier as u16);
        let mut fields = self.fields();
        // Zeros come last, so the pool's own field is found before a free one.
        let Some(field) = fields.iter_mut().find(|field| **field & !0b111 == pool || **field == 0)
        else {
            return removed.then_some(self);
        };
        let tiers = if removed { *field & 0b111 & !tier } else { *field & 0b111 | tier };
        *field = if tiers == 0 { 0 } else { pool | tiers };
        fields.sort_unstable();
        Some(Self(fields.into_iter().fold(0, |word, field| word << 16 | u64::from(field))))
    }

    fn fields(self) -> [u16; MOST_LISTED] {
        std::array::from_fn(|field| (self.0 >> (16 * field)) as u16)
    }
}

/// The positions of the ones in `word`.
pub fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
