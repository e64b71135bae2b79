//! Which workers are alive, and what each of them does.

/// The phases of a turn that a worker takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Computes prompts and hands them off.
    Prefill,
    /// Streams replies.
    Decode,
    /// Does both.
    Both,
}

impl Role {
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
}

/// The live workers, and each change to them.
pub type Membership = tokio::sync::watch::Receiver<Vec<Member>>;
