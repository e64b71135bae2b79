//! The compactions that a client asks for, between turns.
//!
//! A summary is written with no lock held, and is logged only if the session has merely grown since.
//! The next turn reports it too, so a prefix never changes on a turn that does not say so.

use std::{collections::HashMap, sync::Arc};

use hearth_context::{
    Day,
    compaction::{Decision, Entry, Failure, Occasion, Prepared, Stage},
    topology::Notice,
};
use hearth_proto::v1;

use super::{Sessions, prefix, slots::Slot, views::Kept};
use crate::{
    compaction::{self, Ahead, Forker},
    error::Error,
    store::{Changes, SessionKey, Stored},
    turn::Urgency,
};

const MOST_UNREPORTED: usize = 8;

impl Sessions {
    /// The system prompt is replaced too, if there are `sections` and the summary is taken.
    pub async fn compact(
        self: &Arc<Self>,
        key: SessionKey,
        v1::CompactSessionRequest { instructions, sections, .. }: v1::CompactSessionRequest,
    ) -> Result<Option<v1::Compaction>, Error> {
        let occasion =
            Occasion::Manual { instructions: Some(instructions).filter(|text| !text.is_empty()) };
        let (forker, (log, turn_count), request, sections) = self
            .between_turns(key.clone(), |this, mut session, forker, kept| {
                // Only to refuse bad sections before the model is asked.
                prefix::reopen(&this.store, &mut session, &sections, Day::today())?;
                let request = forker.compactor().summary_request(&kept.tracked.view, occasion);
                Ok((forker, (session.head.log, session.turn_count), request, sections))
            })
            .await?;
        let Some(request) = request else { return Ok(None) };
        let attempt = forker.summarize(request, &Urgency::awaited()).await?.prepared;
        // A session too short to gain from a summary is no reason to stop the automatic ones.
        if attempt == Err(Failure::FreesNothing) {
            return Ok(None);
        }
        self.between_turns(key, move |this, mut session, forker, kept| {
            if session.head.log != log {
                return Err(super::no_session(&session.key));
            }
            // That turn's own sections would follow the new ones, and so outdate them.
            if !sections.is_empty() && session.turn_count != turn_count {
                return Err(Error::Unavailable("a turn came while the summary was written".into()));
            }
            let entry = forker.compactor().conclude(&mut kept.tracked.view.clone(), attempt);
            let (mut entry, mut changes) =
                (Entry { stage: Stage::Manual, ..entry }, Changes::default());
            if let Decision::Cut { notices, .. } = &mut entry.decision
                && !sections.is_empty()
            {
                changes = prefix::reopen(&this.store, &mut session, &sections, Day::today())?;
                notices
                    .retain(|notice| !matches!(notice, Notice::Section { .. } | Notice::Date(_)));
            }
            this.decide(session, forker, &kept, &entry, changes, false).map(Some)
        })
        .await
    }

    /// The date and the listings are told anew, and the system prompt if there are `sections`.
    pub async fn clear(
        self: &Arc<Self>,
        key: SessionKey,
        sections: Vec<v1::Section>,
    ) -> Result<v1::Compaction, Error> {
        self.between_turns(key, move |this, mut session, forker, kept| {
            let changes = prefix::reopen(&this.store, &mut session, &sections, Day::today())?;
            let mut entry = forker.compactor().clear(&mut kept.tracked.view.clone());
            if let Decision::Cut { notices, .. } = &mut entry.decision {
                notices.retain(|notice| match notice {
                    Notice::Tools { .. } => true,
                    Notice::Section { .. } => sections.is_empty(),
                    Notice::Attachment { .. } | Notice::Date(_) => false,
                });
            }
            this.decide(session, forker, &kept, &entry, changes, false)
        })
        .await
    }

    pub async fn clear_results(
        self: &Arc<Self>,
        key: SessionKey,
        request: v1::ClearResultsRequest,
    ) -> Result<Option<v1::Compaction>, Error> {
        self.between_turns(key, move |this, session, forker, kept| {
            let view = &kept.tracked.view;
            let results = view.results().into_iter();
            let shown: HashMap<_, _> =
                results.map(|shown| (&shown.result.call_id, shown.part)).collect();
            let find = |id| {
                let absent = || Error::NotFound(format!("no result of call {id:?} is in view"));
                shown.get(id).copied().ok_or_else(absent)
            };
            let mut parts = request.call_ids.iter().map(find).collect::<Result<Vec<_>, _>>()?;
            parts.sort_unstable();
            parts.dedup();
            let clearing = Prepared::clearing(view, Stage::Named, parts);
            let entry = forker.compactor().adopt(&mut view.clone(), &clearing);
            let decide = |entry| {
                this.decide(session, forker, &kept, &entry, Changes::default(), request.edit_cache)
            };
            entry.map(decide).transpose()
        })
        .await
    }

    async fn between_turns<T: Send + 'static>(
        self: &Arc<Self>,
        key: SessionKey,
        decide: impl FnOnce(&Self, Stored, Forker, Kept) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let room_tokens = self.pipeline.room_tokens().await;
        self.locked(key, move |this, session, slot: &mut Slot| {
            this.check_free(&session, slot)?;
            let forker = this.forker(&session, room_tokens?)?;
            let kept = this.views.current(&this.store, &this.renderer, &session)?;
            decide(this, session, forker, kept)
        })
        .await
    }

    fn decide(
        &self,
        mut session: Stored,
        forker: Forker,
        Kept { tracked, .. }: &Kept,
        entry: &Entry,
        changes: Changes,
        edits_cache: bool,
    ) -> Result<v1::Compaction, Error> {
        let report = v1::Compaction { edits_cache, ..tracked.report(entry, &tracked.view) };
        let mark = &mut session.head.view;
        let decided = tracked.log(std::slice::from_ref(entry), mark);
        if entry.breaks_prefix {
            mark.unreported.push(v1::Compaction { summary: String::new(), ..report.clone() });
            mark.unreported.drain(..mark.unreported.len().saturating_sub(MOST_UNREPORTED));
            // Unknown until the next turn.
            mark.used_tokens = None;
        }
        self.store.change(&session, &Changes { decided, ..changes })?;
        self.views.forget(&session);
        if !entry.breaks_prefix {
            self.pipeline.count_compactions(&[compaction::report(entry)]);
        } else if forker.rules.prewarm && !edits_cache {
            let kept = self.views.current(&self.store, &self.renderer, &session)?;
            let ahead = Ahead::start();
            ahead.offer_changed(forker, kept.tracked.view.clone());
            self.views.keep(&session, Kept { ahead: Some(Arc::new(ahead)), ..kept });
        }
        Ok(report)
    }
}
