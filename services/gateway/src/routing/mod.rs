//! Finds a worker for a turn: through a scheduler if one answers, and otherwise by itself.
//!
//! A conversation prefers the worker that it last had, and then the others in an order of its own,
//! the same on every gateway. The first of them fixes its key root, and is where it goes while no
//! scheduler answers. So it keeps finding its cache, and during an upgrade each root gets its
//! workers' share of the new conversations.

mod affinity;
mod schedulers;
mod seats;
mod suspects;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, future, stream};
use hearth_cluster::{ClusterView, Member, Peers, ServedModel};
use hearth_kvstore::KeyRoot;
use hearth_proto::v1;

pub use self::{affinity::Affinity, schedulers::Abridgeable, seats::Seat};
use self::{affinity::LastWorkers, schedulers::Schedulers, seats::Seats, suspects::Suspects};
use crate::{error::Error, metrics::Metrics};

/// How many workers a readiness check asks at once.
const PROBES_AT_ONCE: usize = 4;

pub struct Router {
    model: String,
    view: ClusterView,
    schedulers: Schedulers,
    suspects: Suspects,
    last_workers: LastWorkers,
    seats: Seats,
    metrics: Arc<Metrics>,
}

/// What a turn needs of its worker.
pub struct Needs<'a> {
    pub affinity: Affinity,
    pub prompt_tokens: usize,
    /// The root that has served the turn so far. Another may round differently, so it comes last.
    pub key_root: Option<KeyRoot>,
    pub avoid: &'a [String],
}

/// A worker that could take a turn.
pub struct Candidate {
    pub address: String,
    pub key_root: KeyRoot,
}

impl Router {
    pub fn new(model: String, view: ClusterView, peers: Peers, metrics: Arc<Metrics>) -> Self {
        let suspects = Suspects::new(peers.clone(), view.clone());
        let schedulers = Schedulers::new(view.schedulers.clone(), peers, suspects.clone());
        let (last_workers, seats) = (LastWorkers::new(), Seats::default());
        Self { model, view, schedulers, suspects, last_workers, seats, metrics }
    }

    pub fn view(&self) -> &ClusterView {
        &self.view
    }

    /// The longest window of any worker that decodes this model.
    pub fn window_tokens(&self) -> Option<usize> {
        self.largest(|model| model.window_tokens)
    }

    /// The longest window, or less if no worker's pool can hold that much. Compaction works within
    /// it.
    pub fn room_tokens(&self) -> Option<usize> {
        self.largest(ServedModel::longest_tokens)
    }

    /// Whether a sequence of `tokens` fills the worker at `address`, and another has more room.
    pub fn is_outgrown(&self, address: &str, tokens: usize) -> bool {
        let has_room = self.room_tokens().is_some_and(|room| room > tokens);
        let workers = self.view.workers.borrow();
        let own = self.decoders(&workers).find(|(member, _)| member.address == address);
        has_room && own.is_some_and(|(_, model)| model.longest_tokens() <= tokens)
    }

    /// As [`Self::window_tokens`], but it waits for a worker that is just joining.
    pub async fn await_window_tokens(&self, patience: Duration) -> Result<usize, Error> {
        let mut workers = self.view.workers.clone();
        let joined = workers.wait_for(|workers| self.decoders(workers).next().is_some());
        drop(tokio::time::timeout(patience, joined).await);
        self.window_tokens().ok_or_else(|| self.no_worker())
    }

    /// The worker that the conversation prefers, among those that could take the turn.
    pub fn candidate(&self, needs: &Needs) -> Option<Candidate> {
        // It waits for a pool that is large enough. If there is none, a worker's refusal says so.
        let fits_a_pool = self.room_tokens().is_some_and(|room| room > needs.prompt_tokens);
        let longest = |model: &ServedModel| match fits_a_pool {
            true => model.longest_tokens(),
            false => model.window_tokens,
        };
        let workers = self.view.workers.borrow();
        let (member, model) = self
            .decoders(&workers)
            .filter(|(member, _)| {
                self.takes_turns(member) && !needs.avoid.contains(&member.address)
            })
            .filter(|(_, model)| longest(model) > needs.prompt_tokens)
            .max_by_key(|(member, model)| {
                let preference = self.last_workers.preference(needs.affinity, &member.address);
                (needs.key_root == Some(model.key_root), preference)
            })?;
        Some(Candidate { address: member.address.clone(), key_root: model.key_root })
    }

