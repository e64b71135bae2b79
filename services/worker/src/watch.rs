//! Merges the changes of a worker's pool with those of vLLM's own cache.
//!
//! A snapshot replaces everything that a scheduler knows of the worker. So when either source needs
//! a snapshot, both send one.

use hearth_kvstore::{BlockEvent, Changes, Pool};
use tokio::sync::broadcast::{Receiver, error::TryRecvError};

use crate::Vllm;

pub struct Watch {
    pool: Pool,
    in_pool: hearth_kvstore::Watch,
    vllm: Option<Vllm>,
    in_vllm: Option<Receiver<BlockEvent>>,
}

impl Watch {
    pub fn new(pool: Pool, vllm: Option<Vllm>) -> Self {
        Self { in_pool: pool.watch(), pool, vllm, in_vllm: None }
    }

    /// The first drain is a snapshot, and so is one that has fallen too far behind.
    pub fn drain(&mut self) -> Changes {
        let mut in_vllm = Vec::new();
        while let Some(receiver) = &mut self.in_vllm {
            match receiver.try_recv() {
                Ok(event) => in_vllm.push(event),
                Err(TryRecvError::Lagged(_)) => {
                    (self.in_pool, self.in_vllm) = (self.pool.watch(), None)
                }
                Err(TryRecvError::Empty | TryRecvError::Closed) => break,
            }
        }
        let mut changes = self.in_pool.drain();
        if let Some(vllm) = self.vllm.as_ref().filter(|_| changes.reset) {
            let (snapshot, receiver) = vllm.watch();
            in_vllm = snapshot;
            self.in_vllm = Some(receiver);
        }
        changes.events.extend(in_vllm);
        changes
    }
}
