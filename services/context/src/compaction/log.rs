//! The decision log, which records each step of compaction.
//!
//! An entry holds all the text that it puts in the view, except the fixed placeholder for a cleared
//! result. So it means the same to every replica and to every later build.

use serde::{Deserialize, Serialize};

use super::recap::Recap;
use crate::topology::Notice;

/// Raised by any change that an older build would misread, the placeholder's wording included.
const VERSION: u32 = 1;

/// One decision. Messages are numbered from 0 over the whole history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// How many messages the history had. It applies after those and before the next.
    pub at: usize,
    /// Which stage made it.
    pub stage: Stage,
    /// What it does.
    pub decision: Decision,
    /// The size of the view before it.
    pub tokens_before: usize,
    /// The size of the view after it.
    pub tokens_after: usize,
    /// It changes something that the model has been shown.
    pub breaks_prefix: bool,
    /// How many summaries in a row have failed by now.
    pub failures: u32,
}

/// Why a decision was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// New results were too large.
    Budget,
    /// The oldest rounds were dropped.
    Snip,
    /// The prefix had to be recomputed anyway.
    Cold,
    /// Stale results repaid a cache break.
    Warm,
    /// Old thinking was cleared.
    Thinking,
    /// The model named stale results.
    Chosen,
    /// The client named them.
    Named,
    /// A summary was ready.
    Memory,
    /// The turn waited for a summary.
    Auto,
    /// The prompt was too long all the same.
    Reactive,
    /// The client asked for a summary.
    Manual,
    /// The client asked for an empty view.
    Clear,
}

/// A change of the view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    /// Each part shows other text from now on.
    Replace(Vec<Replacement>),
    /// A result becomes a placeholder, a call loses its arguments, and thinking is left out.
    Clear(Vec<PartAt>),
    /// All before a message is dropped, an earlier recap included.
    Cut {
        /// The first message that stays.
        until: usize,
        /// What stands in for the rest. It may be empty.
        recap: String,
        /// What was announced in the rest, and still holds.
        notices: Vec<Notice>,
    },
    /// No summary came of an attempt, and nothing changes.
    Failure(Failure),
}

/// Where a part is in the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartAt {
    /// The number of its message.
    pub message: usize,
    /// Its index among that message's parts.
    pub part: usize,
}

/// A preview, and what it stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replacement {
    /// A result, or a reply's text.
    pub part: PartAt,
    /// What the model sees there.
    pub text: String,
}

/// Why there is no summary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// The model gave no reply.
    #[error("the summary request failed: {0}")]
    Request(String),
    /// It says nothing.
    #[error("the summary is empty")]
    Empty,
    /// It lacks a part, or was cut off.
    #[error("the summary is malformed")]
    Malformed,
    /// The model went on with its task.
    #[error("the model called a tool instead of writing a summary")]
    CalledTool,
    /// It is as long as what it would replace.
    #[error("the summary frees nothing")]
    FreesNothing,
    /// The request overflowed, however it was shortened.
    #[error("the summary request does not fit the window")]
    TooLong,
}

/// Why a stored entry cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// A newer build wrote it.
    #[error("a compaction entry has version {0}, and this build reads version {VERSION}")]
    Version(u32),
    /// It is damaged.
    #[error("a compaction entry is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    entry: T,
}

impl Entry {
    /// Its stored form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&Versioned { version: VERSION, entry: self })
            .expect("an entry has only string keys")
    }

    /// Reads what [`Self::to_json`] wrote.
    pub fn from_json(json: &str) -> Result<Self, LogError> {
        match serde_json::from_str::<Versioned<serde::de::IgnoredAny>>(json)?.version {
            VERSION => Ok(serde_json::from_str::<Versioned<Self>>(json)?.entry),
            other => Err(LogError::Version(other)),
        }
    }

    /// After a cut, the first message that any later view needs.
    pub fn start(&self) -> Option<usize> {
        match self.decision {
            Decision::Cut { until, .. } => Some(until),
            _ => None,
        }
    }

    /// The files that a cut took out of view and that are worth restoring, most recent first.
    pub fn files(&self) -> Vec<String> {
        match &self.decision {
            Decision::Cut { recap, .. } => Recap::read(recap).files,
            _ => Vec::new(),
        }
    }
}

impl Stage {
    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Budget => "budget",
            Self::Snip => "snip",
            Self::Cold => "cold",
            Self::Warm => "warm",
            Self::Thinking => "thinking",
            Self::Chosen => "chosen",
            Self::Named => "named",
            Self::Memory => "memory",
            Self::Auto => "auto",
            Self::Reactive => "reactive",
            Self::Manual => "manual",
            Self::Clear => "clear",
        }
    }
}
