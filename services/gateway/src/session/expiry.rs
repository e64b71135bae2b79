//! Deletes sessions that have outlived their TTL. A session never expires while a turn is running.
//!
//! Whoever loads an expired session deletes it, so expiry is exact. The sweep only frees the disk.

use std::{
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use super::{Sessions, slots::Slot};
use crate::{blocking, error::Error, store::Stored};

const SWEEP_EVERY: Duration = Duration::from_secs(10);
const REMINDERS_AT_ONCE: usize = 256;

pub fn now_unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

pub async fn keep_sweeping(sessions: Weak<Sessions>) {
    while let Some(alive) = sessions.upgrade() {
        if let Err(error) = alive.sweep().await {
            tracing::warn!(%error, "cannot remove expired sessions");
        }
        drop(alive);
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}

impl Sessions {
    pub(super) fn load(&self, slot: &Slot) -> Result<Option<Stored>, Error> {
        let Some(session) = self.store.session(&slot.session)? else { return Ok(None) };
        let is_due = session.head.expiry_unix_ms().is_some_and(|expiry| expiry <= now_unix_ms());
        if is_due && slot.running.is_none() {
            self.remove(&session)?;
            tracing::debug!(session = ?session.key.session_id, "a session has expired");
            return Ok(None);
        }
        Ok(Some(session))
    }

    async fn sweep(self: &Arc<Self>) -> Result<(), Error> {
        let now = now_unix_ms();
        loop {
            let this = Arc::clone(self);
            let due = move || Ok(this.store.reminders_before(now, REMINDERS_AT_ONCE)?);
            let due = blocking::run(due).await?;
            if due.is_empty() {
                return Ok(());
            }
            for reminder in due {
                self.with_slot(reminder.session(), move |this, slot| {
                    let expiry = this.load(slot)?.and_then(|session| session.head.expiry_unix_ms());
                    Ok(this.store.put_off(&reminder, expiry.map(|expiry| expiry.max(now)))?)
                })
                .await?;
            }
        }
    }
}
