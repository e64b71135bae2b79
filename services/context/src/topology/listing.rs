//! Writes the lists of agents and skills. They change as plug-ins come and go, so they are attached
//! to a message and kept out of the prefix.

use super::Notice;

/// A skill list may take one part in this many of the window.
const WINDOW_PARTS: usize = 100;
const CHARACTERS_PER_TOKEN: usize = 4;
const LONGEST_DESCRIPTION: usize = 250;
/// A description cut shorter than this says no more than the name.
const SHORTEST_DESCRIPTION: usize = 20;

/// An agent or a skill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What it is invoked by.
    pub name: String,
    /// When to use it.
    pub description: String,
}

/// Every agent in full, by name. `None` if there is none.
pub fn agent_listing(agents: &[Entry]) -> Option<Notice> {
    attachment("agents", agents, usize::MAX)
}

/// Every skill, by name, in 1% of the window. Descriptions are shortened evenly to fit, and then
/// left out. Names always stay, since a skill that is not named cannot be used.
pub fn skill_listing(skills: &[Entry], window_tokens: usize) -> Option<Notice> {
    let budget = window_tokens * CHARACTERS_PER_TOKEN / WINDOW_PARTS;
    let limits: Vec<usize> = (SHORTEST_DESCRIPTION..=LONGEST_DESCRIPTION).collect();
    let fitting = limits.partition_point(|&limit| lines(skills, limit).chars().count() <= budget);
    attachment("skills", skills, limits[..fitting].last().copied().unwrap_or(0))
}

fn attachment(name: &str, entries: &[Entry], limit: usize) -> Option<Notice> {
    (!entries.is_empty())
        .then(|| Notice::Attachment { name: name.into(), text: lines(entries, limit) })
}

fn lines(entries: &[Entry], limit: usize) -> String {
    let mut entries: Vec<&Entry> = entries.iter().collect();
    entries.sort_by_key(|entry| &entry.name);
    let line = |entry: &Entry| match shortened(&entry.description, limit) {
        description if description.is_empty() => {
            format!("- {}", shortened(&entry.name, usize::MAX))
        }
        description => format!("- {}: {description}", shortened(&entry.name, usize::MAX)),
    };
    entries.into_iter().map(line).collect::<Vec<_>>().join("\n")
}

/// `text` on one line, in at most `limit` characters.
fn shortened(text: &str, limit: usize) -> String {
    let words = text.split_whitespace().flat_map(|word| [" ", word]).skip(1);
    let mut characters = words.flat_map(str::chars);
    let mut line: String = characters.by_ref().take(limit).collect();
    if characters.next().is_some() && line.pop().is_some() {
        line.push('…');
    }
    line
}
