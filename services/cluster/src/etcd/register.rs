//! Keeps one member's record in etcd, under a lease.
//!
//! After any failure it takes a new lease and writes the record again. That covers an etcd that has
//! lost its data, and a process that was paused for longer than its lease.

use std::convert::Infallible;
use std::time::Duration;

use etcd_client::{Error, GetOptions, PutOptions};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::record::Record;
use super::{CALL_TIMEOUT, Etcd, Rotation, in_time};

const LEASE_SECONDS: i64 = 5;
const RENEW_EVERY: Duration = Duration::from_secs(1);

/// A member's presence in the cluster. Dropping it lets the lease expire, as a crash would.
pub struct Registration {
    etcd: Etcd,
    wanted: watch::Sender<Record>,
    written: watch::Receiver<Option<Record>>,
    task: AbortOnDropHandle<()>,
}

struct Holder {
    etcd: Etcd,
    wanted: watch::Receiver<Record>,
    written: watch::Sender<Option<Record>>,
}

impl Registration {
    pub(super) fn start(etcd: Etcd, record: Record) -> Self {
        let wanted = watch::Sender::new(record);
        let (report, written) = watch::channel(None);
        let holder = Holder { etcd: etcd.clone(), wanted: wanted.subscribe(), written: report };
        Self { etcd, wanted, written, task: AbortOnDropHandle::new(tokio::spawn(holder.run())) }
    }

    /// Waits until etcd has taken the record, for as long as that takes.
    pub async fn confirmed(&mut self) {
        let wanted = Some(self.wanted.borrow().clone());
        // The sender lives as long as `self`.
        let _ = self.written.wait_for(|written| *written == wanted).await;
    }

    /// Tells the cluster to send no new work. If etcd is down, it waits only briefly.
    pub async fn mark_draining(&mut self) {
        self.wanted.send_modify(Record::mark_draining);
        let _ = tokio::time::timeout(CALL_TIMEOUT, self.confirmed()).await;
    }

    /// Removes the record. If etcd is down, it waits only briefly.
    pub async fn leave(self) {
        drop(self.task);
        let key = self.wanted.borrow().key();
        if self.etcd.delete(&key).await.is_err() {
            tracing::warn!("cannot tell etcd that this member has left; its lease will expire");
        }
    }
}

impl Holder {
    async fn run(mut self) {
        let mut rotation = Rotation::new(&self.etcd);
        loop {
            let ended = self.hold(rotation.endpoint()).await;
            rotation.advance("register", ended).await;
        }
    }

    async fn hold(&mut self, endpoint: &str) -> Result<Infallible, Error> {
        let mut client = self.etcd.connect(endpoint).await?;
        let lease = in_time(client.lease_grant(LEASE_SECONDS, None)).await?.id();
        let (mut keeper, mut renewals) = in_time(client.lease_keep_alive(lease)).await?;
        loop {
            let record = self.wanted.borrow_and_update().clone();
            let (key, value) = (record.key(), record.encode(&self.etcd.secret));
            let leased = PutOptions::new().with_lease(lease);
            in_time(client.put(key.as_str(), value, Some(leased))).await?;
            tracing::info!(
                address = record.address(),
                draining = record.is_draining(),
                "registered"
            );
            self.written.send_replace(Some(record));

            while !self.changes_within(RENEW_EVERY).await {
                keeper.keep_alive().await?;
                if in_time(renewals.message()).await?.is_none_or(|renewal| renewal.ttl() <= 0) {
                    return Err(Error::LeaseKeepAliveError("the lease has expired".to_owned()));
                }
                // The lease outlives a record that somebody deletes.
                let count = GetOptions::new().with_count_only().with_serializable();
                if in_time(client.get(key.as_str(), Some(count))).await?.count() == 0 {
                    break;
                }
            }
        }
    }

    async fn changes_within(&mut self, wait: Duration) -> bool {
        matches!(tokio::time::timeout(wait, self.wanted.changed()).await, Ok(Ok(())))
    }
}
