//! Placement by predicted time to the first token, and admission.
//!
//! The scheduler follows every worker's block events and load, and sends each prompt where its
//! first token comes soonest. Workers own the truth: what is known here is a hint, and a wrong one
//! costs time.

mod admission;
mod fleet;
mod index;
mod load;
mod metrics;
mod placement;
mod rates;
mod service;
mod watcher;

use std::sync::Arc;

pub use admission::{Overload, Targets};
pub use fleet::{Fleet, Incarnation, Stream, StreamError, View, Worker};
use hearth_cluster::{MAX_PROMPT_BYTES, Membership, Peers};
use hearth_proto::{Passages, v1::placement_service_server::PlacementServiceServer};
pub use index::{Held, Index, IndexedPool, Matches};
pub use metrics::Metrics;
pub use placement::{Disaggregate, Holder, Placement, Placer, Policy, Refusal, Request};
pub use rates::Rates;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
pub use watcher::MOST_SILENCE;

use crate::{service::Scheduler, watcher::Watchers};

/// The placement service. It watches the members from tasks of the current runtime, until
/// `shutdown`.
pub fn routes(
    membership: Membership,
    peers: Peers,
    policy: Policy,
    metrics: Metrics,
    shutdown: CancellationToken,
) -> Routes {
    let fleet = Arc::new(Fleet::default());
    Watchers::spawn(fleet.clone(), peers, membership, shutdown);
    let scheduler =
        Scheduler { fleet, metrics, placer: Placer::new(policy), passages: Passages::default() };
    Routes::new(PlacementServiceServer::new(scheduler).max_decoding_message_size(MAX_PROMPT_BYTES))
}
