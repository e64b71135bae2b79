//! Takes a call to its session's home, and answers other gateways that look for one.

use std::sync::Arc;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use hearth_cluster::{PeerChannel, Replica};
use hearth_proto::v1::{
    self, Presence, home_service_server::HomeService, session_service_client::SessionServiceClient,
};
use rand::seq::IndexedRandom;
use tokio::sync::mpsc;
use tonic::{Code, Request, Response, Status, Streaming};

use super::{Caller, Port};
use crate::{
    error::Error,
    homes::{Homes, or_unreachable, patiently},
    retirement::Retirement,
    store::SessionKey,
};

/// More than any window has tokens. The queue takes memory only for what waits in it.
const MAX_RELAYED_EVENTS: usize = 1 << 22;

pub type Events = BoxStream<'static, Result<v1::SendTurnResponse, Status>>;
pub type Client = SessionServiceClient<PeerChannel>;

/// The client decides how large an answer it takes.
pub fn client(channel: PeerChannel) -> Client {
    SessionServiceClient::new(channel).max_decoding_message_size(usize::MAX)
}

impl Port {
    /// `None` if this port answers everything itself.
    pub(super) fn forwarding(&self) -> Option<&Homes> {
        let homes = self.homes.as_deref().filter(|_| !self.is_internal)?;
        homes.replicas.others().is_none_or(|others| !others.is_empty()).then_some(homes)
    }

    /// Refuses a call that was meant for an earlier owner of this address.
    pub(super) fn addressed_as(&self, id: &str) -> Result<(&Homes, &Arc<Retirement>), Error> {
        let parts = self.homes.as_deref().zip(self.retirement.as_ref());
        parts.filter(|(homes, _)| homes.replicas.own().id == id).ok_or_else(|| {
            Error::Unavailable(format!("gateway {id} is down, and another has its address"))
        })
    }

    /// Makes `call` at the session's home, if that is another gateway. It may be made again after
    /// a failure on the way. Otherwise the session stays here for as long as `caller` lives.
    pub(super) async fn at_home<Message: Clone, T, Answer>(
        &self,
        caller: &Caller,
        key: &SessionKey,
        message: &Message,
        call: impl Fn(Client, Request<Message>) -> Answer,
    ) -> Result<Option<(T, Replica)>, Status>
    where
        Answer: Future<Output = Result<Response<T>, Status>>,
    {
        let Some((homes, retirement)) = self.homes.as_deref().zip(self.retirement.as_ref()) else {
            return Ok(None);
        };
        let call_at = |home: Replica| async {
            let request = caller.credentials.sign(message.clone());
            let answer = homes.call(&home, |channel| call(client(channel), request)).await?;
            Ok::<_, Status>(Some((answer.into_inner(), home)))
        };
        self.patiently(|| async {
            if let Some(home) = self.forwarding().and_then(|homes| homes.remembered(key)) {
                match call_at(home).await {
                    Err(status) if matches!(status.code(), Code::NotFound | Code::Unavailable) => {
                        homes.forget(key);
                    }
                    answer => return answer,
                }
            }
            let pass = retirement.enter(key).await?;
            let may_be_elsewhere = self.forwarding().is_some() || retirement.has_sent();
            if may_be_elsewhere
                && self.gateway.sessions.presence(key.clone()).await? != Presence::Held
            {
                if self.is_internal {
                    return Err(Error::Unavailable("the session has moved".to_owned()).into());
                }
                if let Some(home) = homes.find(key, &caller.credentials).await? {
                    drop(pass);
                    return call_at(home).await;
                }
            }
            caller.pass.get_or_init(|| pass);
            Ok(None)
        })
        .await
    }

    /// Creates the session on another gateway, if this one is retiring. Otherwise it does not begin
    /// to for as long as `caller` lives.
    pub(super) async fn at_heir(
        &self,
        caller: &Caller,
        message: &v1::CreateSessionRequest,
    ) -> Result<Option<v1::CreateSessionResponse>, Status> {
        let Some((homes, retirement)) = self.homes.as_deref().zip(self.retirement.as_ref()) else {
            return Ok(None);
        };
        let retiring = || Error::Unavailable("this gateway takes no new sessions".to_owned());
        self.patiently(|| async {
            if let Some(pass) = retirement.admit().await {
                caller.pass.get_or_init(|| pass);
                return Ok(None);
            }
            let heirs = if self.is_internal { Vec::new() } else { retirement.candidates()? };
            let heir = heirs.choose(&mut rand::rng()).ok_or_else(retiring)?;
            let request = caller.credentials.sign(message.clone());
            let create = |channel| async { client(channel).create_session(request).await };
            Ok(Some(homes.call(heir, create).await?.into_inner()))
        })
        .await
    }

    /// On the internal port, it is the calling gateway that tries again, and elsewhere.
    async fn patiently<T, Attempt: Future<Output = Result<T, Status>>>(
        &self,
        attempt: impl Fn() -> Attempt,
    ) -> Result<T, Status> {
        if self.is_internal { attempt().await } else { patiently(attempt).await }
    }
}

/// All forwarded turns share one connection, whose flow control a slow client would use up. So the
/// events are read as they come, into a queue with room for a whole reply.
pub fn relay(mut events: Streaming<v1::SendTurnResponse>, home: Replica) -> Response<Events> {
    let (sender, mut receiver) = mpsc::channel(MAX_RELAYED_EVENTS);
    tokio::spawn(async move {
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                () = sender.closed() => return,
            };
            let Some(event) = event else { return };
            let event = event.map(Box::new).map_err(|status| or_unreachable(status, &home));
            drop(sender.send(event).await);
        }
    });
    let events = stream::poll_fn(move |context| receiver.poll_recv(context));
    Response::new(events.map_ok(|event| *event).boxed())
}

#[tonic::async_trait]
impl HomeService for Port {
    async fn find_session(
        &self,
        request: Request<v1::FindSessionRequest>,
    ) -> Result<Response<v1::FindSessionResponse>, Status> {
        let (caller, request) = self.authenticate(request)?;
        let v1::FindSessionRequest { session_id, replica_id, caller_id, caller_address } = request;
        let (Homes { replicas, .. }, retirement) = self.addressed_as(&replica_id)?;
        // Before the answer, so that any later claim on this id is checked with the caller.
        replicas.learn(Replica {
            id: caller_id,
            address: caller_address,
            ..replicas.own().clone()
        });
        let key = caller.session("session_id", &session_id)?;
        let presence = self.gateway.sessions.presence(key).await?;
        Ok(Response::new(v1::FindSessionResponse {
            presence: presence.into(),
            has_sent: retirement.has_sent(),
        }))
    }
}
