//! Runs the stages of compaction before one turn. The turn waits for a summary only when nothing
//! else makes room.
//!
//! With prewarming on, a prefix that is still below the threshold is changed only if the KV of the
//! new view has already been computed.

use std::time::Duration;

use hearth_context::compaction::{
    Compactor, Entry, Failure, Occasion, Policy, Prepared, Situation, SummaryRequest, Unfit, View,
};

use tokio_util::sync::CancellationToken;

use super::{
    Ahead, Forker,
    ahead::{State, Writing, cheap_clearing, is_summary},
    forker::Attempt,
};
use crate::{blocking, error::Error, turn::Urgency};

/// What has happened since a session's last turn.
#[derive(Clone, Copy, Default)]
pub struct Past<'a> {
    pub idle: Duration,
    pub ahead: Option<&'a Ahead>,
    /// Ends the wait for a summary, and the turn with it.
    pub cancel: Option<&'a CancellationToken>,
}

/// A view on its way through the stages.
struct Pass {
    view: View,
    entries: Vec<Entry>,
    /// The summary that is due, and whether the turn could do without.
    due: Option<(SummaryRequest, bool)>,
}

impl Forker {
    /// Takes a view that ends with a turn's request. Returns it as it fits, and what was decided.
    pub async fn compact(&self, view: View, past: Past<'_>) -> Result<(View, Vec<Entry>), Error> {
        let Policy { cold, cold_after_seconds, .. } = self.rules.policy;
        let has_slept = cold && past.idle.as_secs() >= cold_after_seconds;
        let prefix_is_cached = !has_slept || self.holds_history(&view).await;
        let state = past.ahead.map(Ahead::state).unwrap_or_default();
        let (this, known, idle) = (self.clone(), state.clone(), past.idle);
        let mut pass = blocking::compute(move || {
            let situation = Situation { idle, prefix_is_cached, prepared: None };
            this.trim(view, situation, known)
        })
        .await?;

        let Some((request, can_wait)) = pass.due.take() else {
            return Ok((pass.view, pass.entries));
        };
        let under_way = match (past.ahead, &state) {
            (Some(ahead), State::Writing(writing)) if writing.is_under_way() => {
                Some((ahead, &**writing))
            }
            _ => None,
        };
        if under_way.is_some() && can_wait {
            return self.finish(pass, None).await;
        }
        let cancel = past.cancel.cloned().unwrap_or_default();
        let attempt = cancel.run_until_cancelled(self.await_summary(request, under_way)).await;
        let attempt = attempt.ok_or_else(|| {
            Error::NotFound(
                "the turn was cancelled before its prompt was ready, and is not stored".into(),
            )
        })?;
        self.finish(pass, Some(attempt?)).await
    }

    async fn await_summary(
        &self,
        request: SummaryRequest,
        under_way: Option<(&Ahead, &Writing)>,
    ) -> Result<Result<Prepared, Failure>, Error> {
        if let Some((ahead, writing)) = under_way {
            match ahead.hurry(writing).await {
                State::Ready { prepared, .. } => return Ok(Ok(prepared)),
                State::Failed(failure) => return Ok(Err(failure)),
                State::Nothing | State::Writing(_) => {}
            }
        }
        let Attempt { prepared, usage, output_tokens } =
            self.summarize(request, &Urgency::awaited()).await?;
        tracing::info!(
            usage.prompt_tokens,
            usage.cached_tokens,
            output_tokens,
            "a turn waited for a summary"
        );
        Ok(prepared)
    }

    async fn holds_history(&self, view: &View) -> bool {
        let mut sent = view.conversation();
        sent.messages.truncate(sent.messages.len() - view.fresh().len());
        sent.messages.is_empty() || self.is_cached(sent).await
    }

    /// The stages that need no model. If no summary is due after them, the view fits.
    fn trim(&self, mut view: View, situation: Situation, state: State) -> Result<Pass, Error> {
        let (compactor, mut entries) = (self.compactor(), Vec::new());
        let (mut summary, mut clearing) = (None, None);
        match state {
            State::Failed(failure) => entries.push(compactor.conclude(&mut view, Err(failure))),
            State::Ready { prepared, .. } if is_summary(&prepared) => summary = Some(prepared),
            State::Ready { prepared, is_warm: true } => {
                entries.extend(compactor.adopt(&mut view, &prepared));
            }
            State::Ready { prepared, is_warm: false } => clearing = Some(prepared),
            State::Nothing | State::Writing(_) => {}
        }

        let Policy { warm, edit_cache, .. } = self.rules.policy;
        let is_prepared = self.rules.prewarm && !edit_cache;
        let policy = Policy { warm: warm && !is_prepared, ..self.rules.policy.clone() };
        let situation = Situation { prepared: summary.as_ref(), ..situation };
        let trimmed = self.compactor_under(&policy).trim(&mut view, &situation);
        entries.extend(trimmed.map_err(|unfit| self.refusal(unfit))?);
        if warm && compactor.tokens(&view) >= compactor.limits.auto_tokens {
            let clearing = cheap_clearing(compactor, &view).or(clearing);
            entries.extend(clearing.and_then(|prepared| compactor.adopt(&mut view, &prepared)));
        }

        let can_wait = compactor.tokens(&view) < compactor.limits.hard_tokens;
        let due =
            compactor.summary_request(&view, Occasion::Auto).map(|request| (request, can_wait));
        if due.is_none() {
            entries.extend(compactor.fit(&mut view).map_err(|unfit| self.refusal(unfit))?);
        }
        Ok(Pass { view, entries, due })
    }

    async fn finish(
        &self,
        Pass { mut view, mut entries, .. }: Pass,
        attempt: Option<Result<Prepared, Failure>>,
    ) -> Result<(View, Vec<Entry>), Error> {
        let this = self.clone();
        self.stages(move |compactor: Compactor| {
            entries.extend(attempt.map(|attempt| compactor.conclude(&mut view, attempt)));
            entries.extend(compactor.fit(&mut view).map_err(|unfit| this.refusal(unfit))?);
            Ok((view, entries))
        })
        .await
    }

    fn refusal(&self, unfit: Unfit) -> Error {
        let bound = match self.is_bound_by_pool() {
            true => ". The workers' --dram (on a GPU, --hbm) holds less than the model's window",
            false => "",
        };
        Error::TooLong(format!("{unfit}{bound}"))
    }
}
