//! Moves every session away, in parcels, to each of the other gateways in turn.
//!
//! A *family*, which is a session with all its forks, moves only between turns. A family that stays
//! busy is left to go on, and is tried again later.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use hearth_cluster::Replica;
use hearth_proto::v1::StoreRecord;
use prost::Message;
use tokio::time::timeout;
use tonic::Status;

use super::{Retirement, gates::Bar};
use crate::{
    error::Error,
    homes::patiently,
    store::{Departure, Family},
};

/// How long new calls are held back while a family's running ones end.
const WAIT_FOR_IDLE: Duration = Duration::from_secs(1);
const MAX_FAMILIES_PER_PARCEL: usize = 256;
/// A parcel takes no further family past this size.
const PARCEL_BYTES: usize = 16 << 20;

/// Families that are barred, and their records.
#[derive(Default)]
struct Load {
    sessions: Family,
    records: Vec<StoreRecord>,
    bars: Vec<Bar>,
}

impl Retirement {
    /// Returns how many sessions it moved, once none is left. After a failure, the gateway keeps
    /// the rest and takes new ones again.
    pub async fn retire(self: Arc<Self>, leaving: Vec<String>) -> Result<u64, Status> {
        let _alone = self.sending.lock().await;
        *self.leaving.lock() = leaving;
        self.has_sent.store(true, Ordering::SeqCst);
        self.is_retiring.store(true, Ordering::SeqCst);
        drop(self.entrance.write().await);

        let moved = self.send_all().await;
        match &moved {
            Ok(sessions) => tracing::info!(sessions, "moved every session to other gateways"),
            Err(status) => {
                self.is_retiring.store(false, Ordering::SeqCst);
                tracing::warn!(cause = status.message(), "cannot move this gateway's sessions");
            }
        }
        moved
    }

    async fn send_all(&self) -> Result<u64, Status> {
        let (mut moved, mut refusals) = (0, Vec::new());
        loop {
            let mut heirs = VecDeque::from(patiently(|| self.heirs(&refusals)).await?);
            let mut families = self.sessions.with_all(&[], |store, _| store.families()).await?;
            if families.is_empty() {
                return Ok(moved);
            }
            let share = families.len().div_ceil(heirs.len()).min(MAX_FAMILIES_PER_PARCEL);
            // Among parcels too, since a parcel for an heir that has died would wait for it.
            while let Some(heir) = heirs.pop_front().filter(|_| !families.is_empty()) {
                if !self.would_take(&heir).await {
                    continue;
                }
                let Load { sessions, records, bars: _bars } =
                    self.load(&mut families, share).await?;
                if !sessions.is_empty() {
                    let departure = Departure {
                        parcel_id: uuid::Uuid::new_v4().to_string(),
                        heir_id: heir.id.clone(),
                        sessions: sessions.iter().map(Into::into).collect(),
                    };
                    if let Some(objection) = self.send(departure, records).await? {
                        refusals.push((heir, objection));
                        continue;
                    }
                    moved += sessions.len() as u64;
                }
                heirs.push_back(heir);
            }
        }
    }

    /// At least one gateway that answers, is staying, and has refused no parcel.
    async fn heirs(&self, refusals: &[(Replica, String)]) -> Result<Vec<Replica>, Status> {
        let mut heirs = self.candidates()?;
        heirs.retain(|heir| refusals.iter().all(|(refuser, _)| refuser.id != heir.id));
        let mut answers =
            join_all(heirs.iter().map(|heir| self.would_take(heir))).await.into_iter();
        heirs.retain(|_| answers.next() == Some(true));
        if heirs.is_empty() {
            let mut message = "no other gateway is up and will take the sessions".to_owned();
            for (Replica { address, .. }, objection) in refusals {
                message += &format!("; {address} refused: {objection}");
            }
            return Err(Error::Unavailable(message).into());
        }
        Ok(heirs)
    }

    async fn would_take(&self, heir: &Replica) -> bool {
        self.sound(heir, Vec::new()).await.is_ok_and(|answer| !answer.retiring)
    }

    /// Takes up to `most` of `families`. It drops those that stay busy or have grown, and puts back
    /// those for which the parcel has no room.
    async fn load(&self, families: &mut Vec<Family>, most: usize) -> Result<Load, Error> {
        let next = families.split_off(families.len().saturating_sub(most));
        let barred = join_all(next.iter().map(|family| timeout(WAIT_FOR_IDLE, self.bar(family))));
        let barred = barred.await;
        let (mut load, mut bytes) = (Load::default(), 0);
        for (family, bars) in next.into_iter().zip(barred) {
            let Ok(bars) = bars else { continue };
            if bytes >= PARCEL_BYTES {
                families.push(family);
            } else if let Some(records) = self.sessions.pack(&family).await? {
                bytes += records.iter().map(Message::encoded_len).sum::<usize>();
                load.records.extend(records);
                load.sessions.extend(family);
                load.bars.extend(bars);
            }
        }
        Ok(load)
    }

    /// Returns once no call or turn is running in `family`, and none can start.
    async fn bar(&self, family: &Family) -> Vec<Bar> {
        let bars = join_all(family.iter().map(|key| self.gates.of(key).write_owned())).await;
        for key in family {
            self.sessions.await_idle(key).await;
        }
        bars
    }
}
