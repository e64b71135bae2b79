//! Durable sessions: at most one turn runs in each, and no turn id runs twice.
//!
//! Every decision about a session is taken under its lock in `slots`, from the running turn and the
//! store. A turn is in the store before it leaves its slot, so a retry finds it in one or the other.

mod bounds;
mod creation;
mod expiry;
mod feed;
mod fitting;
mod history;
mod listing;
mod manual;
mod moving;
mod offers;
mod prefix;
mod purge;
mod results;
mod run;
mod slots;
mod turns;
mod views;
mod wire;

use std::sync::Arc;

use hearth_context::Renderer;
use hearth_proto::v1;

pub use self::{
    creation::{Claim, Origin},
    feed::Feed,
    listing::merge_pages,
};
use self::{
    offers::Offers,
    results::Readings,
    slots::{RunningTurn, Slot, Slots},
    views::Views,
};
use crate::{
    blocking,
    error::Error,
    store::{SessionKey, Store, Stored},
    turn::Pipeline,
};

pub struct Sessions {
    pub store: Store,
    slots: Slots,
    views: Views,
    offers: Offers,
    readings: Readings,
    pipeline: Arc<Pipeline>,
    renderer: Arc<Renderer>,
}

impl Sessions {
    /// Expired sessions are swept for as long as it lives.
    pub fn start(store: Store, pipeline: Arc<Pipeline>, renderer: Arc<Renderer>) -> Arc<Self> {
        let this = Arc::new(Self {
            store,
            slots: Slots::default(),
            views: Views::new(),
            offers: Offers::new(),
            readings: Readings::new(),
            pipeline,
            renderer,
        });
        tokio::spawn(expiry::keep_sweeping(Arc::downgrade(&this)));
        this
    }

    pub async fn read(
        self: &Arc<Self>,
        key: SessionKey,
        request: v1::GetSessionRequest,
    ) -> Result<v1::GetSessionResponse, Error> {
        self.locked(key, move |this, session, slot| {
            history::page(&this.store, &session, this.describe(&session, slot)?, &request)
        })
        .await
    }

    pub async fn close(self: &Arc<Self>, key: SessionKey) -> Result<v1::Session, Error> {
        let stop = |this: &Arc<Self>, session, slot: &mut Slot| this.stop(session, slot);
        if let Some(cancelled) = self.locked(key.clone(), stop).await? {
            // The session is closed however that turn ends.
            let _ = cancelled.result().await;
        }
        self.locked(key, |this, session, slot| {
            this.release(&session);
            this.describe(&session, slot)
        })
        .await
    }

    pub async fn delete(self: &Arc<Self>, key: SessionKey) -> Result<(), Error> {
        let delete = |this: &Arc<Self>, session, slot: &mut Slot| match slot.running {
            Some(_) => this.stop(session, slot),
            None => this.remove(&session).map(|()| None),
        };
        while let Some(cancelled) = self.locked(key.clone(), delete).await? {
            let _ = cancelled.result().await;
        }
        Ok(())
    }

    /// Refuses new turns, and returns the feed on which the running one will end.
    fn stop(&self, mut session: Stored, slot: &Slot) -> Result<Option<Feed>, Error> {
        if !std::mem::replace(&mut session.head.closed, true) {
            self.store.put_head(&session)?;
        }
        Ok(slot.running.as_ref().map(RunningTurn::cancel))
    }

    fn remove(&self, session: &Stored) -> Result<(), Error> {
        self.store.delete(session)?;
        self.release(session);
        Ok(())
    }

    /// Gives up the memory, the KV and the background work of a session that has no more turns.
    fn release(&self, session: &Stored) {
        self.views.forget(session);
        self.readings.forget(session);
        self.pipeline.lifecycle.close(&session.key, session.head.view.epoch);
    }

    /// Whether a turn or a compaction may start.
    fn check_free(&self, session: &Stored, slot: &Slot) -> Result<(), Error> {
        if session.head.closed {
            return Err(Error::Closed);
        }
        if let Some(running) = &slot.running {
            return Err(Error::Busy(running.request.turn_id.clone()));
        }
        // Here it fails the call and not its stream, so a gateway that forwarded it can wait.
        self.pipeline.check_open()
    }

    /// Runs `decide` on a session that must exist.
    async fn locked<T: Send + 'static>(
        self: &Arc<Self>,
        key: SessionKey,
        decide: impl FnOnce(&Arc<Self>, Stored, &mut Slot) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.with_slot(key, |this, slot| {
            let session = this.load(slot)?.ok_or_else(|| no_session(&slot.session))?;
            decide(this, session, slot)
        })
        .await
    }

    /// Runs `decide` on a blocking thread, which keeps the lock even if the client hangs up.
    async fn with_slot<T: Send + 'static>(
        self: &Arc<Self>,
        key: SessionKey,
        decide: impl FnOnce(&Arc<Self>, &mut Slot) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let mut slot = self.slots.get(&key).lock_owned().await;
        let this = Arc::clone(self);
        blocking::run(move || decide(&this, &mut slot)).await
    }

    fn describe(&self, session: &Stored, slot: &Slot) -> Result<v1::Session, Error> {
        let system_prompt = self.store.opening(session)?.system_prompt;
        Ok(v1::Session { system_prompt, ..summarize(session, slot) })
    }
}

/// Describes a session, but for its system prompt.
fn summarize(Stored { key, head, turn_count }: &Stored, slot: &Slot) -> v1::Session {
    let running_turn_id = slot.running.as_ref().map(|turn| turn.request.turn_id.clone());
    v1::Session {
        session_id: key.session_id.clone(),
        system_prompt: String::new(),
        turn_count: *turn_count,
        closed: head.closed,
        running_turn_id: running_turn_id.unwrap_or_default(),
        settings: Some(head.settings.clone()),
        parent_id: head.parent_id.clone(),
        inherited_turns: head.inherited_turns(),
        created_unix_ms: head.created_unix_ms,
        active_unix_ms: head.active_unix_ms,
        ttl_seconds: head.ttl_seconds,
    }
}

pub fn no_session(key: &SessionKey) -> Error {
    Error::NotFound(format!("there is no session {:?}", key.session_id))
}

pub fn id_taken(key: &SessionKey) -> Error {
    Error::AlreadyExists(format!("session {:?} already exists", key.session_id))
}
