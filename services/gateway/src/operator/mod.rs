//! What a gateway does for the operator. It calls the workers itself, so none of it needs a scheduler.
//!
//! `survey` gathers their reports, and `quotas` acts on those. `pin`, `purge` and `drain` are the
//! commands of those names.

mod drain;
mod metrics;
mod pin;
mod purge;
mod quotas;
mod survey;

use std::time::Duration;

use futures::future::join_all;
use hearth_cluster::{ClusterView, Member, PeerChannel, Peers, Quota, Tenants};
use hearth_proto::v1::{self, node_service_client::NodeServiceClient};
use tonic::{Response, Status};

pub use self::{metrics::PoolMetrics, purge::Purger};
use crate::{auth::TenantName, error::Error};

type Client = NodeServiceClient<PeerChannel>;

/// The workers, as the operator's commands reach them.
#[derive(Clone)]
pub struct Nodes {
    pub view: ClusterView,
    pub peers: Peers,
    pub tenants: Tenants,
}

impl Nodes {
    /// The tenant that an operator means, who need not name the only one.
    pub fn tenant(&self, name: &str) -> Result<TenantName, Error> {
        match &self.tenant_names()[..] {
            _ if !name.is_empty() => Ok(TenantName::unchecked(name)),
            [only] => Ok(TenantName::unchecked(only)),
            _ => {
                Err(Error::Invalid("there are several tenants: name one with --tenant".to_owned()))
            }
        }
    }

    pub fn tenant_names(&self) -> Vec<String> {
        self.quotas().into_iter().map(|(name, _)| name).collect()
    }

    /// With no tenants configured, there is the one that callers with no key are taken for.
    fn quotas(&self) -> Vec<(String, Quota)> {
        let mut quotas = self.tenants.quotas();
        quotas.extend(self.tenants.authenticate(None).map(|name| (name, Quota::default())));
        quotas
    }

    fn workers(&self) -> Vec<Member> {
        self.view.workers.borrow().clone()
    }

    async fn call<T, Answer: Future<Output = Result<Response<T>, Status>>>(
        &self,
        worker: &Member,
        patience: Duration,
        call: impl FnOnce(Client) -> Answer,
    ) -> Result<T, Status> {
        let answer = call(Client::new(self.peers.channel(&worker.address)?));
        let late = |_| Status::deadline_exceeded(format!("no answer within {patience:?}"));
        Ok(tokio::time::timeout(patience, answer).await.map_err(late)??.into_inner())
    }

    async fn call_all<T, Answer: Future<Output = Result<Response<T>, Status>>>(
        &self,
        patience: Duration,
        call: impl Fn(Client) -> Answer,
    ) -> Vec<(Member, Result<T, Status>)> {
        let workers = self.workers();
        let calls: Vec<_> = workers.iter().map(|to| self.call(to, patience, &call)).collect();
        let answers = join_all(calls).await;
        workers.into_iter().zip(answers).collect()
    }
}

pub fn unanswered(address: &str, role: &str, status: &Status) -> v1::Unanswered {
    // A failed connection says what went wrong only at the end of its chain.
    let sources = std::iter::successors(std::error::Error::source(status), |error| error.source());
    let cause = sources.last().map_or_else(|| status.message().to_owned(), ToString::to_string);
    v1::Unanswered { address: address.to_owned(), role: role.to_owned(), cause }
}
