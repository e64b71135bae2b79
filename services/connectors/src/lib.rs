//! The native half of the Python package `hearthkv`. Its types are in `_native.pyi`.
//!
//! Bytes move between the pool and the caller's own memory, and every call that waits or hashes
//! much does so without the GIL.

mod blocks;
mod client;
mod digest;
mod keys;
mod pages;
mod resume;

/// Hearth's pool client.
#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        blocks::Blocks,
        client::{Client, PoolError, Refused},
        digest::digest_files,
        keys::{Chain, Keys, Namespace, key_root},
        pages::Pages,
    };
}
