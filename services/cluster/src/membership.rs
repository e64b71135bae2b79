//! Which workers and schedulers are alive, and what each worker does.

use hearth_kvstore::KeyRoot;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// The phases of a turn that a worker takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Computes prompts and hands them off.
    Prefill,
    /// Streams replies.
    Decode,
    /// Does both.
    Both,
    /// Only lends its DRAM and NVMe.
    Store,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 4] = [Self::Prefill, Self::Decode, Self::Both, Self::Store];

    /// What operators call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Both => "both",
            Self::Store => "store",
        }
    }

    /// Whether other workers may send it their prompts.
    pub fn prefills(self) -> bool {
        matches!(self, Self::Prefill | Self::Both)
    }

    /// Whether gateways may send it turns.
    pub fn decodes(self) -> bool {
        matches!(self, Self::Decode | Self::Both)
    }
}

/// A live worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Where its gRPC services listen, as `host:port`.
    pub address: String,
    /// What it does.
    pub role: Role,
    /// Where peers read and write its blocks, as `host:port`. `None` if they share its pool.
    pub transfer_address: Option<String>,
    /// `None` for a store.
    pub model: Option<ServedModel>,
    /// It takes no new turns, and its blocks can still be fetched.
    pub draining: bool,
}

/// What a worker computes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedModel {
    /// The name that clients ask for.
    pub name: String,
    /// Workers with the same root can use each other's blocks.
    pub key_root: KeyRoot,
    /// The most tokens in a prompt and its reply together.
    pub window_tokens: usize,
    /// The most that its pool holds of one sequence, if it knows.
    pub room_tokens: Option<usize>,
}

impl ServedModel {
    /// The longest sequence that the worker can run: its window, or less if its pool is smaller.
    pub fn longest_tokens(&self) -> usize {
        self.room_tokens.map_or(self.window_tokens, |room| room.min(self.window_tokens))
    }
}

/// The workers that were last known to be alive, and each change to them. One that has died stays
/// for some seconds, so any of them may fail to answer.
pub type Membership = watch::Receiver<Vec<Member>>;

/// What one process knows of its cluster.
#[derive(Clone, Debug)]
pub struct ClusterView {
    /// The workers, in the order of their addresses.
    pub workers: Membership,
    /// The `host:port` of each scheduler that takes calls.
    pub schedulers: watch::Receiver<Vec<String>>,
}

impl ClusterView {
    /// How many members of each role take new work, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        let mut text = "# HELP hearth_members Members that take new work, by role.\n\
                        # TYPE hearth_members gauge\n"
            .to_owned();
        let mut add = |role: &str, count: usize| {
            text += &format!("hearth_members{{role=\"{role}\"}} {count}\n");
        };
        add("scheduler", self.schedulers.borrow().len());
        let workers = self.workers.borrow();
        for role in Role::ALL {
            let members = workers.iter().filter(|member| member.role == role && !member.draining);
            add(role.name(), members.count());
        }
        text
    }
}
