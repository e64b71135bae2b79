//! New sessions and forks. An id is claimed first, so that other gateways can be asked about it.

use std::sync::Arc;

use hearth_context::Day;
use hearth_proto::v1::{self, Presence};
use tokio::sync::OwnedMutexGuard;

use super::{Sessions, expiry::now_unix_ms, id_taken, prefix, slots::Slot};
use crate::{
    blocking,
    error::Error,
    store::{Head, LogName, SessionKey, Stored, to_json},
};

/// A head lists all its ancestors, and each turn writes it.
const MAX_ANCESTORS: usize = 64;

/// The lock of an id that was free here. No session gets the id while this is held.
pub struct Claim(OwnedMutexGuard<Slot>);

pub enum Origin {
    New(v1::CreateSessionRequest),
    Fork { parent: SessionKey, ttl_seconds: Option<u32> },
}

impl Sessions {
    pub async fn claim(self: &Arc<Self>, key: &SessionKey) -> Result<Claim, Error> {
        let slot = self.slots.get(key).lock_owned().await;
        let this = Arc::clone(self);
        blocking::run(move || match this.load(&slot)? {
            Some(session) => Err(id_taken(&session.key)),
            None => Ok(Claim(slot)),
        })
        .await
    }

    /// Never waits for a claim, whose holder may be waiting for the gateway that asks.
    pub async fn presence(self: &Arc<Self>, key: SessionKey) -> Result<Presence, Error> {
        let slot = self.slots.get(&key).try_lock_owned();
        let this = Arc::clone(self);
        blocking::run(move || {
            let (session, otherwise) = match slot {
                Ok(slot) => (this.load(&slot)?, Presence::Absent),
                Err(_) => (this.store.session(&key)?, Presence::Unspecified),
            };
            Ok(session.map_or(otherwise, |_| Presence::Held))
        })
        .await
    }

    pub async fn create(
        self: &Arc<Self>,
        Claim(slot): Claim,
        origin: Origin,
    ) -> Result<v1::Session, Error> {
        let this = Arc::clone(self);
        match origin {
            Origin::New(request) => blocking::run(move || this.open(&slot, request)).await,
            Origin::Fork { parent, ttl_seconds } => {
                // The parent's lock may be this very claim, or that of a fork that waits for this one.
                if self.presence(parent.clone()).await? != Presence::Held {
                    return Err(super::no_session(&parent));
                }
                self.locked(parent, move |this, parent, _| this.fork(&slot, &parent, ttl_seconds))
                    .await
            }
        }
    }

    fn open(&self, slot: &Slot, request: v1::CreateSessionRequest) -> Result<v1::Session, Error> {
        let (settings, ttl_seconds) =
            (request.settings.clone().unwrap_or_default(), request.ttl_seconds);
        let (told, opening, changes) = prefix::open(request, Day::today())?;
        let mut head = Head { settings, ttl_seconds, told: to_json(&told), ..Head::default() };
        head.view.used_tokens = u32::try_from(opening.conversation.len()).ok();
        let session = newborn(slot, head);
        self.store.create(&session, &opening, &changes)?;
        Ok(v1::Session { system_prompt: opening.system_prompt, ..super::summarize(&session, slot) })
    }

    fn fork(
        &self,
        slot: &Slot,
        parent: &Stored,
        ttl_seconds: Option<u32>,
    ) -> Result<v1::Session, Error> {
        if parent.head.inherited.len() == MAX_ANCESTORS {
            return Err(Error::Invalid(format!("forks may be nested {MAX_ANCESTORS} deep")));
        }
        let head = Head {
            closed: false,
            parent_id: parent.key.session_id.clone(),
            ttl_seconds: ttl_seconds.unwrap_or(parent.head.ttl_seconds),
            ..parent.head.clone()
        };
        let mut child = newborn(slot, head);
        self.store.fork(parent, &mut child)?;
        self.views.share(parent, &child);
        self.describe(&child, slot)
    }
}

fn newborn(slot: &Slot, head: Head) -> Stored {
    let now = now_unix_ms();
    let head = Head { log: LogName::random(), created_unix_ms: now, active_unix_ms: now, ..head };
    Stored { key: slot.session.clone(), head, turn_count: 0 }
}
