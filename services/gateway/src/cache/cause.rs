//! The causes of a miss, and the words that explain them. An explanation may quote the name of a
//! client's section or tool, but never its text.

use std::collections::BTreeSet;

use hearth_context::{
    Conversation, Role,
    topology::{FindingKind, find_volatile},
};
use hearth_proto::v1::{self, MissCause};

use super::Ttl;

const MOST_ADVICE: usize = 8;
const MOST_NAME_CHARS: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Model,
    System(String),
    Tool(String),
    Message(usize),
    Setting(&'static str),
    Template,
    Compaction(String),
    Expired(Ttl),
    Evicted {
        tier: v1::Tier,
        was_leased: bool,
    },
    Routed,
    WorkerLost,
    Damaged(v1::Tier),
    FetchFailed,
    /// The same history gave other tokens, for want of something that the memory had held.
    Forgotten,
    Unknown,
}

impl Cause {
    pub fn report(&self, missed_tokens: u32, is_break: bool) -> v1::CacheMiss {
        let (cause, subject) = self.subject();
        let subject: String = subject.chars().take(MOST_NAME_CHARS).collect();
        v1::CacheMiss {
            cause: cause.into(),
            explanation: self.explanation(&subject),
            advice: self.advice().to_owned(),
            subject,
            missed_tokens,
            is_break,
        }
    }

    fn subject(&self) -> (MissCause, String) {
        match self {
            Self::Model => (MissCause::Model, String::new()),
            Self::System(name) => (MissCause::System, name.clone()),
            Self::Tool(name) => (MissCause::Tools, name.clone()),
            Self::Message(index) => (MissCause::Message, index.to_string()),
            Self::Setting(name) => (MissCause::Setting, (*name).to_owned()),
            Self::Template => (MissCause::Template, String::new()),
            Self::Compaction(stage) => (MissCause::Compaction, stage.clone()),
            Self::Expired(Ttl::FiveMinutes) => (MissCause::Expired, "5m".to_owned()),
            Self::Expired(Ttl::OneHour) => (MissCause::Expired, "1h".to_owned()),
            Self::Evicted { tier, .. } => (MissCause::Evicted, tier.name()),
            Self::Routed => (MissCause::Routed, String::new()),
            Self::WorkerLost => (MissCause::WorkerLost, String::new()),
            Self::Damaged(tier) => (MissCause::LoadFailed, tier.name()),
            Self::FetchFailed => (MissCause::LoadFailed, v1::Tier::Peer.name()),
            Self::Forgotten | Self::Unknown => (MissCause::Unspecified, String::new()),
        }
    }

    fn explanation(&self, subject: &str) -> String {
        match self {
            Self::Model => "the turn ran on other weights, or another KV layout".to_owned(),
            Self::System(_) => format!("system section {subject:?} changed"),
            Self::Tool(_) => format!("tool {subject:?} was added, removed or changed"),
            Self::Message(_) => format!("message {subject} was changed or removed"),
            Self::Setting(_) => format!("the {subject} setting changed"),
            Self::Template => "the model's chat template rewrote the history".to_owned(),
            Self::Compaction(_) => format!("the history was compacted ({subject}), as expected"),
            Self::Expired(_) => {
                format!("the blocks were evicted, and their {subject} TTL had passed")
            }
            Self::Evicted { was_leased, .. } => {
                let lease = if *was_leased { "within their TTL" } else { "and had no TTL" };
                format!("the blocks were evicted from {subject} to make room, {lease}")
            }
            Self::Routed => "the turn went to a worker that lacks the blocks".to_owned(),
            Self::WorkerLost => "the worker that held the blocks has left or restarted".to_owned(),
            Self::Damaged(_) => format!("the blocks could not be read back from {subject}"),
            Self::FetchFailed => {
                "the blocks did not arrive from the worker that has them".to_owned()
            }
            Self::Forgotten => "the same history was rendered to other tokens".to_owned(),
            Self::Unknown => {
                "the prompt extends the last, and no worker knows why it missed".into()
            }
        }
    }

    fn advice(&self) -> &'static str {
        match self {
            Self::Model => "Expect one miss for each session while workers are upgraded.",
            Self::System(_) => {
                "Keep the system prompt fixed, and send what changes as a new message."
            }
            Self::Tool(_) => "Keep the tools fixed, or change them only as the history grows.",
            Self::Message(_) => "Only append to the history. If you must clear it, do so rarely.",
            Self::Setting(_) => "Keep this setting fixed for the whole session.",
            Self::Template => "Use a template that keeps earlier turns as the model wrote them.",
            Self::Expired(Ttl::FiveMinutes) => {
                "Ask for a TTL of 1h if the session pauses this long."
            }
            Self::Evicted { was_leased: false, .. } => "Ask for a TTL, or raise --dram or --nvme.",
            Self::Expired(Ttl::OneHour) | Self::Evicted { .. } => "Raise --dram or --nvme.",
            Self::Routed => {
                "The scheduler was down, or expected computing to be sooner than fetching."
            }
            Self::WorkerLost => "Stop workers with SIGTERM, so that they hand their sessions on.",
            Self::Damaged(_) => "Check the worker's log, and its disk.",
            Self::FetchFailed => "Check both workers' logs, and the network between them.",
            Self::Forgotten => {
                "Keep a conversation on one gateway, which knows the ids of its replies."
            }
            Self::Compaction(_) | Self::Unknown => "",
        }
    }
}

/// Names the parts of a prefix that hold what differs between users or days.
pub fn advise(conversation: &Conversation) -> Vec<String> {
    let kinds = |text: &str| -> BTreeSet<_> {
        let words = |kind| match kind {
            FindingKind::UserPath => "a user's own path, so other users cannot share what follows",
            FindingKind::Date => "a date, so what follows is computed again each day",
        };
        find_volatile(text).into_iter().map(|finding| words(finding.kind)).collect()
    };
    let named =
        |what: &str, name: &str| format!("{what} {:?}", format!("{name:.MOST_NAME_CHARS$}"));
    let sections = conversation.system.iter();
    let sections = sections.map(|part| (named("System section", &part.name), kinds(&part.text)));
    let tools = conversation.tools.iter();
    let tools = tools.map(|tool| (named("Tool", &tool.name), kinds(&tool.description)));
    let opening = conversation.messages.iter().take_while(|message| message.role == Role::System);
    let opening = opening
        .enumerate()
        .map(|(index, message)| (format!("Message {index}"), kinds(&message.text())));
    let findings = sections.chain(tools).chain(opening).flat_map(|(part, kinds)| {
        kinds.into_iter().map(move |kind| format!("{part} holds {kind}. Move it to a message."))
    });
    findings.take(MOST_ADVICE).collect()
}