    /// Picks the workers for a prompt of `candidate`'s root. It fails only for load.
    pub async fn place(
        &self,
        mut request: v1::PlaceRequest,
        chain: Abridgeable<'_>,
        affinity: Affinity,
        candidate: Candidate,
    ) -> Result<(v1::PlaceResponse, Option<Seat>), Error> {
        request.avoid.extend(self.suspects.addresses());
        request.avoid.extend(self.under_other_names(candidate.key_root));
        let placed = self.schedulers.place(&request, chain, affinity).await?;
        let placed = placed.filter(|placed| !request.avoid.contains(&placed.decode_address));
        self.metrics.count_placement(if placed.is_some() { "scheduler" } else { "gateway" });
        let decode_address = candidate.address;
        // As with a scheduler, neither a reply that has begun nor idle work is refused.
        let needs_seat = placed.is_none() && !request.resuming && !request.idle;
        let seat = if needs_seat { Some(self.seats.take(&decode_address).await?) } else { None };
        let placed = placed.unwrap_or(v1::PlaceResponse { decode_address, ..Default::default() });
        self.last_workers.set(affinity, &placed.decode_address);
        Ok((placed, seat))
    }

    /// Keeps every turn away from a worker whose connection broke, until it answers again.
    pub fn suspect(&self, address: &str) {
        self.suspects.add(address);
    }

    /// Whether a turn would find a worker that answers.
    pub async fn check_ready(&self) -> Result<(), Error> {
        let addresses: Vec<String> = self
            .decoders(&self.view.workers.borrow())
            .filter(|(member, _)| self.takes_turns(member))
            .map(|(member, _)| member.address.clone())
            .collect();
        let probes = stream::iter(addresses).map(|address| self.suspects.answers(address));
        let is_ready = probes.buffer_unordered(PROBES_AT_ONCE).any(future::ready).await;
        if is_ready { Ok(()) } else { Err(self.no_worker()) }
    }

    /// Whether the member at `address` passes a health check now.
    pub async fn answers(&self, address: String) -> bool {
        self.suspects.answers(address).await
    }

    /// Why there is no candidate.
    pub fn no_worker(&self) -> Error {
        let (workers, model) = (self.view.workers.borrow(), &self.model);
        let served = workers.iter().filter_map(|member| member.model.as_ref());
        let names: BTreeSet<_> = served.map(|served| &served.name).collect();
        Error::Unavailable(if names.is_empty() || names.contains(model) {
            format!("no worker can decode {model:?} now")
        } else {
            format!(
                "no worker serves {model:?}: the cluster has {names:?}. If one of those is the \
                 same model, give the gateway and its workers the same --served-name."
            )
        })
    }

    /// A drained worker may stay listed for good, so it counts only if there is no other.
    fn largest(&self, size: impl Fn(&ServedModel) -> usize) -> Option<usize> {
        let workers = self.view.workers.borrow();
        let sizes = self.decoders(&workers).map(|(member, model)| (!member.draining, size(model)));
        Some(sizes.max()?.1)
    }

    /// Workers with the same weights that serve another name. A scheduler goes by the root alone.
    fn under_other_names(&self, root: KeyRoot) -> Vec<String> {
        let is_other = |model: &ServedModel| model.key_root == root && model.name != self.model;
        let workers = self.view.workers.borrow();
        let others = workers.iter().filter(|member| member.model.as_ref().is_some_and(is_other));
        others.map(|member| member.address.clone()).collect()
    }

    fn decoders<'a>(
        &'a self,
        workers: &'a [Member],
    ) -> impl Iterator<Item = (&'a Member, &'a ServedModel)> {
        let decoders = workers.iter().filter(|member| member.role.decodes());
        let serving = decoders.filter_map(|member| Some((member, member.model.as_ref()?)));
        serving.filter(|(_, model)| model.name == self.model)
    }

    fn takes_turns(&self, member: &Member) -> bool {
        !member.draining && !self.suspects.contains(&member.address)
    }
}
