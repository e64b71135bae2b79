//! A rendered prompt, the map of its parts, and the little that it takes to extend one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::topology::ToolSet;
use crate::{Digest, Latches, Token};

/// What the model is given for one turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    /// The ids.
    pub tokens: Vec<Token>,
    /// One for each section and message, and one for the tools if there are any, in prompt order.
    /// After the last comes the template's cue for a reply.
    pub spans: Vec<Span>,
    /// The tools that the [`Place::Tools`] span holds.
    pub tools: Arc<ToolSet>,
    /// Where the next turn joins on.
    pub seam: Seam,
}

/// A part of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    /// All of its first tools.
    Tools,
    /// The system section with this index.
    Section(usize),
    /// The message with this index, and its notices.
    Message(usize),
}

/// The tokens of one part. They start where the span before ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The part.
    pub place: Place,
    /// Its digest.
    pub digest: Digest,
    /// The offset after its last token.
    pub end: usize,
}

/// All that must be kept of a prompt to render what follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seam {
    pub(crate) message_count: usize,
    pub(crate) latches: Latches,
    /// The offset of the cue for a reply, if rendering can resume there.
    pub(crate) cue_start: Option<usize>,
    pub(crate) last_span_end: usize,
}

/// What new messages add to a prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extension {
    /// How many of the prompt's tokens stay: all but its cue for a reply.
    pub keep: usize,
    /// What follows them.
    pub tokens: Vec<Token>,
    /// The new messages, at their offsets in the whole prompt.
    pub spans: Vec<Span>,
    /// The seam of the extended prompt.
    pub seam: Seam,
}

impl Prompt {
    /// Takes an extension that was made from this prompt's seam.
    pub fn apply(&mut self, extension: Extension) {
        self.tokens.truncate(extension.keep);
        self.tokens.extend(extension.tokens);
        self.spans.extend(extension.spans);
        self.seam = extension.seam;
    }

    /// As [`apply`](Self::apply) on a clone, in one copy and with no room to spare.
    pub fn extended(&self, extension: &Extension) -> Self {
        Self {
            tokens: [&self.tokens[..extension.keep], &extension.tokens].concat(),
            spans: [&self.spans[..], &extension.spans].concat(),
            tools: Arc::clone(&self.tools),
            seam: extension.seam,
        }
    }

    /// The offset after the last token of `place`.
    pub fn end_of(&self, place: Place) -> Option<usize> {
        self.spans.iter().rfind(|span| span.place == place).map(|span| span.end)
    }
}

impl Seam {
    /// What the prompt was rendered with, the day filled in.
    pub fn latches(&self) -> Latches {
        self.latches
    }
}
