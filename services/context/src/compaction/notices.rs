//! Carries announcements across a cut.
//!
//! When messages are dropped, what they announced may still hold: the tools, the volatile sections,
//! the date and the list of agents. Those are announced again. The list of skills and other
//! attachments are not.

use std::collections::BTreeMap;

use super::View;
use crate::Tool;
use crate::topology::Notice;

/// At most one notice for each thing, however long the session, and none that a kept message outdates.
pub(super) fn standing(view: &View, until: usize) -> Vec<Notice> {
    let dropped = (view.start()..until).map(|index| &view.item(index).message);
    let announced =
        std::iter::once(&view.recap.message).chain(dropped).flat_map(|message| &message.notices);

    let mut tools: BTreeMap<&str, Option<&Tool>> = BTreeMap::new();
    let mut latest = BTreeMap::new();
    for notice in announced {
        if let Notice::Tools { added, changed, removed, .. } = notice {
            tools.extend(added.iter().chain(changed).map(|tool| (&*tool.name, Some(tool))));
            tools.extend(removed.iter().map(|name| (name.as_str(), None)));
        }
        latest.extend(subject(notice).map(|subject| (subject, notice)));
    }
    let kept = (until..view.len()).flat_map(|index| &view.item(index).message.notices);
    for subject in kept.filter_map(subject) {
        latest.remove(&subject);
    }
    let tools = net_change(&view.opening.conversation.tools, tools);
    tools.into_iter().chain(latest.into_values().cloned()).collect()
}

/// What a notice says anew, in place of any earlier one.
fn subject(notice: &Notice) -> Option<(&str, &str)> {
    match notice {
        Notice::Attachment { name, .. } if name == "agents" => Some(("agents", "")),
        Notice::Section { name, .. } => Some(("section", name)),
        Notice::Date(_) => Some(("date", "")),
        Notice::Tools { .. } | Notice::Attachment { .. } => None,
    }
}

fn net_change(first: &[Tool], now: BTreeMap<&str, Option<&Tool>>) -> Option<Notice> {
    let (mut added, mut changed, mut removed) = (Vec::new(), Vec::new(), Vec::new());
    for (name, tool) in now {
        match (first.iter().find(|tool| tool.name == name), tool) {
            (None, Some(tool)) => added.push(tool.clone()),
            (Some(before), Some(tool)) if before != tool => changed.push(tool.clone()),
            (Some(_), None) => removed.push(name.to_owned()),
            _ => {}
        }
    }
    let has_changed = !(added.is_empty() && changed.is_empty() && removed.is_empty());
    has_changed.then_some(Notice::Tools { added, changed, removed, are_first: first.is_empty() })
}
