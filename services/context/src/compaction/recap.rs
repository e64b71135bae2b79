//! The message that stands for everything before a cut.
//!
//! The model writes only its notes. The user's words are copied here, and no other text can pass
//! for them, because no element's body can spell a tag. So a recap can also be read back, and is all
//! that the next one needs of the history before it.

use std::collections::HashSet;
use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;

use super::reactive::LEAST_TEXT_TOKENS;
use super::wording::{self, PARTS, PARTS_BEFORE_USER_MESSAGES};
use super::{Compactor, View};
use crate::{Part, Role};

const USER_MESSAGES_TOKENS: usize = 20_000;
/// A message is dropped rather than cut shorter than this.
const LEAST_MESSAGE_TOKENS: usize = 64;

const TAGS: &str = "notes|user_message|omitted_user_messages|recent_files|tool_output";
static ELEMENT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = format!(r#"(?s)<({TAGS})(?: name="([^"\n]*)")?>\n(.*?)\n</(?:{TAGS})>"#);
    Regex::new(&pattern).expect("a valid pattern")
});
/// With the tags that the renderer writes as ordinary text.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = format!(r"(?i)<(\s*/?\s*(?:{TAGS}|system|tool_call|tool_response)\b)");
    Regex::new(&pattern).expect("a valid pattern")
});

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Recap {
    /// The model's note for each of [`PARTS`].
    pub notes: [String; PARTS.len()],
    /// Oldest first.
    user_messages: Vec<String>,
    /// How many there were between the first and the second.
    omitted: usize,
    /// Paths, most recent first.
    pub files: Vec<String>,
    /// Names and instructions, most recent first.
    pub skills: Vec<(String, String)>,
}

impl View {
    /// The recap, with all that the user has said since: the view, for a client that keeps only text.
    pub fn recap_to_date(&self) -> String {
        let mut recap = Recap::read(&self.recap.message.text());
        recap.user_messages.extend(user_messages(self, self.len()));
        recap.write()
    }
}

impl Recap {
    /// For the view up to `until`, with the last recap's notes.
    pub fn of(compactor: &Compactor, view: &View, until: usize, first_tokens: usize) -> Self {
        let mut recap = Self::read(&view.recap.message.text());
        recap.user_messages.extend(user_messages(view, until));
        recap.fit_user_messages(compactor, first_tokens);
        recap.files = compactor.recent_files(view, until, recap.files);
        recap.skills = compactor.invoked_skills(view, until, recap.skills);
        recap
    }

    /// Text that is no recap counts as a note.
    pub fn read(text: &str) -> Self {
        let mut recap = Self::default();
        if !text.starts_with(wording::RECAP) {
            recap.notes[0] = text.to_owned();
            return recap;
        }
        for element in ELEMENT.captures_iter(text) {
            let (name, body) = (element.get(2).map_or("", |name| name.as_str()), &element[3]);
            match &element[1] {
                "user_message" => recap.user_messages.push(body.to_owned()),
                "omitted_user_messages" => recap.omitted = body.parse().unwrap_or_default(),
                "recent_files" => recap.files = serde_json::from_str(body).unwrap_or_default(),
                "tool_output" => recap.skills.push((name.to_owned(), body.to_owned())),
                _ => {
                    let index = PARTS.iter().position(|part| part.name == name);
                    recap.notes[index.unwrap_or_default()] = body.to_owned();
                }
            }
        }
        recap
    }

    pub fn write(&self) -> String {
        let mut text = wording::RECAP.to_owned();
        let mut notes = PARTS.iter().zip(&self.notes);
        for (part, note) in notes.by_ref().take(PARTS_BEFORE_USER_MESSAGES) {
            element(&mut text, "notes", part.name, note);
        }
        for (index, message) in self.user_messages.iter().enumerate() {
            element(&mut text, "user_message", "", message);
            if index == 0 && self.omitted > 0 {
                element(&mut text, "omitted_user_messages", "", &self.omitted.to_string());
            }
        }
        notes.for_each(|(part, note)| element(&mut text, "notes", part.name, note));
        if !self.files.is_empty() {
            let paths = serde_json::json!(self.files).to_string().replace('<', "\\u003c");
            element(&mut text, "recent_files", "", &paths);
        }
        for (name, instructions) in &self.skills {
            element(&mut text, "tool_output", name, instructions);
        }
        text
    }

