//! Records one turn in the memory and the ledger.
//!
//! The memory learns of the prompt once it has been computed, and of the reply before the client
//! sees its end, so the next turn always finds both.

mod diagnosis;

use std::{
    sync::{Arc, OnceLock},
    time::{Instant, UNIX_EPOCH},
};

use hearth_cluster::Purges;
use hearth_context::{Message, Renderer};
use hearth_kvstore::Owner;
use hearth_proto::v1;

use super::{
    BlockIds, CacheScope, Caching, Diagnosis, Inquirer, Leases, Memory, Recall, ResponseId, Route,
    divergence::Outline,
    memory::{Link, Turn},
    shelf::Key,
};
use crate::{auth::TenantName, turn::Start};

/// One turn's dealings with the cache, from its prompt to the end of its reply.
pub struct Visit {
    pub id: ResponseId,
    pub tenant: TenantName,
    /// The owner of every block and memory entry that the turn writes.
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
    /// Takes a worker's count of the computed prompt, explains any miss and remembers the prompt.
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
            let link = Link { id: self.id, owner: self.owner, setup, generated, is_shared: false };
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
            let link =
                Link { id: self.id, owner: self.owner, setup, generated: None, is_shared: false };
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
