//! Finds an HTTP history in the memory by its content alone.
//!
//! Each prefix of the history has a key, and the deepest key that is known wins. So rewinds, forks
//! and side requests need no case of their own.

use std::sync::Arc;

use hearth_context::{Conversation, Day, Digest, Message, RenderError, Role, topology::ToolSet};

use super::{Built, Found, Recall, Search, describe};
use crate::{
    auth::TenantName,
    cache::{
        Key,
        memory::{Link, Rendered},
        setup::{Offer, Setup},
    },
};

impl Search<'_> {
    /// Recalls a whole history that a client has sent again.
    pub(super) fn by_content(
        &self,
        tenant: &TenantName,
        mut given: Conversation,
    ) -> Result<Recall, RenderError> {
        let newest = given.messages.len().checked_sub(1).ok_or(RenderError::Empty)?;
        let digests: Vec<_> = given.messages.iter().map(Message::digest).collect();
        let keys = self.history_keys(&given, &digests);
        let replies: Vec<_> =
            (1..=newest).filter(|&index| given.messages[index].role == Role::Assistant).collect();
        let tool_set = &ToolSet::new(&given.tools);
        let link = self.splice(&mut given.messages, &keys, &replies, tool_set);

        let tools_key = self.tools_key(&given.tools, tool_set);
        let tools = self.memory.share_tools(tools_key, std::mem::take(&mut given.tools));
        let today = self.renderer.uses_date().then(Day::today);
        let thinking = given.latches.thinking;
        let offer = Offer { tools: &tools, tool_set, tools_key, today, thinking };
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

    /// Gives each reply the ids that the model wrote. Returns the last reply whose turn is known.
    fn splice(
        &self,
        messages: &mut [Message],
        keys: &[Key],
        replies: &[usize],
        offered: &ToolSet,
    ) -> Option<(usize, Link)> {
        let mut last = None;
        for &index in replies {
            let links = &self.memory.links;
            // The client may have changed the reply. With other tools too, it is more likely another
            // conversation that opens alike, and must not be shown this one's tools.
            let edited = || links.get(keys[index - 1]).filter(|link| link.setup.offers(offered));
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
}
