//! Deletes the sessions that a purge covers. One that was created after it stays, under any id.

use std::sync::Arc;

use hearth_cluster::Purge;

use super::{Sessions, slots::Slot};
use crate::{auth::TenantName, blocking, error::Error, store::SessionKey};

const KEYS_AT_ONCE: usize = 1024;

impl Sessions {
    /// The tenant's stored sessions, or the one with this id if it is stored.
    pub async fn keys(
        self: &Arc<Self>,
        tenant: &str,
        session: Option<&str>,
    ) -> Result<Vec<SessionKey>, Error> {
        let (this, is_named) = (Arc::clone(self), session.is_some());
        let session_id = session.unwrap_or_default().to_owned();
        let first = SessionKey { tenant: TenantName::unchecked(tenant), session_id };
        blocking::run(move || {
            let mut keys = Vec::new();
            let mut page = match is_named {
                true => vec![first],
                false => this.store.sessions_after(&first, KEYS_AT_ONCE)?,
            };
            while let Some(last) = page.last().cloned() {
                for key in page.drain(..) {
                    keys.extend(this.store.session(&key)?.map(|session| session.key));
                }
                if !is_named {
                    page = this.store.sessions_after(&last, KEYS_AT_ONCE)?;
                }
            }
            Ok(keys)
        })
        .await
    }

    /// Cancels their running turns first.
    pub async fn purge(self: &Arc<Self>, purge: &Purge) -> Result<(), Error> {
        self.purge_among(self.keys(&purge.tenant, purge.session.as_deref()).await?, purge).await
    }

    /// As [`purge`](Self::purge), for the sessions in `keys`, all of which `purge` names.
    pub async fn purge_among(
        self: &Arc<Self>,
        keys: Vec<SessionKey>,
        purge: &Purge,
    ) -> Result<(), Error> {
        let unix_ms = purge.unix_ms;
        let delete = move |this: &Arc<Self>, slot: &mut Slot| match this.load(slot)? {
            Some(session) if session.head.created_unix_ms > unix_ms => Ok(None),
            Some(session) if slot.running.is_some() => this.stop(session, slot),
            Some(session) => this.remove(&session).map(|()| None),
            None => Ok(None),
        };
        for key in keys {
            while let Some(cancelled) = self.with_slot(key.clone(), delete).await? {
                let _ = cancelled.result().await;
            }
        }
        self.offers.forget(&TenantName::unchecked(&purge.tenant));
        Ok(())
    }
}
