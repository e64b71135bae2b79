//! A transfer's errors. A block that is absent or damaged is not among them: that is an answer.

use std::{io, net::SocketAddr};

use super::{MAX_BLOCK_BYTES, handshake::VERSION};

/// Why a call to a peer failed. To a cache, each of these is a miss.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum TransferError {
    #[error("the connection failed: {0}")]
    Io(io::Error),
    #[error("the peer did not answer in time")]
    TimedOut,
    #[error("the peer stalled a moment ago, and has not answered since")]
    BackingOff,
    #[error("the transfer was cancelled")]
    Cancelled,
    #[error("the peer has too many connections")]
    Busy,
    #[error("the two sides do not have the same cluster secret")]
    Denied,
    #[error("the peer speaks version {theirs} of the transfer protocol, and this is {VERSION}")]
    Version { theirs: u32 },
    #[error("the peer broke the transfer protocol: {0}")]
    Protocol(&'static str),
    #[error("cannot share memory with the peer: it is on another host, or runs as another user")]
    NoSharedMemory,
    #[error(
        "cannot use RDMA: both sides need a build with the `rdma` feature, an active RDMA port on \
         one network, and a cluster secret"
    )]
    NoRdma,
    #[error("RDMA failed: {0}")]
    Rdma(io::Error),
    #[error("a block has 1 to {MAX_BLOCK_BYTES} bytes, not {bytes}")]
    BlockSize { bytes: usize },
}

impl TransferError {
    pub(super) const OUT_OF_TURN: Self = Self::Protocol("a message out of turn");
}

impl From<io::Error> for TransferError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum StartError {
    #[error("{address} is not a loopback address, so the transfer port needs a cluster secret")]
    NeedsSecret { address: SocketAddr },
    #[error("cannot start the transfer server")]
    Io(#[from] io::Error),
}
