//! Says whether anybody waits for an *aside*, a request that the gateway makes itself.
//!
//! An aside may start as idle work and become urgent, but never the reverse.

use tokio_util::sync::CancellationToken;

/// Its clones rise together.
#[derive(Clone, Debug)]
pub struct Urgency(CancellationToken);

impl Urgency {
    /// The request yields to every turn.
    pub fn idle() -> Self {
        Self(CancellationToken::new())
    }

    pub fn awaited() -> Self {
        let urgency = Self::idle();
        urgency.raise();
        urgency
    }

    /// A request that is running goes on from where it is, as an ordinary one.
    pub fn raise(&self) {
        self.0.cancel();
    }

    pub fn is_idle(&self) -> bool {
        !self.0.is_cancelled()
    }

    /// `None` if it is raised first.
    pub(super) async fn while_idle<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.run_until_cancelled(work).await
    }
}
