//! Prepares one session's next view, and its KV, between turns.
//!
//! ```text
//! nothing ──▶ writing a summary ──▶ ready ──prewarm──▶ warm
//!    └────────results to clear────────┘   └──▶ failed
//! ```
//!
//! It decides nothing: a turn takes what is here and logs it, or does without. Work goes on while the
//! view only grows, and all of it ends when the [`Ahead`] is dropped.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use hearth_context::{
    Conversation,
    compaction::{
        ChoiceRequest, Compactor, Decision, Failure, Occasion, PartAt, Prepared, Stage,
        SummaryRequest, View,
    },
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::Forker;
use crate::{error::Error, turn::Urgency};

/// A summary that has not got this far is sooner written anew, from a later and so fuller view.
const UNDER_WAY_TOKENS: u32 = 64;
/// Clearing is prepared only if it frees this many tokens for each that it computes again. Less
/// would add more to a session's whole cost than summaries do.
const FREED_PER_RECOMPUTED: usize = 4;

pub struct Ahead {
    offers: watch::Sender<Option<Offer>>,
    state: watch::Receiver<State>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct Offer {
    forker: Forker,
    view: View,
    /// The pool has not seen this view.
    is_new: bool,
}

#[derive(Clone, Default)]
pub(super) enum State {
    #[default]
    Nothing,
    Writing(Arc<Writing>),
    Ready {
        prepared: Prepared,
        is_warm: bool,
    },
    Failed(Failure),
}

pub(super) struct Writing {
    urgency: Urgency,
    written_tokens: AtomicU32,
}

enum Next {
    Wait,
    Summarize(Box<SummaryRequest>),
    Choose(Box<ChoiceRequest>),
    Prewarm(Option<Prepared>, Conversation),
}

impl Ahead {
    pub fn start() -> Self {
        let (offers, offered) = watch::channel(None);
        let (reporter, state) = watch::channel(State::Nothing);
        let task = tokio::spawn(keep_preparing(offered, reporter));
        Self { offers, state, _task: AbortOnDropHandle::new(task) }
    }

    /// Takes the view as a turn has left it.
    pub fn offer(&self, forker: Forker, view: View) {
        self.offers.send_replace(Some(Offer { forker, view, is_new: false }));
    }

    /// Takes a view that was changed between turns, and computes its KV.
    pub fn offer_changed(&self, forker: Forker, view: View) {
        self.offers.send_replace(Some(Offer { forker, view, is_new: true }));
    }

