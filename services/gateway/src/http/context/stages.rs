//! Runs the stages that a request or its tenant asks for, as a stored session's would run.

use std::{sync::Arc, time::Instant};

use hearth_context::{
    Conversation, Digest, Message, Place, Role,
    compaction::{Decision, Entry, Failure, Limits, Occasion, Policy, Situation, View},
};
use parking_lot::Mutex;

use super::{Asked, Handover, Report, When, course::Course};
use crate::{
    Gateway,
    auth::TenantName,
    cache::Key,
    compaction::{self, Ahead, Forker, Past, Rules},
    error::Error,
    turn::{Breakpoint, Caching, Input, ResponseId, TurnRequest, Urgency, ViewFacts, limits},
};

/// Anthropic's default and lowest trigger, for a window of 200,000 tokens.
const DEFAULT_TRIGGER_TOKENS: usize = 150_000;
const LEAST_TRIGGER_TOKENS: usize = 50_000;
/// The window that is assumed for counting tokens while no worker can name the real one.
const ASSUMED_WINDOW_TOKENS: usize = 200_000;

/// What prepares the next turn, once this one has its reply.
pub struct Sequel {
    forker: Forker,
    view: View,
    ahead: Option<Ahead>,
    slot: Arc<Mutex<Option<(Digest, Ahead)>>>,
}

impl Sequel {
    pub fn follow(mut self, reply: &Message) {
        self.view.push(Message { generated: None, ..reply.clone() });
        let ahead = self.ahead.unwrap_or_else(Ahead::start);
        ahead.offer(self.forker, self.view);
        *self.slot.lock() = Some((reply.digest(), ahead));
    }
}

/// Puts the view in place of the request's history.
pub async fn run(
    gateway: &Gateway,
    mut request: TurnRequest,
    asked: &Asked,
) -> Result<(TurnRequest, Report, Option<Sequel>), Error> {
    request.options.check()?;
    request.cache.check()?;
    limits::check(&request.input)?;
    let Input::Whole(conversation) = request.input else {
        return Ok((request, Report::default(), None));
    };
    let purged = gateway.pipeline.purges.purged();
    let window_tokens = gateway.pipeline.room_tokens().await?;
    let mut forker = forker(gateway, &request.tenant, &request.cache, asked, window_tokens)?;
    let is_continued = conversation.messages.iter().any(|message| message.role == Role::Assistant);
    let Found { mut course, key, mut entries, next } =
        find(gateway, &request.tenant, &forker, conversation, asked).await?;
    let ahead = std::mem::take(&mut course.ahead).lock().take();
    let ahead = ahead.filter(|(reply, _)| Some(*reply) == next).map(|(_, ahead)| ahead);
    forker.spent = course.spent.clone();

    // A purge goes by the session's name, which must outlive a cut.
    let id = *request.cache.id.get_or_insert_with(ResponseId::random);
    let session: Arc<str> = match course.last_names.take().filter(|_| is_continued) {
        Some((last, name)) => gateway.pipeline.session_of(&request.tenant, last).unwrap_or(name),
        None => id.to_string().into(),
    };
    forker.set_earlier_session(Arc::clone(&session));
    course.last_names = Some((id, Arc::clone(&session)));
    request.cache.earlier_session = Some(session);

    let is_manual = asked.summary.as_ref().is_some_and(|summary| summary.when == When::Now);
    let (view, decided) = if is_manual {
        summarize_now(&forker, course.view.clone()).await?
    } else {
        let past = Past { idle: course.last_turn.elapsed(), ahead: ahead.as_ref(), cancel: None };
        forker.compact(course.view.clone(), past).await?
    };
    decided.iter().for_each(|entry| course.totals.add(entry));
    let has_failed = decided.iter().any(|entry| matches!(entry.decision, Decision::Failure(_)));
    let has_ended = has_failed || decided.iter().any(|entry| entry.start().is_some());
    let ahead = ahead.filter(|_| !decided.iter().any(compaction::ends_preparation));
    entries.extend(decided);

    let shown = view.conversation();
    relocate(&mut request.cache.breakpoints, view.len(), shown.messages.len());
    let (compactor, Rules { policy, prewarm, .. }) = (forker.compactor(), &*forker.rules);
    request.cache.view = ViewFacts {
        compactions: entries.iter().map(compaction::report).collect(),
        compact_at_tokens: if policy.auto && !view.is_broken() {
            compactor.limits.auto_tokens as u32
        } else {
            0
        },
        window_tokens: window_tokens as u32,
        ..ViewFacts::default()
    };
    let hands_over = asked.summary.is_some() && (is_manual || view.start() > course.echoed_start);
    let report = Report {
        facts: request.cache.view.clone(),
        totals: course.totals,
        handover: hands_over.then(|| Handover::of(&view)),
        has_failed: has_failed && asked.summary.is_some(),
        spent: has_ended.then(|| course.spent.lock().take()).flatten(),
        is_paused: hands_over && asked.summary.as_ref().is_some_and(|summary| summary.pauses),
        ..Report::default()
    };
    let tokens = compactor.tokens(&view);
    let prepares = *prewarm && (policy.auto || policy.warm);
    let slot = Arc::clone(&course.ahead);
    let sequel = prepares.then(|| Sequel { forker, view: view.clone(), ahead, slot });
    gateway.courses.keep(key, Course { view, last_turn: Instant::now(), ..course }, tokens);
    // Afterwards, so that a purge which has come meanwhile leaves nothing behind.
    if !Arc::ptr_eq(&purged, &gateway.pipeline.purges.purged()) {
        gateway.courses.forget(&request.tenant);
    }
    Ok((TurnRequest { input: shown.into(), ..request }, report, sequel))
}

