//! The task that runs one turn of a session, whether or not a client is listening.
//!
//! It stores the turn, then frees the session, and only then ends the feed. So a client that has
//! seen a result can rely on it after a crash, and can send the next turn at once.

use std::{sync::Arc, time::Instant};

use hearth_proto::v1::{self, send_turn_response::Event};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Feed, Sessions,
    expiry::now_unix_ms,
    feed::FeedWriter,
    fitting::{Arrival, Fitted},
    history,
    prefix::Update,
    slots::{RunningTurn, Slot},
    wire,
};
use crate::{
    error::Error,
    store::{Changes, SessionKey, Stored, Transcript, TurnRecord, to_json},
    turn::{Caching, Input, Options, Outcome, Step, StopReason, TurnRequest},
};

/// A turn that has been checked.
pub struct Draft {
    pub arrival: Arrival,
    /// `None` if it has yet to be fitted into the window.
    pub fitted: Option<(Input, Fitted)>,
    pub options: Options,
    pub cache: Caching,
    pub received: Instant,
}

pub struct Run {
    sessions: Arc<Sessions>,
    feed: FeedWriter,
    cancel: CancellationToken,
}

impl Run {
    pub fn spawn(
        sessions: &Arc<Sessions>,
        slot: &mut Slot,
        request: v1::SendTurnRequest,
        update: Update,
        draft: Draft,
    ) -> Feed {
        let (writer, feed) = Feed::live();
        let (request, cancel) = (Arc::new(request), CancellationToken::new());
        let run = Self { sessions: Arc::clone(sessions), feed: writer, cancel: cancel.clone() };
        slot.running = Some(RunningTurn { request: request.clone(), feed: feed.clone(), cancel });
        let (key, slot) = (slot.session.clone(), sessions.slots.get(&slot.session));
        let task = async move {
            let ending = run.take_turn(key.clone(), request, update, draft).await;
            slot.lock().await.running = None;
            let looks_ahead = ending.as_ref().is_ok_and(|(_, looks_ahead)| *looks_ahead);
            run.feed.end(ending.map(|(result, _)| result));
            if looks_ahead {
                let look = |this: &Arc<Sessions>, session, slot: &mut Slot| {
                    this.check_free(&session, slot).and_then(|()| this.look_ahead(&session))
                };
                // If it cannot, the next turn does the work itself.
                let _ = run.sessions.locked(key, look).await;
            }
        };
        sessions.pipeline.running.spawn(task.in_current_span());
        feed
    }

    /// Fits the turn into the window, generates its reply and stores it.
    async fn take_turn(
        &self,
        key: SessionKey,
        request: Arc<v1::SendTurnRequest>,
        update: Update,
        draft: Draft,
    ) -> Result<(v1::TurnResult, bool), Error> {
        let (turn, fitted) = self.fit(draft).await?;
        let outcome = self.generate(turn).await?;
        let transcript = self.feed.transcript();
        let store = move |this: &Arc<Sessions>, session, _: &mut Slot| {
            store(this, session, &request, update, fitted, outcome, &transcript)
        };
        self.sessions.locked(key, store).await
    }

    async fn fit(&self, draft: Draft) -> Result<(TurnRequest, Fitted), Error> {
        let Draft { arrival, fitted, options, cache, received } = draft;
        let tenant = arrival.session.key.tenant.clone();
        let (input, fitted) = match fitted {
            Some(fitted) => fitted,
            None => self.sessions.fit(arrival, &self.cancel).await?,
        };
        let cache = Caching { view: fitted.facts.clone(), ..cache };
        Ok((TurnRequest { tenant, input, options, cache, received }, fitted))
    }

    async fn generate(&self, turn: TurnRequest) -> Result<Outcome, Error> {
        // A cancel waits for this: a prompt that cannot be served must not enter the history.
        let mut generation = self.sessions.pipeline.start(turn).await?;
        loop {
            let step = match self.cancel.run_until_cancelled(generation.next()).await {
                Some(step) => step?,
                None => {
                    generation.cancel();
                    generation.next().await?
                }
            };
            self.feed.push(match step {
                Step::KeepAlive | Step::Started(_) => continue,
                Step::Text(delta) => Event::Delta(delta),
                Step::Thinking(text) => Event::Thinking(text),
                Step::CallStarted { id, name } => {
                    Event::CallStarted(v1::ToolCall { id, name, arguments_json: String::new() })
                }
                Step::CallArguments(fragment) => Event::CallArguments(fragment),
                Step::CallEnded => Event::CallEnded(v1::CallEnded {}),
                Step::Ended(outcome) => return Ok(outcome),
            });
        }
    }
}

/// Stores a finished turn. Returns its result, and whether the session's next view is worth
/// preparing.
fn store(
    sessions: &Sessions,
    mut session: Stored,
    request: &v1::SendTurnRequest,
    Update { told, notices, changes }: Update,
    Fitted { mark, decided, reports, facts }: Fitted,
    outcome: Outcome,
    transcript: &Transcript,
) -> Result<(v1::TurnResult, bool), Error> {
    let window = facts.window(outcome.usage.prompt_tokens + outcome.output_tokens);
    let mut result =
        v1::TurnResult { window: Some(window), compactions: reports, ..outcome.result() };
    let last_epoch = std::mem::replace(&mut session.head.view, mark).epoch;
    // A turn that was cancelled before its prompt was computed has no counts.
    session.head.view.used_tokens = Some(window.used_tokens).filter(|&tokens| tokens > 0);
    result.parts = outcome.message.parts.into_iter().map(wire::write_part).collect();
    if let StopReason::StopString(text) = outcome.stop {
        result.stop_string = text;
    }
    let generated = outcome.message.generated.map(|ids| ids.tokens).unwrap_or_default();
    session.head.told = to_json(&told);
    session.head.response_id = outcome.id.to_string();
    session.head.active_unix_ms = now_unix_ms();
    let record = TurnRecord {
        request: request.clone(),
        reply: String::new(),
        result,
        spelling: Some(history::spelling(&sessions.renderer, &generated)),
        generated,
        notices: if notices.is_empty() { String::new() } else { to_json(&notices) },
    };
    sessions.store.append_turn(&session, &Changes { decided, ..changes }, &record, transcript)?;
    if last_epoch != facts.epoch {
        sessions.pipeline.lifecycle.close(&session.key, last_epoch);
    }
    Ok((record.result, sessions.is_worth_looking_ahead(&session, window)))
}
