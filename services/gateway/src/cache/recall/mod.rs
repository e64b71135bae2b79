//! Turns a request into its prompt, rendering only what the memory does not hold.
//!
//! A stored session names its last turn. An HTTP history has no name, and is found `by_content`.

mod by_content;

use std::sync::Arc;

use hearth_context::{
    Conversation, Digest, Message, Prompt, RenderError, Renderer, Role, Tool,
    topology::{ToolSet, order_results},
};

use super::{
    BlockIds, Memory, ResponseId, SessionName, Tokens, memory::Rendered, setup::Setup, shelf::Key,
};
use crate::{auth::TenantName, error::Error, routing::Affinity, store::to_json, turn::Input};

/// A prompt, and what the memory had to do with it.
pub struct Recall {
    pub(super) rendered: Arc<Rendered>,
    /// The prompt that it was built on, and how many of that one's tokens it has kept.
    pub(super) base: Option<(Arc<Rendered>, usize)>,
    /// The turn whose reply is the last in its history, or else the latest before that.
    pub(super) parent: Option<ResponseId>,
    /// `None` for a stored session.
    pub(super) found: Option<Found>,
    pub(super) section_names: Arc<[String]>,
    /// What may keep the prefix from being shared. It is looked for only in a new prefix.
    pub(super) advice: Vec<String>,
    /// The tools that can be called, as far as the conversation says.
    pub tools: Arc<[Tool]>,
    /// The tools that are in the prefix. `None` if the request did not hold the prefix.
    pub first_tools: Option<Arc<[Tool]>>,
    pub affinity: Affinity,
    /// The model has answered before.
    pub continuing: bool,
}

/// Where an HTTP history is in the memory.
pub(super) struct Found {
    pub history_key: Key,
    pub setup: Arc<Setup>,
    /// The parent is the very last turn of the history.
    pub is_next: bool,
    /// The digest of the history's last reply.
    pub reply_digest: Option<Digest>,
}

/// A stored session's last prompt, extended by its reply and by new messages.
pub struct Earlier(Box<Recall>);

impl Earlier {
    pub fn extend(
        memory: &Memory,
        renderer: &Renderer,
        tenant: &TenantName,
        id: ResponseId,
        messages: &[Message],
    ) -> Option<Self> {
        let search = Search { memory, renderer, root: Key::root(tenant) };
        search.continued(id, messages).map(Box::new).map(Self)
    }
}

impl Recall {
    pub fn new(
        memory: &Memory,
        renderer: &Renderer,
        tenant: &TenantName,
        mut input: Input,
        session: Option<&SessionName>,
        window_tokens: usize,
    ) -> Result<Self, Error> {
        let search = Search { memory, renderer, root: Key::root(tenant) };
        if let Input::Whole(conversation) = &mut input {
            order_results(&mut conversation.messages);
        }
        let recall = match (input, session) {
            (Input::Continued { earlier, .. }, _) => Ok(*earlier.0),
            (Input::Whole(given), Some(SessionName::Owned(_))) => search.stored(tenant, given),
            (Input::Whole(given), hint) => {
                search.by_content(tenant, given, hint.map(SessionName::as_str), window_tokens)
            }
        };
        recall.map_err(|error| Error::Invalid(error.to_string()))
    }

    pub fn prompt(&self) -> &Prompt {
        &self.rendered.prompt
    }

    pub fn tokens(&self) -> Tokens {
        Tokens { rendered: Arc::clone(&self.rendered), added: Vec::new() }
    }

    /// The block ids that need not be derived again.
    pub fn known_blocks(&self) -> Option<Arc<BlockIds>> {
        self.rendered.blocks.get().cloned().or_else(|| {
            let (base, kept_tokens) = self.base.as_ref()?;
            Some(Arc::new(base.blocks.get()?.within(*kept_tokens, self.prompt().tokens.len())))
        })
    }
}

struct Search<'a> {
    memory: &'a Memory,
    renderer: &'a Renderer,
    root: Key,
}

/// A prompt and its [`Recall::base`].
type Built = (Arc<Rendered>, Option<(Arc<Rendered>, usize)>);

impl Search<'_> {
    /// Extends the prompt of turn `id`. It is `None` if that is forgotten or the template refuses the
    /// new messages, and the caller then renders the whole conversation.
    fn continued(&self, id: ResponseId, messages: &[Message]) -> Option<Recall> {
        let turn = self.memory.turn(self.root, id)?;
        let base = self.memory.prompts.get(turn.prompt_key)?;
        let mut messages = [std::slice::from_ref(turn.reply.get()?), messages].concat();
        order_results(&mut messages);
        let (rendered, base) = self.extend(base, &messages).ok()??;
        Some(Recall {
            rendered,
            base,
            parent: Some(id),
            found: None,
            section_names: Arc::clone(&turn.outline.section_names),
            advice: Vec::new(),
            tools: Arc::default(),
            first_tools: None,
            affinity: turn.affinity,
            continuing: true,
        })
    }

    /// Renders a stored session's whole conversation.
    fn stored(&self, tenant: &TenantName, given: Conversation) -> Result<Recall, RenderError> {
        let built = (Arc::new(self.render(&given)?), None);
        let recall = describe(tenant, &given, built, true);
        let tools_key = self.tools_key(&given.tools, &recall.prompt().tools);
        let tools = self.memory.share_tools(tools_key, given.tools);
        Ok(Recall { first_tools: Some(Arc::clone(&tools)), tools, ..recall })
    }

    /// Lists with one key stand in for each other in grammars too. So it also covers which tools
    /// are strict, and the order of their keys, in which the model must write them.
    fn tools_key(&self, tools: &[Tool], set: &ToolSet) -> Key {
        let mut strict: Vec<_> = tools.iter().filter(|tool| tool.strict).collect();
        strict.sort_unstable_by_key(|tool| &tool.name);
        strict.into_iter().fold(self.root.then(set.digest().0), |key, tool| {
            key.then_text(&tool.name).then_text(&to_json(&tool.schema))
        })
    }

    fn render(&self, conversation: &Conversation) -> Result<Rendered, RenderError> {
        let mut prompt = self.renderer.render(conversation)?;
        prompt.tokens.shrink_to_fit();
        Ok(prompt.into())
    }

    fn extend(&self, base: Arc<Rendered>, new: &[Message]) -> Result<Option<Built>, RenderError> {
        let Some(extension) = self.renderer.extend(&base.prompt.seam, new)? else {
            return Ok(None);
        };
        let (kept_tokens, prompt) = (extension.keep, base.prompt.extended(&extension));
        Ok(Some((Arc::new(prompt.into()), Some((base, kept_tokens)))))
    }
}

fn describe(tenant: &TenantName, given: &Conversation, built: Built, is_new: bool) -> Recall {
    let (rendered, base) = built;
    let first_reply = given.messages.iter().position(|message| message.role == Role::Assistant);
    let later_messages = given.messages.len() - first_reply.unwrap_or(given.messages.len());
    let spans = &rendered.prompt.spans;
    let opening = spans[..spans.len().saturating_sub(later_messages)].iter();
    Recall {
        affinity: Affinity::new(tenant.as_str(), opening.map(|span| span.digest)),
        rendered,
        base,
        parent: None,
        found: None,
        section_names: given.system.iter().map(|section| section.name.clone()).collect(),
        advice: if is_new { super::cause::advise(given) } else { Vec::new() },
        tools: Arc::default(),
        first_tools: None,
        continuing: first_reply.is_some(),
    }
}
