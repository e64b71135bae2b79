//! Removes purged blocks from this worker's pool: when it hears of a purge, and again as running
//! turns let go of them or peers bring more.

use std::{sync::Arc, time::Duration};

use hearth_cluster::{Purge, Purges};
use hearth_kvstore::{Pool, Purged};
use hearth_proto::{Passages, v1};
use tokio::{
    sync::Mutex,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tonic::Status;

use crate::Vllm;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long an operator waits for running turns, and how often it is looked at meanwhile.
const PATIENCE: Duration = Duration::from_secs(10);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Sweeper {
    pool: Pool,
    purges: Purges,
    passages: Passages,
    vllm: Option<Vllm>,
    /// What the pool has been told. It is locked for the length of a sweep.
    condemned: Arc<Mutex<Arc<Purged>>>,
}

impl Sweeper {
    pub fn new(pool: Pool, purges: Purges, passages: Passages, vllm: Option<Vllm>) -> Self {
        Self { pool, purges, passages, vllm, condemned: Arc::default() }
    }

    pub async fn run(self) {
        let mut changes = self.purges.changes();
        loop {
            // A failure has been logged, and the blocks are gone from the pool all the same.
            let _ = self.sweep().await;
            let _ = timeout(INTERVAL, changes.changed()).await;
        }
    }

    pub async fn apply(&self, purge: v1::Purge) -> Result<(), Status> {
        let v1::Purge { tenant, session, unix_ms } = purge;
        self.purges.learn([Purge { tenant, session, unix_ms }]);
        let deadline = Instant::now() + PATIENCE;
        while !self.sweep().await? {
            if Instant::now() > deadline {
                return Err(Status::unavailable("running turns still hold some of the blocks"));
            }
            sleep(LOOK_AGAIN_AFTER).await;
        }
        Ok(())
    }

    /// Returns whether no purged block is left.
    pub async fn sweep(&self) -> Result<bool, Status> {
        let (mut condemned, this) = (Arc::clone(&self.condemned).lock_owned().await, self.clone());
        let swept = spawn_blocking(move || {
            let purged = this.purges.purged();
            if !Arc::ptr_eq(&condemned, &purged) {
                this.pool.condemn(&purged);
                this.passages.clear();
                this.vllm.iter().for_each(Vllm::forget);
                *condemned = purged;
            }
            this.pool.sweep()
        });
        swept.await.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            tracing::warn!(%error, "cannot erase purged blocks on disk");
            Status::internal(format!("the blocks are out of use, but not erased on disk: {error}"))
        })
    }
}
