//! One turn's dealings with the cache. The memory learns of the prompt once it has been computed,
//! and of the reply before the client sees its end, so the next turn always finds both.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
    time::{Instant, UNIX_EPOCH},
};

use hearth_cluster::Purges;
use hearth_context::{Message, Renderer};
use hearth_kvstore::{BLOCK_TOKENS, Owner};
use hearth_proto::v1;

use super::{
    BlockIds, CacheScope, Caching, Diagnosis, Inquirer, Leases, Memory, Recall, ResponseId, Route,
    cause::Cause,
    divergence::Outline,
    inquiry::Loss,
    memory::{Link, Turn},
    shelf::Key,
};
use crate::{auth::TenantName, turn::Start};

/// A miss is a break if it is more than both of these.
const BREAK_TOKENS: u32 = 2000;
const BREAK_PERCENT: u64 = 5;
/// How many of a session's latest turns a changed history is compared with.
const MOST_CANDIDATES: usize = 16;
/// The last block of a prompt is partial, and stays on the worker that computed it.
const LOOSE_TOKENS: u32 = BLOCK_TOKENS as u32;

pub struct Visit {
    pub id: ResponseId,
    pub tenant: TenantName,
    /// Of all that the turn writes.
    pub owner: Owner,
    pub purges: Purges,
    pub memory: Arc<Memory>,
    pub caching: Caching,
    pub recall: Recall,
    pub received: Instant,
    pub renderer: Arc<Renderer>,
    pub begun: OnceLock<Begun>,
}

pub struct Begun(Arc<Turn>);

impl Visit {
    /// Takes a worker's count of the prompt.
    pub async fn begin(
        &self,
        inquirer: &Inquirer,
        mut usage: v1::PromptUsage,
        route: Route,
        blocks: &Arc<BlockIds>,
    ) -> Start {
        if self.caching.aside.is_some() {
            return Start { usage, ..Start::default() };
        }
        let prompt = self.recall.prompt();
        let outline = Outline::new(prompt, Arc::clone(&self.recall.section_names), blocks);
        let previous = self.previous(&outline);
        let mut leases = Leases::asked(&self.caching, prompt, &self.renderer);
        leases.split_writes(&mut usage);
        if let Some(previous) = &previous {
            leases.renew(previous.leases, usage.cached_tokens);
        }
        let turn = Arc::new(self.turn(previous.as_deref(), outline, route, leases));

        let diagnosis = match &previous {
            _ if self.caching.scope == CacheScope::None => Diagnosis::None,
            Some(previous) => self.diagnose(inquirer, previous, &turn, &usage, blocks).await,
            None if self.caching.compare_with.is_some() => Diagnosis::NotFound,
            None => Diagnosis::None,
        };
        self.remember(&turn, blocks);
        self.record(&turn, &usage, &diagnosis);
        self.begun.get_or_init(|| Begun(turn));
        Start { usage, diagnosis }
    }

    /// The leases that the pool is to be told of.
    pub fn leases(&self) -> Leases {
        self.begun.get().map_or_else(Leases::default, |Begun(turn)| turn.leases)
    }

    pub fn end(&self, reply: &Message) {
        let Some(Begun(turn)) = self.begun.get().filter(|_| self.is_kept()) else { return };
        let digest = *turn.reply_digest.get_or_init(|| reply.digest());
        if let Some(found) = &self.recall.found {
            let (setup, generated) = (Arc::clone(&found.setup), reply.generated.clone());
            let link = Link { id: self.id, owner: self.owner, setup, generated };
            self.memory.keep_link(found.history_key.then(digest.0), link);
            self.memory.authors.put(self.root().then(digest.0), self.id, 0);
        } else {
            turn.reply.get_or_init(|| reply.clone());
            self.memory.keep_turn(self.root(), turn);
        }
    }

    fn root(&self) -> Key {
        Key::root(&self.tenant)
    }

    fn is_kept(&self) -> bool {
        self.caching.scope != CacheScope::None
    }

    fn find(&self, id: ResponseId) -> Option<Arc<Turn>> {
        self.memory.turn(self.root(), id)
    }

    /// The turn whose prompt this one should have read.
    fn previous(&self, outline: &Outline) -> Option<Arc<Turn>> {
        if let Some(id) = self.caching.compare_with {
            return self.find(id);
        }
        let parent = self.recall.parent.and_then(|id| self.find(id));
        let Some(found) = self.recall.found.as_ref().filter(|found| !found.is_next) else {
            return parent;
        };
        // The history has changed, or is new. A session's name alone does not say which.
        let author = found.reply_digest.map(|digest| self.root().then(digest.0));
        let author = author.and_then(|key| self.memory.authors.get(key));
        let name = self.caching.session.as_ref().map(|name| self.root().then_text(name.as_str()));
        let named = name.map(|name| self.memory.ledger.latest(name, MOST_CANDIDATES));
        let named = named.unwrap_or_default();
        let ours: HashSet<_> = outline.message_digests().collect();
        let is_related = |turn: &Arc<Turn>| {
            let theirs = turn.outline.message_digests().chain(turn.reply_digest.get().copied());
            let theirs: HashSet<_> = theirs.collect();
            let is_alike = 2 * ours.intersection(&theirs).count() >= ours.len().min(theirs.len());
            match (author == Some(turn.id), named.contains(&turn.id)) {
                (true, is_named) => is_named || is_alike,
                // A side request, such as for a title, may quote the history under a short prompt.
                (false, _) => is_alike && 2 * outline.prompt_tokens >= turn.outline.prompt_tokens,
            }
        };
        let candidates = author.iter().chain(&named).filter_map(|&id| self.find(id));
        candidates.into_iter().find(is_related).or(parent)
    }

