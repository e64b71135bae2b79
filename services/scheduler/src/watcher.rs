//! Feeds the fleet: one task follows the membership, and one for each member its block events.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use hearth_cluster::{Membership, Peers};
use hearth_proto::{
    Malformed,
    v1::{WatchBlocksRequest, WatchBlocksResponse, pool_service_client::PoolServiceClient},
};
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Status;

use crate::{
    fleet::{Fleet, Incarnation, Update},
    load::Load,
};

const RETRY_AFTER: Duration = Duration::from_millis(250);

pub struct Watchers {
    fleet: Arc<Mutex<Fleet>>,
    peers: Peers,
    tasks: HashMap<String, AbortOnDropHandle<()>>,
}

impl Watchers {
    /// The present members are placeable when this returns.
    pub fn spawn(
        fleet: Arc<Mutex<Fleet>>,
        peers: Peers,
        mut membership: Membership,
        shutdown: CancellationToken,
    ) {
        let mut watchers = Self { fleet, peers, tasks: HashMap::new() };
        watchers.reconcile(&mut membership);
        tokio::spawn(shutdown.run_until_cancelled_owned(async move {
            while membership.changed().await.is_ok() {
                watchers.reconcile(&mut membership);
            }
            // The membership is final, and its workers are still to be watched.
            std::future::pending::<()>().await;
        }));
    }

    fn reconcile(&mut self, membership: &mut Membership) {
        let mut fleet = self.fleet.lock();
        fleet.set_members(&membership.borrow_and_update());
        let mut running = std::mem::take(&mut self.tasks);
        for address in fleet.addresses() {
            let task = running.remove(&address).unwrap_or_else(|| {
                let watch = watch(self.fleet.clone(), self.peers.clone(), address.clone());
                AbortOnDropHandle::new(tokio::spawn(watch))
            });
            self.tasks.insert(address, task);
        }
    }
}

async fn watch(fleet: Arc<Mutex<Fleet>>, peers: Peers, address: String) {
    loop {
        let Err(status) = follow(&fleet, &peers, &address).await;
        tracing::debug!(address, %status, "lost a worker's block events");
        fleet.lock().disconnect(&address);
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// Applies one stream, until it breaks.
async fn follow(fleet: &Mutex<Fleet>, peers: &Peers, address: &str) -> Result<Infallible, Status> {
    let mut client = PoolServiceClient::new(peers.channel(address)?);
    let mut stream = client.watch_blocks(WatchBlocksRequest {}).await?.into_inner();
    while let Some(message) = stream.message().await? {
        let update = decode(message)?;
        fleet.lock().apply(address, update).map_err(|gap| Status::data_loss(gap.to_string()))?;
    }
    Err(Status::unavailable("the worker ended the stream"))
}

fn decode(message: WatchBlocksResponse) -> Result<Update, Malformed> {
    let load = message.load.unwrap_or_default();
    Ok(Update {
        incarnation: Incarnation(message.incarnation),
        sequence: message.sequence,
        reset: message.reset,
        events: message.events.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
        load: Load { prefills: load.prefills.into(), decodes: load.decodes.into() },
    })
}
