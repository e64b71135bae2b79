//! A session's system prompt, from the sections that its client declares.
//!
//! It is fixed at first use. After that only a volatile section can change, and the model learns of
//! that at the tail.

use std::collections::{BTreeMap, HashSet};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use serde::{Deserialize, Serialize};

use super::Notice;
use crate::{Day, Section};

const MOST_PLACEHOLDERS: usize = 256;
/// The longest path.
const LONGEST_VALUE: usize = 4096;
const GROWTH_BYTES: usize = 4096;

/// A section as a client declares it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeclaredSection {
    /// Unique among the sections in use.
    pub name: String,
    /// What it says.
    pub text: String,
    /// How often it changes.
    pub lifetime: Lifetime,
    /// Who it is from.
    pub source: Source,
    /// Values in `text` that differ between users, for the model to see by name.
    pub placeholders: Vec<Placeholder>,
    /// How finely `$DATE` in `text` is filled in. With `None` it is left as it is.
    pub date: Option<DateStyle>,
}

/// How often a section changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    /// Never: it is the same in every session.
    Static,
    /// It may differ between sessions.
    #[default]
    Session,
    /// It may change between turns.
    Volatile {
        /// Why it must. Every change costs tokens, so the client has to say.
        reason: String,
    },
}

/// Who a section is from, weakest first. The strongest source present replaces the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    /// Replaces nothing, and follows whichever source wins.
    Append,
    /// The agent's built-in prompt.
    #[default]
    Default,
    /// The user's own prompt.
    Custom,
    /// The definition of a subagent.
    Agent,
    /// An agent that directs others.
    Coordinator,
    /// Above all of those.
    Override,
}

/// A name that the model sees in place of a value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placeholder {
    /// What the model sees, such as `$TMPDIR`.
    pub name: String,
    /// The text that it replaces, such as `/tmp/agent-1001`.
    pub value: String,
}

/// How much of the date a section shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DateStyle {
    /// 2027-01-03.
    Day,
    /// 2027-01.
    Month,
    /// 2027.
    Year,
}

/// Why declared sections are refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SectionError {
    /// It could not be named in a report or a notice.
    #[error("a section has no name")]
    Unnamed,
    /// A later change could mean either.
    #[error("two sections are named {0:?}")]
    Duplicate(String),
    /// See [`Lifetime::Volatile`].
    #[error("section {0:?} is volatile, and must give a reason")]
    NoReason(String),
    /// An empty value is found everywhere, and a long name could multiply the text.
    #[error("section {0:?} needs a value, and a name of 1 to 64 bytes, for each placeholder")]
    Placeholder(String),
    /// Their search takes memory, and so does the text that they make.
    #[error(
        "section {0:?} may have {MOST_PLACEHOLDERS} placeholders, with values of {LONGEST_VALUE} \
         bytes, which add to its text at most its length and {GROWTH_BYTES} bytes"
    )]
    Placeholders(String),
}

/// The system prompt that a session began with, and what its volatile sections say now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sections {
    system: Vec<Section>,
    source: Source,
    /// The text of each volatile section, and `None` for each fixed one.
    current: BTreeMap<String, Option<String>>,
}

impl Sections {
    /// Picks the winning source, and orders its sections: static, session, volatile.
    pub fn fix(declared: &[DeclaredSection], today: Day) -> Result<Self, SectionError> {
        let source = declared.iter().map(|section| section.source).max().unwrap_or_default();
        let mut chosen = in_use(declared, source)?;
        chosen.sort_by_key(|section| {
            (
                section.source == Source::Append,
                section.lifetime != Lifetime::Static,
                section.is_volatile(),
            )
        });
        let mut sections = Self { source, ..Self::default() };
        let mut is_static = true;
        for section in chosen {
            let (name, text) = (section.name.clone(), section.filled(today)?);
            sections.current.insert(name.clone(), section.is_volatile().then(|| text.clone()));
            is_static &= section.lifetime == Lifetime::Static;
            sections.system.push(Section { name, text, is_static });
        }
        Ok(sections)
    }

