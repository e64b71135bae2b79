//! What the gateway remembers of recent turns. Every entry belongs to one tenant, and each kind has
//! a bound of its own, so that large prompts never push out the small things that cannot be rebuilt.

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use hearth_context::{Digest, Generated, Message, Prompt, Span, Tool, topology::ToolSet};
use hearth_kvstore::{BLOCK_TOKENS, BlockId, Owner};
use hearth_proto::v1;

use super::{
    BlockIds, Leases, Recall, ResponseId, Route,
    divergence::{Outline, tool_set_bytes},
    ledger::Ledger,
    setup::Setup,
    shelf::{Key, Shelf},
};
use crate::{auth::TenantName, routing::Affinity, turn::limits};

const PROMPTS_BYTES: usize = 128 << 20;
const TURNS_BYTES: usize = 96 << 20;
const LINKS_BYTES: usize = 96 << 20;
const TOOLS_BYTES: usize = 32 << 20;
const AUTHORS_BYTES: usize = 16 << 20;
/// How much larger a parsed schema is than its text.
const SCHEMA_GROWTH: usize = 6;

pub struct Memory {
    /// By a prompt's content and setup, or by the id of a stored session's turn.
    pub(super) prompts: Shelf<Arc<Rendered>>,
    /// Recent turns, by their ids.
    pub(super) turns: Shelf<Arc<Turn>>,
    /// By the content of a history, up to a prompt's end or to its reply's.
    pub(super) links: Shelf<Link>,
    /// Lists of tools, by their content.
    pub(super) tools: Shelf<Arc<[Tool]>>,
    /// Who last wrote a reply, by its content alone. It finds a history whose start has changed.
    pub(super) authors: Shelf<ResponseId>,
    pub(super) ledger: Ledger,
}

pub(super) struct Rendered {
    pub prompt: Prompt,
    /// The block ids of some prefix of the prompt. They are set once a turn has been placed.
    pub blocks: OnceLock<Arc<BlockIds>>,
    /// A client has come back to it after it was forgotten, and so may again.
    pub is_revisited: bool,
}

impl From<Prompt> for Rendered {
    fn from(prompt: Prompt) -> Self {
        Self { prompt, blocks: OnceLock::new(), is_revisited: false }
    }
}

#[derive(Clone)]
pub(super) struct Link {
    pub id: ResponseId,
    pub owner: Owner,
    pub setup: Arc<Setup>,
    /// The ids that the model wrote, if the history ends with a reply.
    pub generated: Option<Generated>,
    /// Several sessions have had this history with these tools, so its name tells none apart.
    pub is_shared: bool,
}

/// A turn whose prompt has been computed.
pub(super) struct Turn {
    pub id: ResponseId,
    /// What `hearth explain` finds it under.
    pub session: Arc<str>,
    pub received: Instant,
    pub prompt_key: Key,
    /// The turn that it continues, and that one's prompt.
    pub parent: Option<(ResponseId, Key)>,
    pub outline: Outline,
    pub affinity: Affinity,
    pub route: Route,
    pub leases: Leases,
    pub reply_digest: OnceLock<Digest>,
    /// Only a stored session needs it: other clients send it back.
    pub reply: OnceLock<Message>,
}

