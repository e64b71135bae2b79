//! `GetStatus`: asks every member that this gateway knows, at once.

use std::time::Duration;

use futures::future::join_all;
use hearth_proto::v1;

use super::Port;

/// For a scheduler or another gateway, whose connection may have to be opened first.
const USUAL_WAIT: Duration = Duration::from_millis(500);

impl Port {
    pub(super) async fn status(&self, wait: Option<Duration>) -> v1::GetStatusResponse {
        let (gateway, replicas) = (&self.gateway, self.homes.as_ref().map(|homes| &homes.replicas));
        let others = replicas.and_then(|replicas| replicas.others()).unwrap_or_default();
        let others = others.into_iter().map(|replica| (replica.address, "gateway"));
        let schedulers = gateway.router.view().schedulers.borrow().clone();
        let schedulers = schedulers.into_iter().map(|address| (address, "scheduler"));
        let checks = others.chain(schedulers).map(|(address, role)| async move {
            let check = gateway.router.answers(address.clone());
            let answers = tokio::time::timeout(wait.unwrap_or(USUAL_WAIT), check).await == Ok(true);
            v1::MemberStatus { address, role: role.to_owned(), answers }
        });
        let (mut members, pool, readiness) =
            tokio::join!(join_all(checks), gateway.nodes.pool(wait), gateway.router.check_ready());

        let address = replicas.map(|replicas| replicas.own().address.clone()).unwrap_or_default();
        members.insert(0, v1::MemberStatus { address, role: "gateway".to_owned(), answers: true });
        let problem = gateway.pipeline.check_open().and(readiness).err();
        v1::GetStatusResponse {
            model: gateway.model.to_string(),
            problem: problem.map(|error| error.to_string()).unwrap_or_default(),
            members,
            pool: Some(pool),
        }
    }
}