    /// The system prompt, and apart from it the little that updates need.
    pub fn split(mut self) -> (Vec<Section>, Self) {
        (std::mem::take(&mut self.system), self)
    }

    /// Takes a later turn's sections, and returns a notice for each volatile one that is new or
    /// says something else. Fixed sections keep their text, and so do those that are left out.
    pub fn update(
        &mut self,
        declared: &[DeclaredSection],
        today: Day,
    ) -> Result<Vec<Notice>, SectionError> {
        let mut changes = Vec::new();
        for section in in_use(declared, self.source)? {
            let text = section.filled(today)?;
            let has_changed = match self.current.get(&section.name) {
                Some(current) => current.as_ref().is_some_and(|current| *current != text),
                None => section.is_volatile() && !text.is_empty(),
            };
            changes.extend(has_changed.then(|| (section.name.clone(), text)));
        }
        self.current.extend(changes.iter().map(|(name, text)| (name.clone(), Some(text.clone()))));
        Ok(changes.into_iter().map(|(name, text)| Notice::Section { name, text }).collect())
    }
}

fn in_use(
    declared: &[DeclaredSection],
    winner: Source,
) -> Result<Vec<&DeclaredSection>, SectionError> {
    let is_used = |section: &&DeclaredSection| [winner, Source::Append].contains(&section.source);
    let mut names = HashSet::new();
    let check = |section: &'_ DeclaredSection| match &section.lifetime {
        _ if section.name.is_empty() => Err(SectionError::Unnamed),
        _ if !names.insert(section.name.clone()) => {
            Err(SectionError::Duplicate(section.name.clone()))
        }
        Lifetime::Volatile { reason } if reason.trim().is_empty() => {
            Err(SectionError::NoReason(section.name.clone()))
        }
        _ => Ok(()),
    };
    declared.iter().filter(is_used).try_for_each(check)?;
    Ok(declared.iter().filter(is_used).collect())
}

impl DeclaredSection {
    const LONGEST_PLACEHOLDER: usize = 64;

    fn is_volatile(&self) -> bool {
        matches!(self.lifetime, Lifetime::Volatile { .. })
    }

    /// The text, with placeholders for their values and the date for `$DATE`, in one pass.
    fn filled(&self, today: Day) -> Result<String, SectionError> {
        let refusal = || SectionError::Placeholder(self.name.clone());
        let too_much = || SectionError::Placeholders(self.name.clone());
        let is_long = |placeholder: &Placeholder| placeholder.value.len() > LONGEST_VALUE;
        if self.placeholders.len() > MOST_PLACEHOLDERS || self.placeholders.iter().any(is_long) {
            return Err(too_much());
        }
        let mut swaps = Vec::new();
        for Placeholder { name, value } in &self.placeholders {
            if value.is_empty() || !(1..=Self::LONGEST_PLACEHOLDER).contains(&name.len()) {
                return Err(refusal());
            }
            swaps.push((value.as_str(), name.clone()));
        }
        swaps.extend(self.date.map(|style| ("$DATE", style.show(today))));
        if swaps.is_empty() {
            return Ok(self.text.clone());
        }
        let (values, names): (Vec<_>, Vec<_>) = swaps.into_iter().unzip();
        // The faster kind takes up to a kilobyte for each byte of a value.
        let finder = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .match_kind(MatchKind::LeftmostLongest)
            .build(values)
            .map_err(|_| refusal())?;
        let (mut text, most_bytes) = (String::new(), 2 * self.text.len() + GROWTH_BYTES);
        finder.replace_all_with(&self.text, &mut text, |found, _, text| {
            text.push_str(&names[found.pattern()]);
            text.len() <= most_bytes
        });
        if text.len() > most_bytes { Err(too_much()) } else { Ok(text) }
    }
}

impl DateStyle {
    fn show(self, day: Day) -> String {
        match self {
            Self::Day => day.to_string(),
            Self::Month => format!("{:04}-{:02}", day.year, day.month),
            Self::Year => format!("{:04}", day.year),
        }
    }
}
