//! Moves blocks between processes. They arrive intact or not at all, and in bounded time.
//!
//! A [`Server`] lends a pool on one TCP port. A [`Client`] reads and writes it from any process,
//! and [`Peers`] copies between it and another pool. All of them block their thread.
//!
//! Work is done in *rounds*: one request, the bytes of a bounded number of blocks, one answer. A
//! connection has one round at a time, and is closed by any round that fails.

mod cancel;
mod carrier;
mod checksums;
mod client;
mod error;
mod handshake;
mod lease;
mod message;
mod peers;
mod pieces;
#[cfg_attr(not(feature = "rdma"), path = "rdma/absent.rs")]
mod rdma;
mod server;
mod shm;
mod tcp;
#[cfg(test)]
mod tests;
mod wire;

pub use cancel::Cancel;
pub use carrier::Transport;
pub use client::{Client, ClientOptions, Loaded, Traffic};
pub use error::{StartError, TransferError};
pub use handshake::Secret;
pub use message::Stored;
pub use peers::{Fetched, Holder, Peers};
pub use pieces::{Pieces, Sink, Source};
pub use server::{Server, ServerOptions};

/// The largest block that can be moved.
pub const MAX_BLOCK_BYTES: usize = 64 << 20;

/// The most blocks in a round.
const ROUND_BLOCKS: usize = 512;
/// The most bytes in a round of several blocks.
const ROUND_BYTES: usize = 4 << 20;
/// The most ids in one existence check.
const ROUND_IDS: usize = 4096;
/// Moving this much costs less than a round trip. Such a round polls for its answer, and a put of
/// one such block sends its bytes unasked.
const SMALL_BYTES: usize = 128 << 10;

/// How many leading blocks of these sizes make a round of at most `limit_bytes`. The first always
/// does, so that every round makes progress.
fn round_length(sizes: impl IntoIterator<Item = usize>, limit_bytes: usize) -> usize {
    let mut total_bytes = 0_usize;
    let fits = |&(index, size): &(usize, usize)| {
        total_bytes = total_bytes.saturating_add(size);
        index == 0 || total_bytes <= limit_bytes
    };
    sizes.into_iter().take(ROUND_BLOCKS).enumerate().take_while(fits).count()
}
