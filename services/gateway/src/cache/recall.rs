//! A request to its prompt, rendering only what the memory does not hold.
//!
//! An HTTP history is found by its content alone: each prefix of it has a key, and the deepest key
//! that is known wins. So rewinds, forks and side requests need no case of their own.

use std::{cell::LazyCell, sync::Arc};

use hearth_context::{
    Conversation, Day, Digest, Message, Prompt, RenderError, Renderer, Role, Tool,
    topology::{ToolSet, order_results},
};

use super::{
    BlockIds, Memory, ResponseId, Tokens,
    memory::{Link, Rendered},
    setup::{Offer, Setup},
    shelf::Key,
};
use crate::{auth::TenantName, error::Error, routing::Affinity, turn::Input};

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
    /// Those that can be called, as far as the conversation says.
    pub tools: Arc<[Tool]>,
    /// Those that are in the prefix. `None` if the request did not hold it.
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
    /// Of the last reply in it.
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
        is_stored: bool,
    ) -> Result<Self, Error> {
        let search = Search { memory, renderer, root: Key::root(tenant) };
        if let Input::Whole(conversation) = &mut input {
            order_results(&mut conversation.messages);
        }
        let recall = match input {
            Input::Continued { earlier, .. } => Ok(*earlier.0),
            Input::Whole(conversation) if is_stored => search.stored(tenant, conversation),
            Input::Whole(conversation) => search.by_content(tenant, conversation),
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
    /// A refusal is left for the whole conversation to confirm.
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

    fn stored(&self, tenant: &TenantName, given: Conversation) -> Result<Recall, RenderError> {
        let built = (Arc::new(self.render(&given)?), None);
        let recall = describe(tenant, &given, built, true);
        let tools = self.memory.share_tools(self.tools_key(&given.tools), given.tools);
        Ok(Recall { first_tools: Some(Arc::clone(&tools)), tools, ..recall })
    }

    fn by_content(
        &self,
        tenant: &TenantName,
        mut given: Conversation,
    ) -> Result<Recall, RenderError> {
        let newest = given.messages.len().checked_sub(1).ok_or(RenderError::Empty)?;
        let digests: Vec<_> = given.messages.iter().map(Message::digest).collect();
        let keys = self.history_keys(&given, &digests);
        let replies: Vec<_> =
            (1..=newest).filter(|&index| given.messages[index].role == Role::Assistant).collect();
        let link = self.splice(&mut given.messages, &keys, &replies, &given.tools);

        let tools_key = self.tools_key(&given.tools);
        let tools = self.memory.share_tools(tools_key, std::mem::take(&mut given.tools));
        let today = self.renderer.uses_date().then(Day::today);
        let offer = Offer { tools: &tools, tools_key, today, thinking: given.latches.thinking };
        let inherited = link.as_ref().map(|(_, link)| &link.setup).and_then(|setup| {
            let first_tools = self.memory.tools.get(setup.first_tools)?;
            setup.serves(&offer).then(|| (Arc::clone(setup), first_tools))
        });
        let (before, first_tools) =
            inherited.unwrap_or_else(|| (Arc::new(Setup::new(&offer)), Arc::clone(&tools)));
        let setup = before.follow(&offer, newest);
        setup.announce(&mut given.messages);
        given.latches = setup.latches;

        let known = match self.memory.prompts.get(setup.prompt_key(keys[newest])) {
            Some(same) => Some((same, None)),
            None => {
                self.extend_known(&given.messages, &replies, |at| before.prompt_key(keys[at]))?
            }
        };
        let is_new = known.is_none();
        let built = match known {
            Some(built) => built,
            None => {
                given.tools = first_tools.to_vec();
                let last_reply = replies.last().map(|&at| (at, before.prompt_key(keys[at - 1])));
                self.render_in_two(&mut given, last_reply)?
            }
        };
        let found = Found {
            history_key: keys[newest],
            setup,
            is_next: link.as_ref().is_some_and(|(index, _)| Some(index) == replies.last()),
            reply_digest: replies.last().map(|&index| digests[index]),
        };
        Ok(Recall {
            parent: link.map(|(_, link)| link.id),
            found: Some(found),
            tools,
            first_tools: Some(first_tools),
            ..describe(tenant, &given, built, is_new)
        })
    }

    /// The key of the history up to each message.
    fn history_keys(&self, given: &Conversation, digests: &[Digest]) -> Vec<Key> {
        let sections = given.system.iter();
        let system = sections.fold(self.root, |key, section| {
            key.then(section.digest().0).then(section.is_static.into())
        });
        let keys = digests.iter().zip(&given.messages).scan(system, |key, (digest, message)| {
            *key = key.then(digest.0);
            // The client's own changes of tools, which a message's digest leaves out.
            for notice in &message.notices {
                *key = key.then_text(&format!("{notice:?}"));
            }
            Some(*key)
        });
        keys.collect()
    }

    /// Lists with one key stand in for each other in grammars too. So it also covers which tools
    /// are strict, and the order of their keys, in which the model must write them.
    fn tools_key(&self, tools: &[Tool]) -> Key {
        let digest = |tool: &Tool| match tool.strict {
            true => self.root.then(tool.digest().0).then_text(&tool.schema.to_string()).digest(),
            false => tool.digest().0,
        };
        let mut digests: Vec<_> = tools.iter().map(digest).collect();
        digests.sort_unstable();
        digests.into_iter().fold(self.root, Key::then)
    }

    /// Gives each reply the ids that the model wrote. Returns the last reply whose turn is known.
    fn splice(
        &self,
        messages: &mut [Message],
        keys: &[Key],
        replies: &[usize],
        tools: &[Tool],
    ) -> Option<(usize, Link)> {
        let offered = LazyCell::new(|| ToolSet::new(tools));
        let mut last = None;
        for &index in replies {
            let links = &self.memory.links;
            // The client may have changed the reply. With other tools too, it is more likely another
            // conversation that opens alike, and must not be shown this one's tools.
            let edited = || links.get(keys[index - 1]).filter(|link| link.setup.offers(&offered));
            if let Some(mut link) = links.get(keys[index]).or_else(edited) {
                messages[index].generated = link.generated.take();
                last = Some((index, link));
            }
        }
        last
    }

    /// Builds on the longest earlier prompt of this history that is still here.
    fn extend_known(
        &self,
        messages: &[Message],
        replies: &[usize],
        key_at: impl Fn(usize) -> Key,
    ) -> Result<Option<Built>, RenderError> {
        let mut replies = replies.iter().rev();
        match replies.find_map(|&at| Some((at, self.memory.prompts.get(key_at(at - 1))?))) {
            Some((at, base)) => self.extend(base, &messages[at..]),
            None => Ok(None),
        }
    }

    /// Keeps the prompt before the last reply too, for a client that now tries other messages there.
    fn render_in_two(
        &self,
        given: &mut Conversation,
        last_reply: Option<(usize, Key)>,
    ) -> Result<Built, RenderError> {
        if let Some((at, key)) = last_reply.filter(|_| self.renderer.is_incremental()) {
            let rest = given.messages.split_off(at);
            let base =
                self.render(given).map(|base| Arc::new(Rendered { is_revisited: true, ..base }));
            given.messages.extend(rest);
            if let Ok(base) = base
                && let Some(built) = self.extend(Arc::clone(&base), &given.messages[at..])?
            {
                self.memory.keep_prompt(key, &base);
                return Ok(built);
            }
        }
        Ok((Arc::new(self.render(given)?), None))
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
