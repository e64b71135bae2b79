//! The `hearth.v1` gRPC API: generated code, and checked conversions to the pool's types.

mod block_feed;
mod cache;
mod convert;
mod edits;
mod hints;
mod passages;
mod report;
mod sampling;

pub use block_feed::{BlockFeed, HEARTBEAT, fingerprint};
pub use convert::{Malformed, decode_ids, decode_tier, encode_ids};
pub use passages::{Passages, Restored, abridge, abridged};
pub use report::{Row, sum_rows};

/// Messages, clients and servers generated from `proto/hearth/v1`.
#[allow(missing_docs, clippy::all)]
pub mod v1 {
    tonic::include_proto!("hearth.v1");
}

/// The encoded descriptors of every file, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
