//! Fits a turn into the window, and prepares for the next one once it is stored.
//!
//! A decision that changes the prefix is on disk before the model sees its effect, and counts once its
//! turn is stored. So a turn that fails leaves the session as it was, and one that is sent again after
//! a crash sees the same view, with no second summary.

use std::{sync::Arc, time::Duration};

use hearth_context::{
    Message, Role,
    compaction::{Entry, Limits, Policy, Stage, View},
};
use hearth_proto::v1;
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::Xxh3Default;

use super::{
    Sessions,
    expiry::now_unix_ms,
    views::{self, Kept},
    wire,
};
use crate::{
    blocking,
    compaction::{self, Ahead, Forker, Past, Rules},
    error::Error,
    store::{Changes, Decided, SessionKey, Stored, ViewMark, to_json},
    turn::{Caching, Earlier, Input, ResponseId, SessionName, ViewFacts},
};

/// Below this part of the threshold, no stage has anything to do but for a large or a late request.
const QUIET_PARTS: usize = 4;
/// More than any template puts around a message.
const FRAMING_TOKENS: usize = 64;

/// A turn's messages, before any stage has seen them.
pub struct Arrival {
    pub session: Stored,
    pub messages: Vec<Message>,
    /// The size of the whole request, which is an upper bound on its tokens.
    pub bytes: usize,
}

/// What the stages made of a turn.
pub struct Fitted {
    /// What the session's head will say of its view, once the turn is stored.
    pub mark: ViewMark,
    pub decided: Vec<Decided>,
    pub reports: Vec<v1::Compaction>,
    pub facts: ViewFacts,
}

impl Arrival {
    fn idle(&self) -> Duration {
        Duration::from_millis(now_unix_ms().saturating_sub(self.session.head.active_unix_ms))
    }

    /// Whether it is plain, with no look at the view, that no stage will do anything.
    fn is_quiet(&self, policy: &Policy, room_tokens: usize) -> bool {
        let limits = Limits::new(policy, room_tokens);
        let used_tokens = self.session.head.view.used_tokens.unwrap_or(u32::MAX) as usize;
        let most_tokens = used_tokens + self.bytes + FRAMING_TOKENS * self.messages.len();
        let is_small = most_tokens < limits.auto_tokens / QUIET_PARTS
            && self.bytes <= limits.budget_characters
            && policy.line_caps.is_empty();
        *policy == Policy::off() || is_small && self.idle().as_secs() < policy.cold_after_seconds
    }

    fn digest(&self) -> u64 {
        let mut hasher = Xxh3Default::new();
        for message in &self.messages {
            hasher.update(&message.digest().0.to_le_bytes());
            hasher.update(to_json(&message.notices).as_bytes());
        }
        hasher.digest()
    }
}

impl Fitted {
    /// Describes a turn on which no stage ran. It still reports what was done since the last turn.
    fn plain(session: &Stored, policy: &Policy, room_tokens: usize) -> Self {
        let mut mark = ViewMark { pending_count: 0, ..session.head.view.clone() };
        let reports = std::mem::take(&mut mark.unreported);
        let without_text =
            |report: &v1::Compaction| v1::Compaction { wanted_files: Vec::new(), ..report.clone() };
        let compact_at_tokens = Limits::new(policy, room_tokens).auto_tokens as u32;
        let facts = ViewFacts {
            compactions: reports.iter().map(without_text).collect(),
            epoch: mark.epoch,
            compact_at_tokens: if policy.auto { compact_at_tokens } else { 0 },
            window_tokens: room_tokens as u32,
        };
        Self { mark, decided: Vec::new(), reports, facts }
    }
}

impl Sessions {
    pub(super) fn rules(&self, session: &Stored) -> Rules {
        let rules = self.pipeline.policies.of(&session.key.tenant);
        rules.with(session.head.settings.compaction.as_ref())
    }

    pub(super) fn forker(&self, session: &Stored, room_tokens: usize) -> Result<Forker, Error> {
        let SessionKey { tenant, session_id } = session.key.clone();
        let (scope, _) = wire::caching(&session.head.settings)?;
        let name = Some(SessionName::Owned(session_id));
        let caching = Caching { scope, session: name, ..Caching::default() };
        Ok(Forker::new(&self.pipeline, tenant, &caching, self.rules(session), room_tokens))
    }

    /// The input of a turn that needs neither a stage nor the view. It blocks.
    pub(super) fn fit_at_once(&self, arrival: &mut Arrival) -> Option<(Input, Fitted)> {
        let room_tokens = self.pipeline.known_room_tokens()?;
        let rules = self.rules(&arrival.session);
        let is_quiet = arrival.is_quiet(&rules.policy, room_tokens);
        if !is_quiet {
            return None;
        }
        let earlier = self.recall(&arrival.session, &arrival.messages)?;
        let input = Input::Continued { earlier, messages: std::mem::take(&mut arrival.messages) };
        Some((input, Fitted::plain(&arrival.session, &rules.policy, room_tokens)))
    }