impl Memory {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            prompts: Shelf::new(PROMPTS_BYTES),
            turns: Shelf::new(TURNS_BYTES),
            links: Shelf::new(LINKS_BYTES),
            tools: Shelf::new(TOOLS_BYTES),
            authors: Shelf::new(AUTHORS_BYTES),
            ledger,
        }
    }

    /// `name` is a session's own, or the id of one of its turns.
    pub fn explain(&self, tenant: &TenantName, name: &str) -> Option<v1::ExplainResponse> {
        self.ledger.explain(tenant, name).or_else(|| {
            let turn = self.turn(Key::root(tenant), ResponseId::parse(name))?;
            self.ledger.explain(tenant, &turn.session)
        })
    }

    /// The whole blocks of the latest prompt of the session that [`explain`](Self::explain) finds.
    pub fn latest_blocks(&self, tenant: &TenantName, name: &str) -> Option<Arc<BlockIds>> {
        let latest = self.explain(tenant, name)?.turns.pop()?;
        let turn = self.turn(Key::root(tenant), ResponseId::parse(&latest.response_id))?;
        self.prompts.get(turn.prompt_key)?.blocks.get().cloned()
    }

    /// The session of the turn that `recall` continues.
    pub fn continued_session(&self, tenant: &TenantName, recall: &Recall) -> Option<Arc<str>> {
        self.session_of(tenant, recall.parent?)
    }

    pub fn session_of(&self, tenant: &TenantName, id: ResponseId) -> Option<Arc<str>> {
        Some(Arc::clone(&self.turn(Key::root(tenant), id)?.session))
    }

    pub fn used_bytes(&self) -> usize {
        self.prompts.used_bytes()
            + self.turns.used_bytes()
            + self.links.used_bytes()
            + self.tools.used_bytes()
            + self.authors.used_bytes()
            + self.ledger.used_bytes()
    }

    pub(super) fn turn(&self, root: Key, id: ResponseId) -> Option<Arc<Turn>> {
        self.turns.get(root.then(id.into()))
    }

    pub(super) fn keep_turn(&self, root: Key, turn: &Arc<Turn>) {
        let reply_bytes = turn.reply.get().map_or(0, |reply| {
            let tokens = reply.generated.as_ref().map_or(0, |generated| generated.tokens.len());
            size_of::<Message>() + 2 * reply.text_bytes() + 4 * tokens
        });
        let bytes = size_of::<Turn>() + turn.outline.bytes() + turn.session.len() + reply_bytes;
        self.turns.put(root.then(turn.id.into()), Arc::clone(turn), bytes);
    }

    /// A fork or a side request goes back one turn, and seldom two.
    pub(super) fn retire(&self, root: Key, (id, prompt_key): (ResponseId, Key)) {
        self.turns.demote(root.then(id.into()));
        if self.prompts.read(prompt_key, |rendered| rendered.is_revisited) == Some(false) {
            self.prompts.remove(prompt_key);
        }
    }

    pub(super) fn keep_prompt(&self, key: Key, rendered: &Arc<Rendered>) {
        let Prompt { tokens, spans, tools, .. } = &rendered.prompt;
        let bytes = size_of::<Rendered>()
            + 4 * tokens.capacity()
            + size_of::<BlockId>() * (tokens.len() / BLOCK_TOKENS)
            + size_of::<Span>() * spans.capacity()
            + tool_set_bytes(tools);
        self.prompts.put(key, Arc::clone(rendered), bytes);
    }

    /// Two conversations with different tools may have one history. Each keeps its own link.
    pub(super) fn keep_link(&self, key: Key, mut link: Link) {
        if let Some(old) = self.links.get(key) {
            let tools = old.setup.offered_digest();
            if tools == link.setup.offered_digest() {
                link.is_shared = old.is_shared || old.owner != link.owner;
            } else {
                self.put_link(key.then(tools), old);
            }
        }
        self.put_link(key, link);
    }

    /// The link of a conversation that `offered` these tools, or else the latest.
    pub(super) fn link(&self, key: Key, offered: &ToolSet) -> Option<Link> {
        let latest = self.links.get(key);
        if latest.as_ref().is_some_and(|link| link.setup.offers(offered)) {
            return latest;
        }
        latest.map(|latest| self.links.get(key.then(offered.digest().0)).unwrap_or(latest))
    }

    /// A setup is counted for each link, though most share theirs.
    fn put_link(&self, key: Key, link: Link) {
        let tokens = link.generated.as_ref().map_or(0, |generated| generated.tokens.len());
        let bytes = link.setup.bytes + 4 * tokens;
        self.links.put(key, link, bytes);
    }

    /// One copy of a list of tools serves every conversation of the tenant that has it.
    pub(super) fn share_tools(&self, key: Key, tools: Vec<Tool>) -> Arc<[Tool]> {
        self.tools.get(key).unwrap_or_else(|| {
            let size = |tool: &Tool| {
                let schema_bytes = limits::measure(&tool.schema, limits::MAX_DEPTH).unwrap_or(0);
                size_of::<Tool>() + tool.description.len() + SCHEMA_GROWTH * schema_bytes
            };
            let bytes = tools.iter().map(size).sum();
            let tools: Arc<[Tool]> = tools.into();
            self.tools.put(key, Arc::clone(&tools), bytes);
            tools
        })
    }
}