    fn turn(
        &self,
        previous: Option<&Turn>,
        outline: Outline,
        route: Route,
        leases: Leases,
    ) -> Turn {
        let session = match (&self.caching.session, previous) {
            (None, Some(previous)) => Arc::clone(&previous.session),
            _ => self.caching.session_or(self.id),
        };
        let prompt_key = match &self.recall.found {
            Some(found) => found.setup.prompt_key(found.history_key),
            None => self.root().then(self.id.into()),
        };
        let parent = self.recall.parent.and_then(|id| self.find(id));
        Turn {
            id: self.id,
            session,
            received: self.received,
            prompt_key,
            parent: parent.map(|parent| (parent.id, parent.prompt_key)),
            outline,
            affinity: self.recall.affinity,
            route,
            leases,
            reply_digest: OnceLock::new(),
            reply: OnceLock::new(),
        }
    }

    async fn diagnose(
        &self,
        inquirer: &Inquirer,
        previous: &Turn,
        turn: &Turn,
        usage: &v1::PromptUsage,
        blocks: &BlockIds,
    ) -> Diagnosis {
        let (expected, read) = (previous.outline.prompt_tokens, usage.cached_tokens);
        let missed_tokens = expected.saturating_sub(read);
        let is_break = missed_tokens > BREAK_TOKENS
            && 100 * u64::from(missed_tokens) > BREAK_PERCENT * u64::from(expected);
        let is_asked = self.caching.diagnose;
        if !is_break && !is_asked {
            return Diagnosis::None;
        }
        if let Some(stage) = self.caching.view.breaking_stage() {
            let cause = Cause::Compaction(stage.to_owned());
            return Diagnosis::Miss(cause.report(missed_tokens, is_break));
        }
        let divergence = previous.outline.divergence(&turn.outline, &blocks.ids, &self.renderer);
        let shared = divergence.as_ref().map_or(expected, |divergence| divergence.offset);
        // Of two causes, the one that cost more.
        let lost = shared.saturating_sub(read);
        let index = read as usize / BLOCK_TOKENS;
        let cause = match (divergence, blocks.ids.get(index)) {
            (_, Some(&id)) if lost > LOOSE_TOKENS && lost > expected.saturating_sub(shared) => {
                let gap = self.received.saturating_duration_since(previous.received);
                let (before, now, lease) =
                    (&previous.route, &turn.route, previous.leases.covering(read));
                inquirer.cause(Loss { id, index, before, now, gap, lease }).await
            }
            (Some(divergence), _) if missed_tokens > 0 => divergence.cause,
            _ if is_break => Cause::Unknown,
            _ => return Diagnosis::Hit,
        };
        Diagnosis::Miss(cause.report(missed_tokens, is_break))
    }

    fn remember(&self, turn: &Arc<Turn>, blocks: &Arc<BlockIds>) {
        self.memory.keep_turn(self.root(), turn);
        if !self.is_kept() {
            return;
        }
        let Recall { rendered, base, found, .. } = &self.recall;
        let prompt_tokens = rendered.prompt.tokens.len();
        rendered.blocks.get_or_init(|| blocks.shared_within(prompt_tokens));
        if let Some((base, kept_tokens)) = base {
            base.blocks.get_or_init(|| blocks.shared_within(*kept_tokens));
        }
        self.memory.keep_prompt(turn.prompt_key, rendered);
        if let Some(found) = found {
            let setup = Arc::clone(&found.setup);
            let link = Link { id: self.id, owner: self.owner, setup, generated: None };
            self.memory.keep_link(found.history_key, link);
        }
        if let Some(grandparent) = turn.parent.and_then(|(id, _)| self.find(id)?.parent) {
            self.memory.retire(self.root(), grandparent);
        }
    }

    fn record(&self, turn: &Turn, usage: &v1::PromptUsage, diagnosis: &Diagnosis) {
        let is_expected = self.caching.view.breaking_stage().is_some();
        if let Some(miss) = diagnosis.miss().filter(|miss| miss.is_break && !is_expected) {
            tracing::info!(
                tenant = self.tenant.as_str(),
                session = ?turn.session,
                response_id = %self.id,
                cause = miss.cause().name(),
                subject = ?miss.subject,
                missed_tokens = miss.missed_tokens,
                prompt_tokens = usage.prompt_tokens,
                "cache break",
            );
        }
        let explained = v1::ExplainedTurn {
            response_id: self.id.to_string(),
            unix_seconds: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            usage: Some(usage.clone()),
            miss: diagnosis.miss().cloned(),
            cost: 0.0,
            window: Some(self.caching.view.window(usage.prompt_tokens)),
            compactions: self.caching.view.compactions.clone(),
        };
        let session = self.root().then_text(&turn.session);
        self.memory.ledger.record(session, explained, &self.recall.advice);
    }
}
