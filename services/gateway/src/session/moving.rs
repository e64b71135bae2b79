//! The steps of a move between gateways that need the sessions' locks. The caller keeps clients
//! away from the sessions that it sends.

use std::{collections::HashSet, sync::Arc};

use hearth_proto::v1::{Parcel, StoreRecord};

use super::Sessions;
use crate::{
    blocking,
    error::Error,
    store::{SessionKey, Store, StoreError},
};

impl Sessions {
    /// Waits until the session's turn, if it has one running, is stored.
    pub async fn await_idle(&self, key: &SessionKey) {
        let feed = self.slots.get(key).lock().await.running.as_ref().map(|turn| turn.feed.clone());
        if let Some(feed) = feed {
            // It is idle however that turn ends.
            let _ = feed.result().await;
        }
    }

    /// See [`Store::pack`].
    pub async fn pack(
        self: &Arc<Self>,
        keys: &[SessionKey],
    ) -> Result<Option<Vec<StoreRecord>>, Error> {
        self.with_all(keys, Store::pack).await
    }

    /// Unlike a deletion, it leaves the sessions' blocks and leases on the workers.
    pub async fn end_departure(self: &Arc<Self>, taken: &[SessionKey]) -> Result<(), Error> {
        let this = Arc::clone(self);
        self.with_all(taken, move |store, taken| {
            for key in taken {
                if let Some(session) = store.session(key)? {
                    this.views.forget(&session);
                    this.readings.forget(&session);
                }
            }
            store.end_departure(taken)
        })
        .await
    }

    /// Takes the parcel, or returns the objection to it.
    pub async fn adopt(self: &Arc<Self>, parcel: Parcel) -> Result<Option<&'static str>, Error> {
        let keys: Vec<_> = parcel.sessions.iter().map(SessionKey::from).collect();
        self.with_all(&keys, move |store, _| match store.objection(&parcel)? {
            None => store.adopt(&parcel).map(|()| None),
            objection => Ok(objection),
        })
        .await
    }

    /// Runs `work` on a blocking thread, under the locks of `keys`.
    pub async fn with_all<T: Send + 'static>(
        self: &Arc<Self>,
        keys: &[SessionKey],
        work: impl FnOnce(&Store, &[SessionKey]) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Error> {
        let mut slots = Vec::new();
        for key in HashSet::<&SessionKey>::from_iter(keys) {
            slots.push(self.slots.get(key).lock_owned().await);
        }
        let (this, keys) = (Arc::clone(self), keys.to_vec());
        blocking::run(move || {
            let _slots = slots;
            Ok(work(&this.store, &keys)?)
        })
        .await
    }
}
