//! What a client says besides its messages: fixed when its session opens, and announced after that.
//!
//! Nothing here edits what an earlier turn was shown. Notices are stored with their turn, so a
//! history reads the same whatever the date or the window is by then.

use std::collections::HashSet;

use hearth_context::{
    Conversation, Day, Latches,
    topology::{
        DateStyle, DeclaredSection, Notice, SectionError, Sections, ToolSet, agent_listing,
        skill_listing,
    },
};
use hearth_proto::v1;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{bounds, history, offers::Offered, wire};
use crate::{
    error::Error,
    store::{Changes, Head, Offer, Opening, Store, Stored, from_json, to_json},
    turn::limits::{MAX_TOOLS, check_tools},
};

/// What `system_prompt` is called among the sections.
pub const SYSTEM_SECTION: &str = "system";

/// What the model has been told, as far as a later turn must know.
#[derive(Clone, Deserialize, Serialize)]
pub struct Told {
    /// The date in the prefix.
    pub first_day: Day,
    day: Day,
    /// A section has the date in full.
    shows_day: bool,
    /// The xxh3 of the last listing of agents, and of skills.
    listings: [u64; 2],
}

/// What one turn changes.
pub struct Update {
    pub told: Told,
    pub notices: Vec<Notice>,
    pub changes: Changes,
}

/// What an update depends on besides the session and the request.
pub struct Surroundings {
    pub today: Day,
    pub template_has_date: bool,
    pub window_tokens: usize,
}

impl Told {
    fn new(today: Day, shows_day: bool) -> Self {
        Self { first_day: today, day: today, shows_day, listings: [0; 2] }
    }

    pub fn read(head: &Head, today: Day) -> Result<Self, Error> {
        if head.told.is_empty() { Ok(Self::new(today, false)) } else { Ok(from_json(&head.told)?) }
    }
}

/// Checks a new session's request, and fixes its prefix.
pub fn open(
    request: v1::CreateSessionRequest,
    today: Day,
) -> Result<(Told, Opening, Changes), Error> {
    bounds::check_opening(&request)?;
    let v1::CreateSessionRequest { system_prompt, sections, tools, settings, .. } = request;
    let settings = settings.unwrap_or_default();
    wire::caching(&settings)?;
    let mut declared = declared(&sections)?;
    if !system_prompt.is_empty() {
        let (name, text) = (SYSTEM_SECTION.to_owned(), system_prompt.clone());
        declared.insert(0, DeclaredSection { name, text, ..DeclaredSection::default() });
    }
    let (system, sections) = Sections::fix(&declared, today).map_err(refused)?.split();
    let conversation = Conversation {
        system,
        tools: wire::tools(&tools)?,
        messages: Vec::new(),
        latches: Latches { day: Some(today), thinking: settings.thinking },
    };
    let opening = Opening { system_prompt, conversation: to_json(&conversation) };
    let offer = Offer { tools: conversation.tools, removed: Vec::new() };
    let offer = (!offer.tools.is_empty()).then_some(offer);
    let changes = Changes { offer, sections: Some(sections), ..Changes::default() };
    Ok((Told::new(today, shows_day(&declared)), opening, changes))
}

/// Fixes the prefix anew for a clear or a summary. With no `sections` the system prompt stays.
pub fn reopen(
    store: &Store,
    session: &mut Stored,
    sections: &[v1::Section],
    today: Day,
) -> Result<Changes, Error> {
    bounds::check_sections(sections)?;
    let before = Told::read(&session.head, today)?;
    if sections.is_empty() {
        // A date that a section shows is announced again.
        let first_day = if before.shows_day { before.first_day } else { today };
        session.head.told = to_json(&Told::new(first_day, before.shows_day));
        return Ok(Changes::default());
    }
    let declared = declared(sections)?;
    let (system, sections) = Sections::fix(&declared, today).map_err(refused)?.split();
    let conversation = to_json(&Conversation { system, ..history::opening(store, session)? });
    session.head.told = to_json(&Told::new(today, shows_day(&declared)));
    let reopening = Some(Opening { system_prompt: String::new(), conversation });
    Ok(Changes { sections: Some(sections), reopening, ..Changes::default() })
}

fn shows_day(declared: &[DeclaredSection]) -> bool {
    declared.iter().any(|section| section.date == Some(DateStyle::Day))
}

impl Update {
    /// `offered` becomes the tools of this turn.
    pub fn new(
        store: &Store,
        session: &Stored,
        request: &v1::SendTurnRequest,
        offered: &mut Offered,
        Surroundings { today, template_has_date, window_tokens }: Surroundings,
    ) -> Result<Self, Error> {
        let mut told = Told::read(&session.head, today)?;
        let (mut notices, mut changes) = (Vec::new(), Changes::default());
        if told.day != today && (told.shows_day || template_has_date) {
            told.day = today;
            notices.push(Notice::Date(today));
        }
        if !request.sections.is_empty() {
            let mut sections = store.sections(session)?.unwrap_or_default();
            let changed = sections.update(&declared(&request.sections)?, today).map_err(refused)?;
            changes.sections = (!changed.is_empty()).then_some(sections);
            notices.extend(changed);
        }
        if !request.add_tools.is_empty() || !request.remove_tools.is_empty() {
            let mut offer = store.offer(session)?.unwrap_or_default();
            notices.extend(change_tools(&mut offer, request)?);
            changes.offer = Some(offer.clone());
            *offered = offer.into();
        }
        let agents = agent_listing(&wire::entries(&request.agents));
        let skills = skill_listing(&wire::entries(&request.skills), window_tokens);
        for (listing, last) in [agents, skills].into_iter().zip(&mut told.listings) {
            let Some(listing) = listing else { continue };
            let digest = xxh3_64(to_json(&listing).as_bytes());
            notices.extend((std::mem::replace(last, digest) != digest).then_some(listing));
        }
        let attachment = |v1::Attachment { name, text }| Notice::Attachment { name, text };
        notices.extend(request.attachments.iter().cloned().map(attachment));
        Ok(Self { told, notices, changes })
    }
}

fn change_tools(offer: &mut Offer, request: &v1::SendTurnRequest) -> Result<Option<Notice>, Error> {
    let mut known = ToolSet::new(&offer.tools);
    for name in &request.remove_tools {
        let Some(index) = offer.tools.iter().position(|tool| tool.name == *name) else {
            return Err(Error::Invalid(format!("the session has no tool {name:?} to remove")));
        };
        offer.removed.push(offer.tools.remove(index).name);
    }
    let added = wire::tools(&request.add_tools)?;
    let names: HashSet<_> = added.iter().map(|tool| &tool.name).collect();
    offer.tools.retain(|tool| !names.contains(&tool.name));
    offer.removed.retain(|name| !names.contains(name));
    offer.removed.drain(..offer.removed.len().saturating_sub(MAX_TOOLS));
    offer.tools.extend(added);
    check_tools(&offer.tools)?;
    Ok(known.update(&offer.tools))
}

fn declared(sent: &[v1::Section]) -> Result<Vec<DeclaredSection>, Error> {
    sent.iter().map(wire::section).collect()
}

fn refused(error: SectionError) -> Error {
    Error::Invalid(error.to_string())
}
