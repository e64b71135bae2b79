//! The checksum that goes with every copy of a block, on disk and on the wire.

// This one picks its vector instructions at run time.
use twox_hash::XxHash3_64;

use crate::BlockId;

/// XXH3-64 of a block's bytes, xor XXH3-64 of its id: another block's intact bytes fail it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checksum(u64);

impl Checksum {
    /// Reads all of `bytes`.
    pub fn of(id: &BlockId, bytes: &[u8]) -> Self {
        Self::bind(id, XxHash3_64::oneshot(bytes))
    }

    /// From the XXH3-64 of the bytes, which a receiver can take while they arrive.
    pub(crate) fn bind(id: &BlockId, bytes_hash: u64) -> Self {
        Self(bytes_hash ^ XxHash3_64::oneshot(id.as_bytes()))
    }

    /// The form that is stored and sent.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// Reverses [`to_bits`](Self::to_bits).
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}
