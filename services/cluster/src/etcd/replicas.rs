//! The gateways that may hold a model's sessions, whether or not they are running.
//!
//! A session's id must stay taken while its gateway is down. So these records have no lease, and a
//! gateway is forgotten only when its record is seen being deleted, never because etcd has lost it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use etcd_client::{Error, EventType, KeyValue};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::changes::{Snapshot, next_answer};
use super::record::{Unusable, open_signed, sign};
use super::{Etcd, Rotation, in_time};

const PREFIX: &str = "/hearth/gateways/";

/// One gateway.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Replica {
    /// Names its session store, and so outlasts a change of address.
    pub id: String,
    /// The name that it serves.
    pub model: String,
    /// Its internal port, as `host:port`.
    pub address: String,
}

/// What one gateway knows of the others.
#[derive(Clone)]
pub struct Replicas {
    own: Arc<Replica>,
    known: watch::Sender<Known>,
}

#[derive(Default)]
struct Known {
    /// It has written its own record, and then read all the others.
    has_joined: bool,
    others: BTreeMap<String, Replica>,
}

/// Keeps a gateway's record in etcd, and its [`Replicas`] current. Dropping it leaves the record.
pub struct Enrolment {
    etcd: Etcd,
    replicas: Replicas,
    task: AbortOnDropHandle<()>,
}

impl Replica {
    /// Where etcd has its record.
    pub fn key(&self) -> String {
        format!("{PREFIX}{}", self.id)
    }
}

impl Replicas {
    /// This gateway.
    pub fn own(&self) -> &Replica {
        &self.own
    }

    /// Waits until etcd has answered once. Of any two gateways that are past this, at least one
    /// knows the other.
    pub async fn joined(&self) {
        // `self` holds the sender.
        let _ = self.known.subscribe().wait_for(|known| known.has_joined).await;
    }

    /// The others of its model. `None` until this one has joined.
    pub fn others(&self) -> Option<Vec<Replica>> {
        let has_joined = self.known.borrow().has_joined;
        has_joined.then(|| self.such_that(|other| other.model == self.own.model))
    }

    /// The rest. They share only its purges.
    pub fn of_other_models(&self) -> Vec<Replica> {
        self.such_that(|other| other.model != self.own.model)
    }

    /// Takes note of a gateway, if it is another one.
    pub fn learn(&self, replica: Replica) {
        if replica.id != self.own.id {
            self.known.send_modify(|known| drop(known.others.insert(replica.key(), replica)));
        }
    }

    fn such_that(&self, is_wanted: impl Fn(&Replica) -> bool) -> Vec<Replica> {
        self.known.borrow().others.values().filter(|other| is_wanted(other)).cloned().collect()
    }

    async fn keep(self, etcd: Etcd) {
        let mut rotation = Rotation::new(&etcd);
        loop {
            let ended = self.follow(&etcd, rotation.endpoint()).await;
            rotation.advance("follow the gateways", ended).await;
        }
    }

    async fn follow(&self, etcd: &Etcd, endpoint: &str) -> Result<Infallible, Error> {
        let (own_key, record) = (self.own.key(), sign(&*self.own, &etcd.secret));
        let mut client = etcd.connect(endpoint).await?;
        in_time(client.put(own_key.as_str(), record.as_str(), None)).await?;
        let snapshot = Snapshot::read(&client, PREFIX).await?;
        snapshot.stored.kvs().iter().for_each(|stored| self.read(etcd, stored));
        self.known.send_modify(|known| known.has_joined = true);

        let mut changes = snapshot.watch(&mut client).await?;
        loop {
            for event in next_answer(&mut changes).await?.events() {
                let Some(stored) = event.kv() else { continue };
                let key = String::from_utf8_lossy(stored.key());
                if event.event_type() == EventType::Put {
                    self.read(etcd, stored);
                } else if key == own_key {
                    in_time(client.put(own_key.as_str(), record.as_str(), None)).await?;
                } else {
                    self.known.send_modify(|known| drop(known.others.remove(&*key)));
                }
            }
        }
    }

    fn read(&self, etcd: &Etcd, stored: &KeyValue) {
        let key = String::from_utf8_lossy(stored.key());
        let replica = open_signed(stored.value(), &etcd.secret).and_then(|replica: Replica| {
            if replica.key() == key { Ok(replica) } else { Err(Unusable::Malformed) }
        });
        match replica {
            Ok(replica) => self.learn(replica),
            Err(cause) => tracing::warn!(?key, "ignoring a gateway: {cause}"),
        }
    }
}

impl Enrolment {
    pub(super) fn start(etcd: Etcd, own: Replica) -> Self {
        let replicas = Replicas { own: Arc::new(own), known: watch::Sender::default() };
        let task = AbortOnDropHandle::new(tokio::spawn(replicas.clone().keep(etcd.clone())));
        Self { etcd, replicas, task }
    }

    /// The view that this keeps current.
    pub fn replicas(&self) -> &Replicas {
        &self.replicas
    }

    /// Removes the record, for a gateway that holds no session. If etcd is down, it waits only
    /// briefly.
    pub async fn leave(self) {
        drop(self.task);
        let key = self.replicas.own.key();
        if self.etcd.delete(&key).await.is_err() {
            tracing::warn!(key, "cannot remove this gateway's record from etcd");
        }
    }
}