    /// Gives up about `wanted_tokens`: skills, the later messages from the oldest on, and then the
    /// middles of the notes and of the first message.
    pub fn shed(&mut self, Compactor { meter, .. }: &Compactor, mut wanted_tokens: usize) {
        while wanted_tokens > 0
            && let Some((_, instructions)) = self.skills.pop()
        {
            wanted_tokens = wanted_tokens.saturating_sub(meter.text(&instructions));
        }
        while wanted_tokens > 0 && self.user_messages.len() > 1 {
            wanted_tokens = wanted_tokens.saturating_sub(meter.text(&self.user_messages.remove(1)));
            self.omitted = self.omitted.saturating_add(1);
        }
        for text in self.notes.iter_mut().chain(self.user_messages.first_mut()) {
            let tokens = meter.text(text);
            let freed_tokens = wanted_tokens.min(tokens.saturating_sub(LEAST_TEXT_TOKENS));
            *text = meter.cut(text, tokens - freed_tokens).into_owned();
            wanted_tokens -= freed_tokens;
        }
    }

    /// The first message stays. Of the others, repeats go first, then the middles of long ones, and
    /// then the oldest.
    fn fit_user_messages(&mut self, compactor: &Compactor, first_tokens: usize) {
        let (meter, count) = (compactor.meter, self.user_messages.len());
        let Some((first, later)) = self.user_messages.split_first() else { return };
        let first = meter.cut(first, first_tokens).into_owned();
        let budget = compactor.limits.scaled(USER_MESSAGES_TOKENS);
        let budget = budget - meter.text(&first).min(budget / 2);
        let tag_tokens = meter.text("\n<user_message>\n\n</user_message>");

        let (mut kept, mut seen, mut least_tokens) = (Vec::new(), HashSet::new(), 0);
        for message in later.iter().rev().filter(|message| seen.insert(*message)) {
            let tokens = meter.text(message);
            least_tokens += tag_tokens + tokens.min(LEAST_MESSAGE_TOKENS);
            if least_tokens > budget {
                break;
            }
            kept.push((message, tokens));
        }
        let total = |most: usize| -> usize {
            kept.iter().map(|(_, tokens)| tag_tokens + most.min(*tokens)).sum()
        };
        let lengths: Vec<usize> = (0..=budget).collect();
        let most = lengths.partition_point(|&most| total(most) <= budget).saturating_sub(1);
        let later = kept.iter().rev().map(|(message, _)| meter.cut(message, most).into_owned());
        self.user_messages = std::iter::once(first).chain(later).collect();
        self.omitted = self.omitted.saturating_add(count - self.user_messages.len());
    }
}

fn user_messages(view: &View, until: usize) -> impl Iterator<Item = String> {
    let messages = view.messages().take_while(move |(index, _)| *index < until);
    messages.filter(|(_, message)| message.role == Role::User).filter_map(|(_, message)| {
        let texts = message.parts.iter().filter_map(|part| match part {
            Part::Text(text) if !text.trim().is_empty() => Some(text.as_str()),
            _ => None,
        });
        let texts: Vec<_> = texts.collect();
        (!texts.is_empty()).then(|| defuse(&texts.join("\n")))
    })
}

fn element(text: &mut String, tag: &str, name: &str, body: &str) {
    if body.trim().is_empty() {
        return;
    }
    let is_plain = |character: &char| character.is_alphanumeric() || "-_:./".contains(*character);
    let name: String = name.chars().filter(is_plain).collect();
    let attribute = if name.is_empty() { name } else { format!(" name=\"{name}\"") };
    let _ = write!(text, "\n<{tag}{attribute}>\n{}\n</{tag}>", defuse(body));
}

fn defuse(text: &str) -> String {
    TAG.replace_all(text, r"<\$1").into_owned()
}
