//! The messages of the protocol, and their bytes. Decoding never panics, and allocates in
//! proportion to the bytes that have arrived.
//!
//! ```text
//! frame = kind: u8, body length: u32, checksum of kind and body: u64, body
//! ```
//!
//! Numbers are little-endian. A list runs to the end of the body.

mod field;
#[cfg(test)]
mod tests;

use field::{Field, NO_HEAD, NO_LIST, body, list};
use twox_hash::XxHash3_64;

use super::{ROUND_BLOCKS, ROUND_IDS, TransferError};
use crate::{BlockId, BlockKey, Checksum};

pub(super) const HEADER_BYTES: usize = 13;
/// The most NICs that one connection uses.
pub(super) const MAX_RAILS: usize = 16;

/// What became of a block that was put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    /// It was copied, and can be read now.
    Written,
    /// The pool had it already.
    Present,
    /// All of the pool's memory is in use, or the block is too large for it.
    NoRoom,
    /// It changed on the way, and was dropped.
    Damaged,
}

impl Stored {
    /// Whether the pool held the block when it answered.
    pub fn is_readable(self) -> bool {
        matches!(self, Self::Written | Self::Present)
    }
}

/// Where a lent block lies in its sender's window. The receiver checks it, and knows its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handle {
    pub offset: u64,
    pub checksum: Checksum,
}

/// One end of an RDMA connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RailAddress {
    pub gid: [u8; 16],
    pub lid: u16,
    pub queue: u32,
    pub first_packet: u32,
    /// An `ibv_mtu`.
    pub mtu: u8,
    /// The most reads under way.
    pub reads: u8,
}

/// The first two keep their bytes in every version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Hello {
        version: u32,
        nonce: [u8; 32],
    },
    WrongVersion(u32),
    Busy,
    Challenge([u8; 32]),
    Proof([u8; 32]),
    Denied,
    /// With the name of the server's Unix socket, if it shares its memory.
    Welcome {
        proof: [u8; 32],
        local_name: Option<[u8; 16]>,
    },
    Exists(Vec<BlockId>),
    Found(Vec<bool>),
    /// Each id with the room that the client has for it.
    Get(Vec<(BlockId, u32)>),
    /// The lengths of the leading blocks of a `Get`, where 0 is a miss. The blocks that fit their
    /// room follow.
    Lengths(Vec<u32>),
    /// Keys and lengths. If `eager`, all the bytes follow at once.
    Offer {
        eager: bool,
        blocks: Vec<(BlockKey, u32)>,
    },
    /// Which of the leading blocks of an `Offer` to send.
    Wanted(Vec<bool>),
    Outcome(Vec<Stored>),
    /// Follows the bytes of blocks on a stream.
    Checksums(Vec<Checksum>),
    /// Stands for the bytes of blocks. They stay in place until this lease's `Release`.
    Handles {
        lease: u64,
        handles: Vec<Handle>,
    },
    Release(u64),
    /// Asks to go on over RDMA, or answers that.
    Rails(Vec<RailAddress>),
    /// Precedes `Handles` over RDMA: the key of the sender's memory on each rail.
    Keys(Vec<u32>),
}

/// The start of a frame.
pub(super) struct Header {
    kind: u8,
    pub body_bytes: usize,
    checksum: u64,
}

impl Header {
    pub fn decode(bytes: [u8; HEADER_BYTES], limit_bytes: usize) -> Result<Self, TransferError> {
        let fields: Option<((u8, u32), u64)> = Field::take(&mut &bytes[..]);
        let ((kind, length), checksum) = fields.expect("the fields fill a header");
        if length as usize > limit_bytes {
            return Err(TransferError::Protocol("a frame that is too long"));
        }
        Ok(Self { kind, body_bytes: length as usize, checksum })
    }
}

impl Message {
    /// Appends this message's frame.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (kind, body): (u8, _) = match self {
            Self::Hello { version, nonce } => (1, body(&(*version, *nonce), NO_LIST)),
            Self::WrongVersion(version) => (2, body(version, NO_LIST)),
            Self::Busy => (3, Vec::new()),
            Self::Challenge(nonce) => (4, body(nonce, NO_LIST)),
            Self::Proof(proof) => (5, body(proof, NO_LIST)),
            Self::Denied => (6, Vec::new()),
            Self::Welcome { proof, local_name } => (7, body(proof, local_name.as_slice())),
            Self::Exists(ids) => (8, body(NO_HEAD, ids)),
            Self::Found(found) => (9, body(NO_HEAD, found)),
            Self::Get(blocks) => (10, body(NO_HEAD, blocks)),
            Self::Lengths(lengths) => (11, body(NO_HEAD, lengths)),
            Self::Offer { eager, blocks } => (12, body(eager, blocks)),
            Self::Wanted(wanted) => (13, body(NO_HEAD, wanted)),
            Self::Outcome(outcome) => (14, body(NO_HEAD, outcome)),
            Self::Checksums(checksums) => (15, body(NO_HEAD, checksums)),
            Self::Handles { lease, handles } => (16, body(lease, handles)),
            Self::Release(lease) => (17, body(lease, NO_LIST)),
            Self::Rails(rails) => (18, body(NO_HEAD, rails)),
            Self::Keys(keys) => (19, body(NO_HEAD, keys)),
        };
        ((kind, body.len() as u32), XxHash3_64::oneshot_with_seed(kind.into(), &body)).put(out);
        out.extend(body);
    }

    pub fn decode(header: &Header, mut body: &[u8]) -> Result<Self, TransferError> {
        if XxHash3_64::oneshot_with_seed(header.kind.into(), body) != header.checksum {
            return Err(TransferError::Protocol("a damaged frame"));
        }
        let message = Self::take(header.kind, &mut body).filter(|_| body.is_empty());
        message.ok_or(TransferError::Protocol("a malformed frame"))
    }

    fn take(kind: u8, body: &mut &[u8]) -> Option<Self> {
        Some(match kind {
            1 => Self::Hello { version: Field::take(body)?, nonce: Field::take(body)? },
            2 => Self::WrongVersion(Field::take(body)?),
            3 => Self::Busy,
            4 => Self::Challenge(Field::take(body)?),
            5 => Self::Proof(Field::take(body)?),
            6 => Self::Denied,
            7 => Self::Welcome { proof: Field::take(body)?, local_name: list(body, 1)?.pop() },
            8 => Self::Exists(list(body, ROUND_IDS)?),
            9 => Self::Found(list(body, ROUND_IDS)?),
            10 => Self::Get(list(body, ROUND_BLOCKS)?),
            11 => Self::Lengths(list(body, ROUND_BLOCKS)?),
            12 => Self::Offer { eager: Field::take(body)?, blocks: list(body, ROUND_BLOCKS)? },
            13 => Self::Wanted(list(body, ROUND_BLOCKS)?),
            14 => Self::Outcome(list(body, ROUND_BLOCKS)?),
            15 => Self::Checksums(list(body, ROUND_BLOCKS)?),
            16 => Self::Handles { lease: Field::take(body)?, handles: list(body, ROUND_BLOCKS)? },
            17 => Self::Release(Field::take(body)?),
            18 => Self::Rails(list(body, MAX_RAILS)?),
            19 => Self::Keys(list(body, MAX_RAILS)?),
            _ => return None,
        })
    }
}
