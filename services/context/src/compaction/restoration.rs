//! What comes back after a cut: the files last worked on, and the skills that were invoked.
//!
//! A skill's text is in the history. Only the client has the files, so a recap lists their paths.

use std::collections::HashSet;

use super::preview::preview;
use super::{Compactor, ResultState, View};
use crate::topology::Notice;
use crate::{Part, ToolCall};

const MAX_FILES: usize = 5;
const FILE_TOKENS: usize = 5000;
const ALL_FILES_TOKENS: usize = 50_000;
const SKILL_TOKENS: usize = 5000;
const ALL_SKILLS_TOKENS: usize = 25_000;
const MAX_NAME_BYTES: usize = 256;

/// The arguments in which agents' tools name a file, and a skill.
const FILE_ARGUMENTS: [&str; 5] = ["file_path", "filePath", "path", "filename", "file"];
const SKILL_ARGUMENTS: [&str; 3] = ["skill", "name", "command"];
/// Agents put these, and their plans, in the prompt themselves.
const MEMORY_FILES: [&str; 5] =
    ["agents.md", "claude.md", "claude.local.md", "memory.md", "plan.md"];

impl Compactor<'_> {
    /// Fresh copies of files, as paths and texts, for the message that follows a cut.
    pub fn restore(&self, files: &[(String, String)]) -> Vec<Notice> {
        let mut room_tokens = self.limits.scaled(ALL_FILES_TOKENS);
        let mut notices = Vec::new();
        for (path, text) in files.iter().take(MAX_FILES) {
            let most_tokens = self.limits.scaled(FILE_TOKENS).min(room_tokens);
            let text = self
                .meter
                .cut_with(text, most_tokens, |most| preview(text, path, most, usize::MAX));
            room_tokens -= self.meter.text(&text);
            notices.push(Notice::Attachment { name: path.clone(), text: text.into_owned() });
        }
        notices
    }

    /// The files that calls named before `until` and not after it, followed by the `earlier` ones.
    pub(super) fn recent_files(
        &self,
        view: &View,
        until: usize,
        earlier: Vec<String>,
    ) -> Vec<String> {
        let results = view.results().into_iter().filter(|shown| shown.result.is_error);
        let failed: HashSet<_> = results.filter_map(|shown| Some(shown.call?.0)).collect();
        let named = view.parts().rev().filter_map(|(at, part)| match part {
            Part::Call(call) if !failed.contains(&at) => {
                Some((at.message < until, argument(call, &FILE_ARGUMENTS)?))
            }
            _ => None,
        });
        let mut seen = HashSet::new();
        (named.chain(earlier.iter().map(|path| (true, path.as_str()))))
            .filter(|(is_dropped, path)| seen.insert(*path) && *is_dropped && is_restored(path))
            .map(|(_, path)| path.to_owned())
            .take(MAX_FILES)
            .collect()
    }

    /// As `recent_files`, but for skills. Each comes with the head and tail of its text.
    pub(super) fn invoked_skills(
        &self,
        view: &View,
        until: usize,
        earlier: Vec<(String, String)>,
    ) -> Vec<(String, String)> {
        let invoked = view.results().into_iter().rev().filter_map(|shown| {
            let is_whole = !shown.result.is_error && shown.state != ResultState::Cleared;
            let name = skill_of(shown.call?.1).filter(|_| is_whole)?;
            Some((shown.part.message < until, name, shown.result.text.as_str()))
        });
        let earlier = earlier.iter().map(|(name, text)| (true, name.as_str(), text.as_str()));
        let (mut skills, mut seen) = (Vec::new(), HashSet::new());
        let mut room_tokens = self.limits.scaled(ALL_SKILLS_TOKENS);
        for (is_dropped, name, text) in invoked.chain(earlier) {
            if seen.insert(name) && is_dropped {
                let text = self.meter.cut(text, self.limits.scaled(SKILL_TOKENS));
                let tokens = self.meter.text(name) + self.meter.text(&text);
                let Some(left) = room_tokens.checked_sub(tokens) else { break };
                room_tokens = left;
                skills.push((name.to_owned(), text.into_owned()));
            }
        }
        skills
    }
}

/// The skill that `call` invokes.
pub(super) fn skill_of(call: &ToolCall) -> Option<&str> {
    argument(call, &SKILL_ARGUMENTS).filter(|_| call.name.eq_ignore_ascii_case("skill"))
}

fn argument<'a>(call: &'a ToolCall, names: &[&str]) -> Option<&'a str> {
    let text = names.iter().find_map(|name| call.arguments.get(name)?.as_str());
    text.filter(|text| (1..=MAX_NAME_BYTES).contains(&text.len()))
}

fn is_restored(path: &str) -> bool {
    let path = path.to_lowercase();
    let mut names = path.rsplit(['/', '\\']);
    let file = names.next().unwrap_or_default();
    let is_plan = file.ends_with(".md") && names.next() == Some("plans");
    !(is_plan || MEMORY_FILES.contains(&file) || ["", ".", ".."].contains(&file))
}
