//! Starting, joining and cancelling a session's turns.

use std::{sync::Arc, time::Instant};

use hearth_context::{Day, compaction::Compactor};
use hearth_proto::v1;
use prost::Message;

use super::{
    Feed, Sessions, bounds,
    fitting::Arrival,
    prefix::{Surroundings, Update},
    run::{Draft, Run},
    slots::Slot,
    wire,
};
use crate::{
    error::Error,
    store::{SessionKey, Stored},
    turn::{Caching, ResponseId, SessionName, limits::check_messages},
};

impl Sessions {
    /// Starts the turn, unless it is running or has run, and returns its events in any case.
    pub async fn send_turn(
        self: &Arc<Self>,
        key: SessionKey,
        mut request: v1::SendTurnRequest,
        received: Instant,
    ) -> Result<Feed, Error> {
        // Unset and empty mean the same, so a retry may send either.
        request.sampling.get_or_insert_default();
        // Only skills and restored files are cut to the window here, and a replay needs no worker.
        let is_cut = !request.skills.is_empty() || !request.restored_files.is_empty();
        let window_tokens = if is_cut { self.pipeline.room_tokens().await } else { Ok(0) };
        self.locked(key, move |this, session, slot| {
            if let Some((first, feed)) = this.find(&session, slot, &request.turn_id)? {
                let message =
                    format!("turn id {:?} was used for a different request", first.turn_id);
                return if *first == request {
                    Ok(feed)
                } else {
                    Err(Error::AlreadyExists(message))
                };
            }
            this.check_free(&session, slot)?;
            bounds::check_turn(&request)?;
            let (draft, update) = this.prepare(session, &request, window_tokens?, received)?;
            Ok(Run::spawn(this, slot, request, update, draft))
        })
        .await
    }

    /// The events of a running or finished turn.
    pub async fn resume(self: &Arc<Self>, key: SessionKey, turn_id: String) -> Result<Feed, Error> {
        self.locked(key, move |this, session, slot| this.feed(&session, slot, &turn_id)).await
    }

    pub async fn cancel(
        self: &Arc<Self>,
        key: SessionKey,
        turn_id: String,
    ) -> Result<v1::TurnResult, Error> {
        let feed = self.locked(key, move |this, session, slot| match slot.running_as(&turn_id) {
            Some(running) => Ok(running.cancel()),
            None => this.feed(&session, slot, &turn_id),
        });
        feed.await?.result().await
    }

    fn feed(&self, session: &Stored, slot: &Slot, turn_id: &str) -> Result<Feed, Error> {
        let feed = self.find(session, slot, turn_id)?.map(|(_, feed)| feed);
        feed.ok_or_else(|| Error::NotFound(format!("the session has no turn {turn_id:?}")))
    }

    /// The request and the events of a running or finished turn.
    fn find(
        &self,
        session: &Stored,
        slot: &Slot,
        turn_id: &str,
    ) -> Result<Option<(Arc<v1::SendTurnRequest>, Feed)>, Error> {
        if let Some(running) = slot.running_as(turn_id) {
            return Ok(Some((Arc::clone(&running.request), running.feed.clone())));
        }
        let Some((index, record)) = self.store.find_turn(session, turn_id)? else {
            return Ok(None);
        };
        let feed = Feed::replay(self.store.transcript(session, index)?, record.result);
        Ok(Some((Arc::new(record.request), feed)))
    }

    fn prepare(
        &self,
        session: Stored,
        request: &v1::SendTurnRequest,
        window_tokens: usize,
        received: Instant,
    ) -> Result<(Draft, Update), Error> {
        let Stored { key, head, .. } = &session;
        let template_has_date = self.renderer.uses_date();
        let surroundings = Surroundings { today: Day::today(), template_has_date, window_tokens };
        let mut offered = self.offers.current(&self.store, &session)?;
        let mut update = Update::new(&self.store, &session, request, &mut offered, surroundings)?;
        if !request.restored_files.is_empty() {
            let files = request.restored_files.iter().cloned().map(|file| (file.name, file.text));
            let policy = self.rules(&session).policy;
            let compactor = Compactor::new(&self.renderer, &policy, window_tokens);
            update.notices.extend(compactor.restore(&files.collect::<Vec<_>>()));
        }
        let mut options = wire::options(request)?;
        options.tools = Some(offered.tools);
        options.masked_tools.extend(offered.removed);

        let mut messages = wire::messages(&request.messages)?;
        let last = messages.last_mut();
        last.ok_or_else(|| Error::Invalid("`messages` is empty".to_owned()))?.notices =
            update.notices.clone();

        let last_turn =
            (!head.response_id.is_empty()).then(|| ResponseId::parse(&head.response_id));
        let (scope, automatic) = wire::caching(&head.settings)?;
        let mut hints = request.hints.unwrap_or_default();
        hints.subagent |= !head.parent_id.is_empty();
        let cache = Caching {
            breakpoints: Vec::new(),
            automatic,
            scope,
            session: Some(SessionName::Owned(key.session_id.clone())),
            hints,
            compare_with: last_turn,
            diagnose: request.diagnose,
            ..Caching::default()
        };
        cache.check()?;
        check_messages(&messages)?;
        let mut arrival = Arrival { session, messages, bytes: request.encoded_len() };
        let fitted = self.fit_at_once(&mut arrival);
        Ok((Draft { arrival, fitted, options, cache, received }, update))
    }
}
