//! The shape of a prompt: what is stable comes first, and what changes is announced at the tail.
//!
//! These are pure functions and plain values, which the gateway keeps with a session. None of them
//! edits what an earlier turn was shown.

mod attribution;
mod listing;
mod results;
mod scope;
mod sections;
mod tools;
mod volatile;

pub use attribution::strip_attribution;
pub use listing::{Entry, agent_listing, skill_listing};
pub use results::order_results;
pub use scope::{GlobalPrefix, GlobalPrefixes, Sharing};
pub use sections::{
    DateStyle, DeclaredSection, Lifetime, Placeholder, SectionError, Sections, Source,
};
use serde::{Deserialize, Serialize};
pub use tools::ToolSet;
pub use volatile::{Finding, FindingKind, find_volatile};

use crate::{Day, Tool};

/// Something that the model is told where it happened, because editing the prefix would cost the
/// cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// The tools have changed.
    Tools {
        /// The tools with a new name.
        added: Vec<Tool>,
        /// The tools with a new description or schema.
        changed: Vec<Tool>,
        /// The names of those that are gone.
        removed: Vec<String>,
        /// There were none before, so the model is also told how to call one.
        are_first: bool,
    },
    /// A volatile section has changed.
    Section {
        /// Its name.
        name: String,
        /// Its new text. Empty if it is withdrawn.
        text: String,
    },
    /// Text that is of use from here on, such as a listing.
    Attachment {
        /// What the model is told that it is.
        name: String,
        /// Its content.
        text: String,
    },
    /// The session has outlived the day in its prefix.
    Date(Day),
}