    pub(super) async fn fit(
        self: &Arc<Self>,
        arrival: Arrival,
        cancel: &CancellationToken,
    ) -> Result<(Input, Fitted), Error> {
        let (room_tokens, arrival) = (self.pipeline.room_tokens().await?, Arc::new(arrival));
        let forker = self.forker(&arrival.session, room_tokens)?;
        let (this, arrived) = (Arc::clone(self), Arc::clone(&arrival));
        let (kept, shown) = blocking::run(move || this.push(&arrived)).await?;

        let (mut view, mut entries) = (shown.clone(), Vec::new());
        if !arrival.is_quiet(&forker.rules.policy, room_tokens) {
            entries = self.pending(&arrival).await?;
            entries.iter().for_each(|entry| view.apply(entry));
            let past =
                Past { idle: arrival.idle(), ahead: kept.ahead.as_deref(), cancel: Some(cancel) };
            let decided;
            (view, decided) = forker.compact(view, past).await?;
            entries.extend(decided);
        }

        let mut fitted = Fitted::plain(&arrival.session, &forker.rules.policy, room_tokens);
        fitted.decided = kept.tracked.log(&entries, &mut fitted.mark);
        for entry in &entries {
            let edits_cache = forker.rules.policy.edit_cache
                && matches!(entry.stage, Stage::Warm | Stage::Chosen);
            let marked = |report| v1::Compaction { edits_cache, ..report };
            fitted.reports.push(marked(kept.tracked.report(entry, &shown)));
            fitted.facts.compactions.push(marked(compaction::report(entry)));
        }
        if view.is_broken() {
            fitted.facts.compact_at_tokens = 0;
        }
        let is_changed = fitted.facts.breaking_stage().is_some();
        fitted.mark.epoch += u32::from(is_changed);
        fitted.facts.epoch = fitted.mark.epoch;
        if entries.iter().any(compaction::ends_preparation) {
            self.write_ahead(&arrival, fitted.decided.clone(), kept).await?;
        }
        let this = Arc::clone(self);
        let input = blocking::run(move || Ok(this.input(&arrival, &view, is_changed))).await?;
        Ok((input, fitted))
    }

    /// Starts on the next view, unless the session is far from needing one. It blocks.
    pub(super) fn look_ahead(&self, session: &Stored) -> Result<(), Error> {
        let Some(room_tokens) = self.pipeline.known_room_tokens() else { return Ok(()) };
        let forker = self.forker(session, room_tokens)?;
        let mut kept = self.views.current(&self.store, &self.renderer, session)?;
        let ahead = kept.ahead.get_or_insert_with(|| Arc::new(Ahead::start()));
        ahead.offer(forker, kept.tracked.view.clone());
        self.views.keep(session, kept);
        Ok(())
    }

    pub(super) fn is_worth_looking_ahead(&self, session: &Stored, window: v1::WindowUse) -> bool {
        let Rules { policy, prewarm, .. } = self.rules(session);
        let auto_tokens = Limits::new(&policy, window.window_tokens as usize).auto_tokens;
        let is_filling = window.used_tokens as usize >= auto_tokens / QUIET_PARTS;
        prewarm && (policy.auto || policy.warm || policy.chosen) && is_filling
    }

    /// The stored view, and that view with the turn's messages.
    fn push(&self, Arrival { session, messages, .. }: &Arrival) -> Result<(Kept, View), Error> {
        let kept = self.views.current(&self.store, &self.renderer, session)?;
        if session.turn_count > 0 {
            self.views.keep(session, kept.clone());
        }
        let mut view = kept.tracked.view.clone();
        messages.iter().for_each(|message| view.push(message.clone()));
        Ok((kept, view))
    }

    /// What was decided for these same messages by a turn that then failed.
    async fn pending(self: &Arc<Self>, arrival: &Arc<Arrival>) -> Result<Vec<Entry>, Error> {
        let ViewMark { decision_count, pending_count, pending_digest, .. } =
            arrival.session.head.view;
        if pending_count == 0 {
            return Ok(Vec::new());
        }
        let (this, arrival) = (Arc::clone(self), Arc::clone(arrival));
        blocking::run(move || {
            let count = if arrival.digest() == pending_digest { pending_count } else { 0 };
            let numbers = decision_count..decision_count + count;
            views::entries(&this.store.decisions(&arrival.session, numbers, 0)?)
        })
        .await
    }

    async fn write_ahead(
        self: &Arc<Self>,
        arrival: &Arc<Arrival>,
        decided: Vec<Decided>,
        kept: Kept,
    ) -> Result<(), Error> {
        let arrival = Arc::clone(arrival);
        self.locked(arrival.session.key.clone(), move |this, mut session, _| {
            session.head.view.pending_count = decided.len() as u32;
            session.head.view.pending_digest = arrival.digest();
            this.store.change(&session, &Changes { decided, ..Changes::default() })?;
            this.views.keep(&session, Kept { ahead: None, ..kept });
            Ok(())
        })
        .await
    }

    fn input(
        &self,
        Arrival { session, messages, .. }: &Arrival,
        view: &View,
        is_changed: bool,
    ) -> Input {
        if !is_changed {
            // The client may have sent replies of its own. The view has what follows the last.
            let replied = messages.iter().rposition(|message| message.role == Role::Assistant);
            let messages =
                [&messages[..replied.map_or(0, |last| last + 1)], &view.fresh()].concat();
            if let Some(earlier) = self.recall(session, &messages) {
                return Input::Continued { earlier, messages };
            }
        }
        Input::Whole(view.conversation())
    }

    fn recall(&self, Stored { key, head, .. }: &Stored, messages: &[Message]) -> Option<Earlier> {
        let is_continued = !head.response_id.is_empty() && head.view.unreported.is_empty();
        let id = is_continued.then(|| ResponseId::parse(&head.response_id))?;
        self.pipeline.recall(&key.tenant, id, messages)
    }
}
