//! The stored values: protobuf records, with the conversation model's own types in them as JSON.
//!
//! What a turn reads and writes does not grow with the history. Version 1 knew only text; its
//! records are still read as they stand, by the fields that say so.

use hearth_context::{Token, Tool};
use hearth_proto::v1;
use serde::{Deserialize, Serialize};

/// Raised by any change that an older build would misread.
pub const VERSION: u32 = 3;

/// All that is small and current about a session.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Head {
    /// Version 1 only, which has no `Opening`.
    #[prost(string, tag = "1")]
    pub system_prompt: String,
    #[prost(bool, tag = "2")]
    pub closed: bool,
    /// Where its own turns go.
    #[prost(message, required, tag = "3")]
    pub log: LogName,
    /// Where its inherited turns are, oldest first.
    #[prost(message, repeated, tag = "4")]
    pub inherited: Vec<Stretch>,
    #[prost(string, tag = "5")]
    pub parent_id: String,
    #[prost(message, required, tag = "6")]
    pub settings: v1::SessionSettings,
    #[prost(uint64, tag = "7")]
    pub created_unix_ms: u64,
    #[prost(uint64, tag = "8")]
    pub active_unix_ms: u64,
    #[prost(uint32, tag = "9")]
    pub ttl_seconds: u32,
    /// A `Told`, as JSON. Empty before the first turn of a version 1 session.
    #[prost(string, tag = "10")]
    pub told: String,
    /// The id of the last turn, under which the pipeline may still have its prompt.
    #[prost(string, tag = "11")]
    pub response_id: String,
    /// Before version 3 nothing was compacted, which is what its defaults say.
    #[prost(message, required, tag = "20")]
    pub view: ViewMark,
}

/// Where the model's view of a session begins, and how long its decision log is. Messages are
/// numbered from 0 over the whole history, replies included.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ViewMark {
    #[prost(uint32, tag = "1")]
    pub decision_count: u32,
    /// The first message in view, the turn that has it, and that turn's first message.
    #[prost(uint64, tag = "2")]
    pub start: u64,
    #[prost(uint32, tag = "3")]
    pub first_turn: u32,
    #[prost(uint64, tag = "4")]
    pub first_message: u64,
    /// How many turns have changed the prefix.
    #[prost(uint32, tag = "5")]
    pub epoch: u32,
    /// The most tokens that the view can have, if that is known.
    #[prost(uint32, optional, tag = "6")]
    pub used_tokens: Option<u32>,
    /// How many decisions follow those that count, and the digest of the messages that they are for.
    #[prost(uint32, tag = "7")]
    pub pending_count: u32,
    #[prost(fixed64, tag = "8")]
    pub pending_digest: u64,
    /// The changes of the prefix since the last turn.
    #[prost(message, repeated, tag = "9")]
    pub unreported: Vec<v1::Compaction>,
    /// A fork lacks the decisions before this one.
    #[prost(uint32, tag = "10")]
    pub inherited_from: u32,
}

/// One entry of the decision log.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Decided {
    #[prost(uint32, tag = "1")]
    pub number: u32,
    /// How many messages the history had.
    #[prost(uint64, tag = "2")]
    pub at: u64,
    /// An `Entry`, in its own stored form.
    #[prost(string, tag = "3")]
    pub entry: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LogName {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Version 1 kept a session's turns under its id. Other names are drawn at random.
    #[prost(bool, tag = "2")]
    pub is_session_id: bool,
}

/// The turns of an ancestor's log that come before `end`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Stretch {
    #[prost(message, required, tag = "1")]
    pub log: LogName,
    #[prost(uint32, tag = "2")]
    pub end: u32,
}

/// What stands before the first message. Only a clear replaces it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Opening {
    /// The system prompt as the client gave it.
    #[prost(string, tag = "1")]
    pub system_prompt: String,
    /// A `Conversation` with no messages, as JSON. Empty in version 1.
    #[prost(string, tag = "2")]
    pub conversation: String,
}

/// The tools as they are now.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Offer {
    pub tools: Vec<Tool>,
    /// The tools that the model has been shown and cannot call, oldest first.
    pub removed: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct TurnRecord {
    /// Kept whole, to tell a retry from another request with the same turn id.
    #[prost(message, required, tag = "1")]
    pub request: v1::SendTurnRequest,
    /// Version 1 only, whose results have no parts.
    #[prost(string, tag = "2")]
    pub reply: String,
    #[prost(message, required, tag = "3")]
    pub result: v1::TurnResult,
    /// What the model wrote. They are used only if they still spell the same, so they serve any
    /// weights with this vocabulary and none with another. Tag 5 is retired.
    #[prost(uint32, repeated, tag = "4")]
    pub generated: Vec<Token>,
    /// The xxh3 of what they spelled. In version 1 they must spell `reply`.
    #[prost(fixed64, optional, tag = "6")]
    pub spelling: Option<u64>,
    /// What was announced after the request's messages: a list of `Notice` as JSON, or empty.
    #[prost(string, tag = "7")]
    pub notices: String,
}

/// What a turn streamed before its result.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Transcript {
    /// Version 1 only.
    #[prost(message, repeated, tag = "1")]
    pub deltas: Vec<v1::TextDelta>,
    /// Each is an encoded `SendTurnResponse`, without its number.
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub events: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Reminder {
    #[prost(uint64, tag = "1")]
    pub unix_ms: u64,
    #[prost(string, tag = "2")]
    pub tenant: String,
    #[prost(string, tag = "3")]
    pub session_id: String,
}

impl LogName {
    pub fn random() -> Self {
        Self { name: uuid::Uuid::new_v4().simple().to_string(), is_session_id: false }
    }
}

impl Head {
    pub fn inherited_turns(&self) -> u32 {
        self.inherited.last().map_or(0, |stretch| stretch.end)
    }

    /// `None` if it is kept for ever.
    pub fn expiry_unix_ms(&self) -> Option<u64> {
        (self.ttl_seconds > 0)
            .then(|| self.active_unix_ms.saturating_add(1000 * u64::from(self.ttl_seconds)))
    }
}
