//! Gets a parcel of sessions to its *heir*, the gateway that takes them over, exactly once.
//!
//! Once the sender has recorded a parcel's departure, only the heir can say which of the two has
//! the sessions. So the heir is asked until it answers, or until its record is deleted from etcd.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::try_join_all;
use hearth_cluster::Replica;
use hearth_proto::v1::{
    self, Parcel, SessionAddress, StoreRecord, inheritance_service_client::InheritanceServiceClient,
};
use tonic::{Code, Status};

use super::Retirement;
use crate::{
    error::Error,
    store::{Departure, SessionKey},
};

const RETRY_AFTER: Duration = Duration::from_millis(250);

impl Retirement {
    /// Sends sessions that are barred. Returns the heir's objection if they stay.
    pub(super) async fn send(
        &self,
        departure: Departure,
        records: Vec<StoreRecord>,
    ) -> Result<Option<String>, Error> {
        let noted = departure.clone();
        self.sessions.with_all(&[], move |store, _| store.begin_departure(&noted)).await?;
        Ok(self.settle(&departure, departure.parcel(records)).await)
    }

    /// Bars the sessions before it returns, and so before any call is served.
    pub(super) fn resume(self: &Arc<Self>, departure: Departure) {
        let (this, keys) = (Arc::clone(self), departure.keys());
        let bars: Vec<_> = keys.iter().map(|key| self.gates.of(key).try_write_owned()).collect();
        let alone = Arc::clone(&self.sending).try_lock_owned();
        self.has_sent.store(true, Ordering::SeqCst);
        tokio::spawn(async move {
            let _held = (bars, alone);
            let pack = || async { Ok(this.sessions.pack(&keys).await?) };
            let Some(records) = persistently("read the sessions that were moving", pack).await
            else {
                // They have been forked since, so the write was reported as failed and nothing sent.
                return this.record(&[]).await;
            };
            let objection = this.settle(&departure, departure.parcel(records)).await;
            tracing::info!(objection, "settled a move that a restart had interrupted");
        });
    }

    async fn settle(&self, departure: &Departure, parcel: Parcel) -> Option<String> {
        let deliver = || self.deliver(&departure.heir_id, &parcel);
        let objection = persistently("hand sessions to their new gateway", deliver).await;
        let taken = if objection.is_none() { departure.keys() } else { Vec::new() };
        self.record(&taken).await;
        objection
    }

    async fn record(&self, taken: &[SessionKey]) {
        let end = || async { Ok(self.sessions.end_departure(taken).await?) };
        persistently("record a move", end).await;
    }

    /// An error leaves it unknown who has the sessions.
    async fn deliver(&self, heir_id: &str, parcel: &Parcel) -> Result<Option<String>, Status> {
        let others = self.homes.others()?;
        let Some(heir) = others.iter().find(|other| other.id == heir_id) else {
            // It is lost for good, or has passed on what it had.
            let sound = |other| self.sound(other, parcel.sessions.clone());
            let answers = try_join_all(others.iter().map(sound)).await?;
            let has_arrived = answers.iter().any(|answer| answer.holds_any);
            return Ok((!has_arrived).then(|| "it has left the cluster".to_owned()));
        };
        let request =
            v1::AdoptRequest { replica_id: heir.id.clone(), parcel: Some(parcel.clone()) };
        let adopt = |channel| async { InheritanceServiceClient::new(channel).adopt(request).await };
        match self.homes.call(heir, adopt).await {
            Ok(_) => Ok(None),
            Err(status) if status.code() == Code::FailedPrecondition => {
                Ok(Some(status.message().to_owned()))
            }
            Err(status) => Err(status),
        }
    }

    pub(super) async fn sound(
        &self,
        other: &Replica,
        sessions: Vec<SessionAddress>,
    ) -> Result<v1::SoundResponse, Status> {
        let request = v1::SoundRequest { replica_id: other.id.clone(), sessions };
        let sound = |channel| async { InheritanceServiceClient::new(channel).sound(request).await };
        Ok(self.homes.call(other, sound).await?.into_inner())
    }
}

/// Repeats `attempt` until it succeeds, and logs each new reason why it does not.
async fn persistently<T, Attempt: Future<Output = Result<T, Status>>>(
    task: &str,
    attempt: impl Fn() -> Attempt,
) -> T {
    let mut reported = String::new();
    loop {
        match attempt().await {
            Ok(answer) => return answer,
            Err(status) if status.message() == reported => {}
            Err(status) => {
                reported = status.message().to_owned();
                tracing::warn!(cause = reported, "cannot {task}; trying again");
            }
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}