/// The view that a turn would have without a new summary. `None` if no stage is asked for.
pub async fn edited(
    gateway: &Gateway,
    tenant: &TenantName,
    conversation: &Conversation,
    asked: &Asked,
) -> Result<Option<Conversation>, Error> {
    if !is_managed(gateway, tenant, asked) {
        return Ok(None);
    }
    limits::check_tools(&conversation.tools)?;
    limits::check_messages(&conversation.messages)?;
    let window_tokens = gateway.pipeline.known_room_tokens().unwrap_or(ASSUMED_WINDOW_TOKENS);
    let forker = forker(gateway, tenant, &Caching::default(), asked, window_tokens)?;
    let mut view = find(gateway, tenant, &forker, conversation.clone(), asked).await?.course.view;
    let shown = forker.stages(move |compactor| {
        // A prompt that cannot fit is counted all the same.
        drop(compactor.trim(&mut view, &Situation::default()));
        Ok(view.conversation())
    });
    shown.await.map(Some)
}

struct Found {
    course: Course,
    key: Key,
    /// This turn's edits.
    entries: Vec<Entry>,
    /// The digest of the first message that the remembered view lacked.
    next: Option<Digest>,
}

async fn find(
    gateway: &Gateway,
    tenant: &TenantName,
    forker: &Forker,
    conversation: Conversation,
    asked: &Asked,
) -> Result<Found, Error> {
    let root = Key::root(tenant).then_text(&format!("{asked:?} {:?}", forker.rules));
    let (courses, edits) = (Arc::clone(&gateway.courses), asked.edits.clone());
    let found = forker.stages(move |compactor| {
        let (known, key) = courses.find(root, &conversation);
        let next = known.as_ref().and_then(|known| conversation.messages.get(known.view.len()));
        let next = next.map(Message::digest);
        let (course, entries) = Course::advance(known, conversation, compactor, &edits);
        Ok(Found { course, key, entries, next })
    });
    found.await
}

pub fn is_managed(gateway: &Gateway, tenant: &TenantName, asked: &Asked) -> bool {
    *asked != Asked::default() || gateway.pipeline.policies.of(tenant).http
}

/// The tenant's rules if they hold over HTTP, and what the request adds to them.
fn forker(
    gateway: &Gateway,
    tenant: &TenantName,
    caching: &Caching,
    asked: &Asked,
    window_tokens: usize,
) -> Result<Forker, Error> {
    let mut rules = gateway.pipeline.policies.of(tenant).clone();
    if !rules.http {
        rules.policy = Policy::off();
    }
    let policy = &mut rules.policy;
    // Only a stored session's cache is edited.
    policy.edit_cache = false;
    policy.reactive |= asked.truncates;
    if let Some(summary) = &asked.summary {
        let limits = Limits::new(policy, window_tokens);
        let least_tokens = limits.scaled(LEAST_TRIGGER_TOKENS);
        let tokens = match summary.when {
            When::Now => usize::MAX,
            When::At(tokens) => tokens,
            When::Triggered(None) => limits.scaled(DEFAULT_TRIGGER_TOKENS),
            When::Triggered(Some(tokens)) if tokens >= least_tokens => tokens,
            When::Triggered(Some(_)) => {
                return Err(Error::Invalid(format!(
                    "the `trigger` of `compact_20260112` must be at least {least_tokens} tokens"
                )));
            }
        };
        policy.auto = true;
        policy.auto_tokens = Some(tokens.min(limits.auto_tokens));
        policy.instructions = summary.instructions.clone().or(policy.instructions.take());
    }
    Ok(Forker::new(&gateway.pipeline, tenant.clone(), caching, rules, window_tokens))
}

/// A history too short to gain from a summary stays as it is.
async fn summarize_now(forker: &Forker, view: View) -> Result<(View, Vec<Entry>), Error> {
    let (mut after, occasion) = (view.clone(), Occasion::Manual { instructions: None });
    let before = view.clone();
    let request =
        forker.stages(move |compactor| Ok(compactor.summary_request(&before, occasion))).await?;
    let Some(request) = request else { return Ok((view, Vec::new())) };
    match forker.summarize(request, &Urgency::awaited()).await?.prepared {
        Ok(prepared) => {
            let adopt = forker.stages(move |compactor| {
                let entries = Vec::from_iter(compactor.adopt(&mut after, &prepared));
                Ok((after, entries))
            });
            adopt.await
        }
        Err(Failure::FreesNothing) => Ok((view, Vec::new())),
        Err(failure @ Failure::TooLong) => Err(Error::TooLong(failure.to_string())),
        Err(failure @ Failure::Request(_)) => Err(Error::Unavailable(failure.to_string())),
        Err(failure) => Err(Error::Internal(failure.to_string())),
    }
}

/// A breakpoint in a message that has left the view moves to the recap.
fn relocate(breakpoints: &mut [Breakpoint], history_count: usize, shown_count: usize) {
    for breakpoint in breakpoints {
        if let Place::Message(index) = &mut breakpoint.after {
            *index = (*index + shown_count).saturating_sub(history_count);
        }
    }
}
