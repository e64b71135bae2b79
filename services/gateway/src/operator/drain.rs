//! `hearth drain WORKER`: finds the worker, and waits until it has drained.

use std::time::Duration;

use futures::future::join_all;
use hearth_cluster::Member;
use hearth_proto::v1;
use tonic::Status;

use super::{Client, Nodes};
use crate::routing::Router;

/// Well past a worker's own limit.
const PATIENCE: Duration = Duration::from_secs(60);

impl Nodes {
    /// Returns the worker's address.
    pub async fn drain(&self, name: &str, force: bool, router: &Router) -> Result<String, Status> {
        let workers = self.workers();
        let worker = find(&workers, name)?;
        let decodes = |member: &Member| member.role.decodes() && !member.draining;
        let model = |member: &Member| member.model.as_ref().map(|model| model.name.clone());
        let others = workers.iter().filter(|other| {
            decodes(other) && model(other) == model(worker) && other.address != worker.address
        });
        // One that has just died is still listed.
        let is_last = async || {
            let probes: Vec<_> =
                others.map(|other| router.answers(other.address.clone())).collect();
            !join_all(probes).await.contains(&true)
        };
        // A worker that shares its pool refuses for a better reason.
        if decodes(worker) && worker.transfer_address.is_some() && !force && is_last().await {
            let message = "no other worker decodes its model: add one first, or use --force";
            return Err(Status::failed_precondition(message));
        }
        let drain =
            |mut client: Client| async move { client.drain_node(v1::DrainNodeRequest {}).await };
        self.call(worker, PATIENCE, drain).await?;
        Ok(worker.address.clone())
    }
}

fn find<'a>(workers: &'a [Member], name: &str) -> Result<&'a Member, Status> {
    let is_meant = |worker: &&Member| {
        let host = worker.address.rsplit_once(':').map_or("", |(host, _)| host);
        let label = host.split('.').next().filter(|label| label.parse::<u8>().is_err());
        worker.address == name || host == name || label == Some(name)
    };
    match workers.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [worker] => Ok(worker),
        [] => Err(Status::not_found(format!("no worker is called {name:?}: see `hearth status`"))),
        _ => {
            Err(Status::invalid_argument(format!("several workers are on {name:?}: add the port")))
        }
    }
}
