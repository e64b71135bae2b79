//! Starting, joining and cancelling a session's turns.
//!
//! While the pipeline remembers the last turn, the next one reads none of the history.

use std::{sync::Arc, time::Instant};

use hearth_context::Day;
use hearth_proto::v1;

use super::{
    Feed, Sessions, history,
    prefix::{Surroundings, Update},
    run::Run,
    slots::Slot,
    wire,
};
use crate::{
    error::Error,
    store::{SessionKey, Stored},
    turn::{Caching, Input, ResponseId, SessionName, TurnRequest},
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
        // Only a listing of skills depends on the window, and a replay needs no worker.
        let window_tokens =
            if request.skills.is_empty() { Ok(0) } else { self.pipeline.window_tokens().await };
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
            if session.head.closed {
                return Err(Error::Closed);
            }
            if let Some(running) = &slot.running {
                return Err(Error::Busy(running.request.turn_id.clone()));
            }
            // Here it fails the call and not its stream, so a gateway that forwarded it can wait.
            this.pipeline.check_open()?;
            let (turn, update) = this.prepare(&session, &request, window_tokens?, received)?;
            Ok(Run::spawn(this, slot, request, update, turn))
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
        session: &Stored,
        request: &v1::SendTurnRequest,
        window_tokens: usize,
        received: Instant,
    ) -> Result<(TurnRequest, Update), Error> {
        let Stored { key, head, .. } = session;
        let template_has_date = self.renderer.uses_date();
        let surroundings = Surroundings { today: Day::today(), template_has_date, window_tokens };
        let (update, offer) = Update::new(&self.store, session, request, surroundings)?;
        let mut options = wire::options(request)?;
        options.tools = Some(offer.tools.into());
        options.masked_tools.extend(offer.removed);

        let mut messages = wire::messages(&request.messages)?;
        let last = messages.last_mut();
        last.ok_or_else(|| Error::Invalid("`messages` is empty".to_owned()))?.notices =
            update.notices.clone();

        let last_turn =
            (!head.response_id.is_empty()).then(|| ResponseId::parse(&head.response_id));
        let input = match last_turn.and_then(|id| self.pipeline.recall(&key.tenant, id, &messages))
        {
            Some(earlier) => Input::Continued { earlier, messages },
            None => {
                let first_day = update.told.first_day;
                let mut whole =
                    history::conversation(&self.store, &self.renderer, session, first_day)?;
                whole.messages.extend(messages);
                tracing::debug!(turns = session.turn_count, "read a session's history");
                Input::Whole(whole)
            }
        };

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
        Ok((TurnRequest { tenant: key.tenant.clone(), input, options, cache, received }, update))
    }
}
