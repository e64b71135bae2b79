//! The trait behind which transports differ. A carrier moves the bytes of one round across.

use std::{fmt, str::FromStr};

use super::{Sink, Source, TransferError, wire::Wire};
use crate::{BlockId, Checksum};

/// A way to move blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Transport {
    /// Works between any two processes.
    Tcp,
    /// Shared memory, on one host.
    Shm,
    /// One-sided reads between NICs. It needs the `rdma` feature and a secret.
    Rdma,
}

impl Transport {
    pub(super) const ALL: [Self; 3] = [Self::Tcp, Self::Shm, Self::Rdma];
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Tcp => "tcp",
            Self::Shm => "shm",
            Self::Rdma => "rdma",
        })
    }
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = Self::ALL.map(|transport| transport.to_string());
        let index = names.iter().position(|known| known == name);
        index
            .map(|index| Self::ALL[index])
            .ok_or(format!("the transports are {}", names.join(", ")))
    }
}

/// A block on its way out.
#[derive(Clone)]
pub(super) struct Outgoing<'a> {
    pub id: BlockId,
    pub bytes: Source<'a>,
    /// From when the block was stored, so that damage since then shows too.
    pub checksum: Option<Checksum>,
    /// Its place in the server's arena.
    pub offset: Option<u64>,
}

/// A block on its way in, and its place.
pub(super) type Incoming<'a> = (BlockId, Sink<'a>);

/// Both sides know the number of blocks, at least one, and their lengths, none of them zero.
pub(super) trait Carrier: Send {
    /// Returns once the receiver needs `blocks` no longer.
    fn send(&mut self, wire: &mut Wire, blocks: &[Outgoing<'_>]) -> Result<(), TransferError>;

    /// Fills `blocks`, and gives the checksum of each that matches its sender's. Nothing writes to
    /// them once it has returned, with an error or without. It may leave a message queued.
    fn receive(
        &mut self,
        wire: &mut Wire,
        blocks: &mut [Incoming<'_>],
    ) -> Result<Vec<Option<Checksum>>, TransferError>;
}
