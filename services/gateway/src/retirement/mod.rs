//! Draining a gateway for good: its sessions move to the others, while all of them serve on.
//!
//! A session is never served in two places, and never in none for longer than its own move. Its
//! gate is barred from before its records are read until the heir's answer is known, across
//! restarts too. `sending` moves the sessions, and `delivery` settles each parcel.

mod choice;
mod delivery;
mod gates;
mod sending;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use hearth_cluster::Replica;
use hearth_proto::v1::Parcel;
use tokio::sync::{Mutex, RwLock};
use tonic::Status;

use self::gates::Gates;
pub use self::{choice::choose, gates::Pass};
use crate::{
    error::Error,
    homes::{Homes, PATIENCE},
    session::Sessions,
    store::{SessionKey, StoreError},
};

pub struct Retirement {
    homes: Arc<Homes>,
    sessions: Arc<Sessions>,
    gates: Gates,
    /// Set from the start of a retirement, unless that fails, until the process ends.
    is_retiring: AtomicBool,
    /// Passed by whatever brings a new family here.
    entrance: Arc<RwLock<()>>,
    /// Whether sessions may have left. It is set before the first one does.
    has_sent: AtomicBool,
    /// The ids of gateways that are leaving too.
    leaving: parking_lot::Mutex<Vec<String>>,
    sending: Arc<Mutex<()>>,
    adopting: Mutex<()>,
}

impl Retirement {
    /// Goes on with the parcel that was under way when the process last ended, if one was.
    pub fn start(homes: Arc<Homes>, sessions: Arc<Sessions>) -> Result<Arc<Self>, StoreError> {
        let this = Arc::new(Self {
            homes,
            sessions,
            gates: Gates::default(),
            is_retiring: AtomicBool::new(false),
            entrance: Arc::default(),
            has_sent: AtomicBool::new(false),
            leaving: Default::default(),
            sending: Arc::default(),
            adopting: Mutex::default(),
        });
        if let Some(departure) = this.sessions.store.departure()? {
            this.resume(departure);
        }
        Ok(this)
    }

    pub fn is_retiring(&self) -> bool {
        self.is_retiring.load(Ordering::SeqCst)
    }

    /// Whether a session that was here a moment ago may be elsewhere now.
    pub fn has_sent(&self) -> bool {
        self.has_sent.load(Ordering::SeqCst)
    }

    /// Keeps the session where it is, once any move of it has ended.
    pub async fn enter(&self, key: &SessionKey) -> Result<Pass, Error> {
        let pass = tokio::time::timeout(PATIENCE, self.gates.of(key).read_owned()).await;
        pass.map_err(|_| Error::Unavailable("the session is moving to another gateway".to_owned()))
    }

    /// Lets a new family in. `None` once this gateway is retiring.
    pub async fn admit(&self) -> Option<Pass> {
        if self.is_retiring() {
            return None;
        }
        let pass = Arc::clone(&self.entrance).read_owned().await;
        (!self.is_retiring()).then_some(pass)
    }

    /// The other gateways that are not known to be leaving.
    pub fn candidates(&self) -> Result<Vec<Replica>, Status> {
        let mut others = self.homes.others()?;
        let leaving = self.leaving.lock();
        others.retain(|other| !leaving.contains(&other.id));
        Ok(others)
    }

    /// Takes another gateway's parcel, unless it has before. Only FAILED_PRECONDITION means that it
    /// has not.
    pub async fn adopt(&self, parcel: Parcel, is_stopping: bool) -> Result<(), Status> {
        let _alone = self.adopting.lock().await;
        let id = parcel.id.clone();
        if self.sessions.with_all(&[], move |store, _| store.has_adopted(&id)).await? {
            return Ok(());
        }
        let Some(_pass) = self.admit().await.filter(|_| !is_stopping) else {
            return Err(Status::failed_precondition("it is leaving too"));
        };
        let sessions = parcel.sessions.len();
        if let Some(objection) = self.sessions.adopt(parcel).await? {
            return Err(Status::failed_precondition(objection));
        }
        tracing::info!(sessions, "took over another gateway's sessions");
        Ok(())
    }
}
