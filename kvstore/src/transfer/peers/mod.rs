//! Copies blocks between this process's pool and those of its peers.

mod claims;
mod fetch;

use std::{
    collections::HashMap,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use claims::Claims;
pub use fetch::{Fetched, Holder};
use parking_lot::Mutex;

use super::{Cancel, Client, ClientOptions, Stored, Traffic, TransferError, carrier::Outgoing};
use crate::{BlockId, Pinned, Pool};

/// Addresses come and go. A peer that has not been called for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(3600);

/// A pool's way to other pools. Clones share their connections and their fetches.
#[derive(Clone)]
pub struct Peers(Arc<Shared>);

struct Shared {
    pool: Pool,
    options: ClientOptions,
    /// A client for each peer's address, with the time of its last use.
    clients: Mutex<HashMap<String, (Client, Instant)>>,
    claims: Claims,
}

impl Peers {
    /// Connects to nobody yet.
    pub fn new(pool: Pool, options: ClientOptions) -> Self {
        Self(Arc::new(Shared {
            pool,
            options,
            clients: Mutex::default(),
            claims: Claims::default(),
        }))
    }

    /// Whether the pool at `address` has each block, on any tier.
    pub fn exists(
        &self,
        address: &str,
        ids: &[BlockId],
        cancel: &Cancel,
    ) -> Result<Vec<bool>, TransferError> {
        self.client(address, cancel).exists(ids)
    }

    /// Gives the pool at `address` those of `blocks` that it lacks.
    pub fn push(
        &self,
        address: &str,
        blocks: &[Pinned],
        cancel: &Cancel,
    ) -> Result<Vec<Stored>, TransferError> {
        let blocks = blocks.iter().map(|block| (block.key(), Outgoing::from(block)));
        self.client(address, cancel).send(blocks.collect())
    }

    /// The counts of every peer that was called lately, by address.
    pub fn traffic(&self) -> Vec<Traffic> {
        let clients = self.0.clients.lock();
        let mut traffic: Vec<_> =
            clients.values().flat_map(|(client, _)| client.traffic()).collect();
        traffic.sort_by_cached_key(|traffic| (traffic.peer.clone(), traffic.transport));
        traffic
    }

    fn client(&self, address: &str, cancel: &Cancel) -> Client {
        let mut clients = self.0.clients.lock();
        if !clients.contains_key(address) {
            clients.retain(|_, (_, used_at)| used_at.elapsed() < MEMORY);
        }
        let new = || (Client::new(address, self.0.options.clone()), Instant::now());
        let (client, used_at) = clients.entry(address.to_owned()).or_insert_with(new);
        *used_at = Instant::now();
        client.with_cancel(cancel)
    }
}

impl fmt::Debug for Peers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Peers").field("options", &self.0.options).finish_non_exhaustive()
    }
}
