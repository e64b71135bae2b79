//! Finds a session's *home*, the one gateway that stores it, by asking the other gateways. etcd has
//! no part in it.
//!
//! An id never gets a second home. Its creator holds a claim on the id while it asks every other
//! gateway, and each must answer that it neither has nor claims that id. Calls go to internal
//! ports, which forward nothing, so no call makes a second hop.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use hearth_cluster::{PeerChannel, Peers, Replica, Replicas};
use hearth_proto::v1::{self, Presence, home_service_client::HomeServiceClient};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tonic::{Code, Request, Status, metadata::MetadataMap};

use crate::{
    error::{Error, is_broken_connection},
    session::{Claim, Sessions, id_taken},
    store::SessionKey,
};

/// How long a call waits for a gateway that is restarting.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// Drawn anew each time, so that two gateways that claim one id fall out of step.
const PAUSE_MS: std::ops::Range<u64> = 20..200;
/// Past this many, all are forgotten, and each costs one more question.
const MAX_REMEMBERED: usize = 65_536;

pub struct Homes {
    pub replicas: Replicas,
    peers: Peers,
    /// The id of the gateway that last had each session.
    remembered: Mutex<HashMap<SessionKey, String>>,
}

/// The headers with a client's key, for another gateway to check for itself.
#[derive(Clone)]
pub struct Credentials(MetadataMap);

impl Credentials {
    pub fn of<T>(request: &Request<T>) -> Self {
        let mut headers = MetadataMap::new();
        for name in ["authorization", "x-api-key"] {
            if let Some(value) = request.metadata().get(name) {
                headers.insert(name, value.clone());
            }
        }
        Self(headers)
    }

    pub fn sign<T>(&self, message: T) -> Request<T> {
        Request::from_parts(self.0.clone(), Default::default(), message)
    }
}

impl Homes {
    pub fn new(replicas: Replicas, peers: Peers) -> Self {
        Self { replicas, peers, remembered: Mutex::default() }
    }

    pub fn others(&self) -> Result<Vec<Replica>, Status> {
        let early = || Error::Unavailable("this gateway has not reached etcd yet".to_owned());
        Ok(self.replicas.others().ok_or_else(early)?)
    }

    /// Makes one call to `replica`. Not reaching it is UNAVAILABLE, whatever the transport says.
    pub async fn call<T, Answer: Future<Output = Result<T, Status>>>(
        &self,
        replica: &Replica,
        call: impl FnOnce(PeerChannel) -> Answer,
    ) -> Result<T, Status> {
        let answer = call(self.peers.channel(&replica.address)?).await;
        answer.map_err(|status| or_unreachable(status, replica))
    }

    /// Where the session was last found. It may have been deleted there since.
    pub fn remembered(&self, key: &SessionKey) -> Option<Replica> {
        let id = self.remembered.lock().get(key).cloned()?;
        self.replicas.others()?.into_iter().find(|replica| replica.id == id)
    }

    /// The other gateway that has the session. `None` is certain: all have answered.
    pub async fn find(
        &self,
        key: &SessionKey,
        credentials: &Credentials,
    ) -> Result<Option<Replica>, Status> {
        let home = self.ask_all(key, credentials).await?.0;
        let mut remembered = self.remembered.lock();
        if remembered.len() == MAX_REMEMBERED {
            remembered.clear();
        }
        match &home {
            Some(home) => remembered.insert(key.clone(), home.id.clone()),
            None => remembered.remove(key),
        };
        Ok(home)
    }

    pub fn forget(&self, key: &SessionKey) {
        self.remembered.lock().remove(key);
    }

    /// Claims an id that is free on every gateway.
    pub async fn claim(
        &self,
        sessions: &Arc<Sessions>,
        key: &SessionKey,
        credentials: &Credentials,
    ) -> Result<Claim, Status> {
        patiently(|| async {
            let claim = sessions.claim(key).await?;
            match self.ask_all(key, credentials).await? {
                (Some(_), _) => Err(id_taken(key).into()),
                (None, true) => {
                    Err(Error::Unavailable("another gateway is creating it".to_owned()).into())
                }
                (None, false) => Ok(claim),
            }
        })
        .await
    }

    /// The gateway that has the session, or else whether one may be creating it.
    ///
    /// A session may move from one that has yet to answer to one that has. So all are asked again
    /// after a gateway that sends sessions away has said no.
    async fn ask_all(
        &self,
        key: &SessionKey,
        credentials: &Credentials,
    ) -> Result<(Option<Replica>, bool), Status> {
        let mut senders = HashSet::new();
        loop {
            let known_senders = senders.len();
            let answer = self.ask_once(key, credentials, &mut senders).await?;
            if answer.0.is_some() || senders.len() == known_senders {
                return Ok(answer);
            }
        }
    }

    async fn ask_once(
        &self,
        key: &SessionKey,
        credentials: &Credentials,
        senders: &mut HashSet<String>,
    ) -> Result<(Option<Replica>, bool), Status> {
        let own = self.replicas.own();
        let ask = |replica: Replica| async move {
            let request = credentials.sign(v1::FindSessionRequest {
                session_id: key.session_id.clone(),
                replica_id: replica.id.clone(),
                caller_id: own.id.clone(),
                caller_address: own.address.clone(),
            });
            let find =
                |channel| async { HomeServiceClient::new(channel).find_session(request).await };
            (self.call(&replica, find).await, replica)
        };
        let mut answers: FuturesUnordered<_> = self.others()?.into_iter().map(ask).collect();
        let (mut is_contested, mut failure) = (false, None);
        while let Some((answer, replica)) = answers.next().await {
            if answer.as_ref().is_ok_and(|answer| answer.get_ref().has_sent) {
                senders.insert(replica.id.clone());
            }
            match answer.map(|answer| answer.into_inner().presence()) {
                Ok(Presence::Held) => return Ok((Some(replica), false)),
                Ok(Presence::Absent) => {}
                Ok(Presence::Unspecified) => is_contested = true,
                Err(status) => failure = Some(status),
            }
        }
        failure.map_or(Ok((None, is_contested)), Err)
    }
}

/// Repeats `attempt` while it is UNAVAILABLE, for a bounded time.
pub async fn patiently<T, Attempt: Future<Output = Result<T, Status>>>(
    attempt: impl Fn() -> Attempt,
) -> Result<T, Status> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => {}
            answer => return answer,
        }
        sleep(Duration::from_millis(rand::random_range(PAUSE_MS))).await;
    }
}

/// Keeps a status that `replica` sent.
pub fn or_unreachable(status: Status, replica: &Replica) -> Status {
    if !is_broken_connection(&status) {
        return status;
    }
    let Replica { id, address, .. } = replica;
    Error::Unavailable(format!("gateway {id}, last seen at {address}, does not answer")).into()
}
