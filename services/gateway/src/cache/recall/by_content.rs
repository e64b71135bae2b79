//! Finds an HTTP history in the memory by its content alone.
//!
//! Each prefix of the history has a key, and the deepest key that is known wins. So rewinds, forks
//! and side requests need no case of their own.

use std::sync::Arc;

use hearth_context::{
    Conversation, Day, Digest, Message, RenderError, Role, Tool, topology::ToolSet,
};

use super::{Built, Found, Recall, Search, describe};
use crate::{
    auth::TenantName,
    cache::{
        Key,
        memory::{Link, Rendered},
        setup::{Offer, Setup},
    },
};

/// A history's prompt under one setup.
struct Started {
    setup: Arc<Setup>,
    first_tools: Arc<[Tool]>,
    built: Built,
    /// It builds on no earlier prompt.
    is_new: bool,
}

impl Search<'_> {
    /// Recalls a whole history that a client has sent again. `hint` is its session header.
    pub(super) fn by_content(
        &self,
        tenant: &TenantName,
        mut given: Conversation,
        hint: Option<&str>,
        window_tokens: usize,
    ) -> Result<Recall, RenderError> {
        let newest = given.messages.len().checked_sub(1).ok_or(RenderError::Empty)?;
        let digests: Vec<_> = given.messages.iter().map(Message::digest).collect();
        let keys = self.history_keys(&given, &digests);
        let replies: Vec<_> =
            (1..=newest).filter(|&index| given.messages[index].role == Role::Assistant).collect();
        let tool_set = &ToolSet::new(&given.tools);
        let link = self.splice(&mut given.messages, &keys, &replies, tool_set, hint);

        let tools_key = self.tools_key(&given.tools, tool_set);
        let tools = self.memory.share_tools(tools_key, std::mem::take(&mut given.tools));
        let today = self.renderer.uses_date().then(Day::today);
        let thinking = given.latches.thinking;
        let offer = Offer { tools: &tools, tool_set, tools_key, today, thinking };
        let inherited = link.as_ref().map(|(_, link)| &link.setup).and_then(|setup| {
            let first_tools = self.memory.tools.get(setup.first_tools)?;
            setup.serves(&offer).then(|| (Arc::clone(setup), first_tools))
        });
        let mut start = |(before, first_tools): (Arc<Setup>, Arc<[Tool]>)| {
            let setup = before.follow(&offer, newest);
            setup.announce(&mut given.messages);
            given.latches = setup.latches;
            let key_at = |at: usize| match at == newest {
                true => setup.prompt_key(keys[at]),
                false => before.prompt_key(keys[at]),
            };
            let (built, is_new) = self.build(&mut given, &first_tools, &replies, key_at)?;
            setup.withdraw(&mut given.messages);
            Ok::<_, RenderError>(Started { setup, first_tools, built, is_new })
        };
        // Tools that were announced and then removed must not fill the window.
        let fits = |Started { setup, built: (rendered, _), .. }: &Started| {
            !setup.has_notices() || rendered.prompt.tokens.len() < window_tokens
        };
        let Started { setup, first_tools, built, is_new } =
            match inherited.map(&mut start).transpose()?.filter(fits) {
                Some(started) => started,
                None => start((Arc::new(Setup::new(&offer)), Arc::clone(&tools)))?,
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

    /// Also returns whether it had to render all. `key_at` names the prompt that ends with a message.
    fn build(
        &self,
        given: &mut Conversation,
        first_tools: &[Tool],
        replies: &[usize],
        key_at: impl Fn(usize) -> Key,
    ) -> Result<(Built, bool), RenderError> {
        if let Some(same) = self.memory.prompts.get(key_at(given.messages.len() - 1)) {
            return Ok(((same, None), false));
        }
        if let Some(built) = self.extend_known(&given.messages, replies, &key_at)? {
            return Ok((built, false));
        }
        given.tools = first_tools.to_vec();
        let last_reply = replies.last().map(|&at| (at, key_at(at - 1)));
        Ok((self.render_in_two(given, last_reply)?, true))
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

    /// Gives each reply the ids that the model wrote. Returns the last reply whose turn is known.
    fn splice(
        &self,
        messages: &mut [Message],
        keys: &[Key],
        replies: &[usize],
        offered: &ToolSet,
        hint: Option<&str>,
    ) -> Option<(usize, Link)> {
        // With other tools, a history that opens alike may be another conversation, which must not be
        // shown this one's. It is taken for one if it has another name, or has changed the reply.
        let has_same_tools = |link: &Link| link.setup.offers(offered);
        let has_other_name = |link: &Link| {
            hint.filter(|_| !link.is_shared).is_some_and(|hint| {
                self.memory.turn(self.root, link.id).is_some_and(|turn| *turn.session != *hint)
            })
        };
        let mut last = None;
        for &index in replies {
            let echoed = self.memory.link(keys[index], offered);
            let echoed = echoed.filter(|link| has_same_tools(link) || !has_other_name(link));
            let edited = || self.memory.link(keys[index - 1], offered).filter(has_same_tools);
            if let Some(mut link) = echoed.or_else(edited) {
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
}
