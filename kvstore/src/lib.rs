//! Block keys and the tiered KV pool.
//!
//! A [`Chain`] turns tokens into keys. A [`Pool`] stores opaque, immutable blocks under them, in
//! DRAM and behind that on NVMe. Stored bytes come back intact or as a miss.
//!
//! ```
//! use hearth_kvstore::{Chain, KeyRoot, ModelIdentity, Pool, PoolConfig, Scope};
//!
//! let root = KeyRoot::new(&ModelIdentity {
//!     weights_digest: [7; 32],
//!     adapter: None,
//!     rope: "theta=10000".into(),
//!     kv_dtype: "bf16".into(),
//!     layout: "layers=2".into(),
//! });
//! let chain = Chain::new(root, Scope::new("acme"));
//! let pool = Pool::open(PoolConfig::new(4096, 1 << 20))?;
//!
//! let mut block = pool.allocate()?;
//! block.fill(42);
//! block.publish(chain.key(&[1, 2, 3]));
//!
//! assert_eq!(pool.lookup(&chain, &[1, 2, 9]).tokens(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg_attr(not(all(feature = "cuda", feature = "nvme")), allow(dead_code, unused_imports))]

mod catalog;
mod checksum;
mod config;
mod dram;
mod error;
pub mod hbm;
mod journal;
mod key;
mod ledger;
mod nvme;
mod pool;
mod report;
mod retention;
mod sim_tier;
mod slab;
mod space;
mod tier;
pub mod transfer;

pub use checksum::Checksum;
pub use config::{LONGEST_LEASE, MAX_BLOCK_BYTES, NvmeConfig, PoolConfig};
pub use dram::{Arena, POISON};
pub use error::{OpenError, PoolFull};
pub use key::{
    BLOCK_TOKENS, BlockId, BlockKey, Chain, Edit, KeyRoot, ModelIdentity, Namespace, Owner, Part,
    Purged, Scope, Splice, Stretch, TenantId, Token, Writer,
};
pub use pool::{Changes, Hit, Pinned, Pool, Prefix, Watch, Writing};
pub use report::{Departure, Evictions, Holding, TierReport};
pub use retention::{Eviction, Hint, Prospect, SessionId, Stop, Turn, TurnId, Waiting};
pub use sim_tier::SimTier;
pub use tier::{BlockEvent, Tier, TierUsage};