    pub(super) fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Waits for the summary that is being written, which goes on at a turn's priority.
    pub(super) async fn hurry(&self, writing: &Writing) -> State {
        writing.urgency.raise();
        let mut state = self.state.clone();
        let ended = state.wait_for(|state| !matches!(state, State::Writing(_))).await;
        ended.map(|state| state.clone()).unwrap_or_default()
    }
}

impl Writing {
    pub fn is_under_way(&self) -> bool {
        self.written_tokens.load(Ordering::Relaxed) >= UNDER_WAY_TOKENS
    }
}

async fn keep_preparing(mut offers: watch::Receiver<Option<Offer>>, state: watch::Sender<State>) {
    let mut asked = None;
    while offers.changed().await.is_ok() && !matches!(*state.borrow(), State::Failed(_)) {
        if let Err(error) = prepare(&mut offers, &state, &mut asked).await {
            tracing::debug!(%error, "cannot prepare a session's next view now");
        }
    }
}

/// Does all that the latest view calls for. `asked` is the last result that the model could choose.
async fn prepare(
    offers: &mut watch::Receiver<Option<Offer>>,
    state: &watch::Sender<State>,
    asked: &mut Option<PartAt>,
) -> Result<(), Error> {
    loop {
        let Some(offer) = offers.borrow_and_update().clone() else { return Ok(()) };
        let (forker, before) = (offer.forker.clone(), state.borrow().clone());
        let last = *asked;
        match forker.stages(move |compactor| Ok(plan(compactor, &offer, before, last))).await? {
            Next::Wait => return Ok(()),
            Next::Choose(request) => {
                *asked = request.last_offered();
                if let Some(prepared) = forker.choose(*request).await {
                    // An edit needs no KV beforehand.
                    let is_warm = forker.rules.policy.edit_cache;
                    state.send_replace(State::Ready { prepared, is_warm });
                }
            }
            Next::Summarize(request) => {
                let (urgency, written_tokens) = (Urgency::idle(), AtomicU32::default());
                let writing = Arc::new(Writing { urgency, written_tokens });
                state.send_replace(State::Writing(Arc::clone(&writing)));
                let Writing { urgency, written_tokens } = &*writing;
                let attempt = forker.summarize_counting(*request, urgency, written_tokens).await;
                let attempt = attempt.inspect_err(|_| drop(state.send_replace(State::Nothing)))?;
                state.send_replace(State::from(attempt.prepared));
            }
            Next::Prewarm(prepared, conversation) => {
                state.send_modify(|state| state.hold(prepared));
                tokio::select! {
                    warmed = forker.prewarm(conversation) => warmed?,
                    Ok(()) = offers.changed() => continue,
                }
                state.send_modify(|state| {
                    if let State::Ready { is_warm, .. } = state {
                        *is_warm = true;
                    }
                });
                tracing::debug!("prewarmed a session's next view");
                return Ok(());
            }
        }
    }
}

/// Clearing costs no model call, so it is preferred as long as it puts off the summary.
fn plan(
    compactor: Compactor,
    Offer { forker, view, is_new }: &Offer,
    state: State,
    asked: Option<PartAt>,
) -> Next {
    let policy = &forker.rules.policy;
    let after = |prepared: Prepared| {
        let mut next = view.clone();
        compactor.adopt(&mut next, &prepared).map(|_| (prepared, next))
    };
    let (ready, clearing) = match state {
        State::Failed(_) => return Next::Wait,
        State::Ready { prepared, .. } if is_summary(&prepared) => (after(prepared), None),
        State::Ready { prepared, .. } => (None, Some(prepared)),
        State::Nothing | State::Writing(_) => (None, None),
    };
    let ready = ready.or_else(|| {
        let clearing = clearing.or_else(|| cheap_clearing(compactor, view));
        let cleared = clearing
            .filter(|prepared| policy.warm || prepared.stage == Stage::Chosen)
            .and_then(after);
        cleared.filter(|(_, next)| compactor.summary_request(next, Occasion::Ahead).is_none())
    });
    if let Some((prepared, next)) = ready {
        let is_edit = policy.edit_cache && !is_summary(&prepared);
        return if is_edit {
            Next::Wait
        } else {
            Next::Prewarm(Some(prepared), next.conversation())
        };
    }
    match compactor.summary_request(view, Occasion::Ahead) {
        Some(request) => Next::Summarize(Box::new(request)),
        None if *is_new => Next::Prewarm(None, view.conversation()),
        None => {
            compactor.choice_request(view, asked).map(Box::new).map_or(Next::Wait, Next::Choose)
        }
    }
}

pub(super) fn cheap_clearing(compactor: Compactor, view: &View) -> Option<Prepared> {
    let prepared = compactor.clearing_ahead(view)?;
    let entry = compactor.adopt(&mut view.clone(), &prepared)?;
    let opening_tokens = compactor.clear(&mut view.clone()).tokens_after;
    let recomputed_tokens = entry.tokens_after.saturating_sub(opening_tokens);
    let freed_tokens = entry.tokens_before - entry.tokens_after;
    (freed_tokens >= FREED_PER_RECOMPUTED * recomputed_tokens).then_some(prepared)
}

impl State {
    /// What is warm already stays so: the next view has only grown by a turn.
    fn hold(&mut self, new: Option<Prepared>) {
        *self = match new {
            Some(new) if matches!(self, Self::Ready { prepared, .. } if *prepared == new) => return,
            Some(prepared) => Self::Ready { prepared, is_warm: false },
            None => Self::Nothing,
        };
    }
}

impl From<Result<Prepared, Failure>> for State {
    fn from(attempt: Result<Prepared, Failure>) -> Self {
        attempt.map_or_else(Self::Failed, |prepared| Self::Ready { prepared, is_warm: false })
    }
}

pub(super) fn is_summary(prepared: &Prepared) -> bool {
    matches!(prepared.decision, Decision::Cut { .. })
}
