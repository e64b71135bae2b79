//! `SessionService`: each call is checked, and then forwarded or answered here.

use std::time::Instant;

use futures::{StreamExt, TryStreamExt, future::try_join_all};
use hearth_cluster::Replica;
use hearth_proto::v1::{self, session_service_server::SessionService};
use tonic::{Request, Response, Status};

use super::{
    Caller, Port, check_id,
    forward::{Client, Events, client, relay},
};
use crate::{
    homes::patiently,
    intake::Receipt,
    session::{Feed, Origin, merge_pages},
};

type Answer<T> = Result<Response<T>, Status>;

impl Port {
    /// A drawn id is new everywhere, so it can be had while other gateways are down.
    async fn create(
        &self,
        caller: &Caller,
        id: &str,
        origin: Origin,
    ) -> Result<v1::Session, Status> {
        let sessions = &self.gateway.sessions;
        let drawn = id.is_empty().then(|| uuid::Uuid::new_v4().to_string());
        let key = caller.session("session_id", drawn.as_deref().unwrap_or(id))?;
        let claim = match &self.homes {
            Some(homes) if drawn.is_none() => {
                homes.claim(sessions, &key, &caller.credentials).await?
            }
            _ => sessions.claim(&key).await?,
        };
        Ok(sessions.create(claim, origin).await?)
    }
}

#[tonic::async_trait]
impl SessionService for Port {
    type SendTurnStream = Events;
    type ResumeTurnStream = Events;

    async fn create_session(
        &self,
        request: Request<v1::CreateSessionRequest>,
    ) -> Answer<v1::CreateSessionResponse> {
        let (caller, request) = self.authenticate(request)?;
        if let Some(answer) = self.at_heir(&caller, &request).await? {
            return Ok(Response::new(answer));
        }
        let session =
            self.create(&caller, &request.session_id.clone(), Origin::New(request)).await?;
        Ok(Response::new(v1::CreateSessionResponse { session: Some(session) }))
    }

    async fn fork_session(
        &self,
        request: Request<v1::ForkSessionRequest>,
    ) -> Answer<v1::ForkSessionResponse> {
        let (caller, request) = self.authenticate(request)?;
        let parent = caller.session("parent_id", &request.parent_id)?;
        let call = |mut home: Client, request| async move { home.fork_session(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &parent, &request, call).await? {
            return Ok(Response::new(answer));
        }
        let origin = Origin::Fork { parent, ttl_seconds: request.ttl_seconds };
        let session = self.create(&caller, &request.session_id, origin).await?;
        Ok(Response::new(v1::ForkSessionResponse { session: Some(session) }))
    }

    async fn send_turn(&self, request: Request<v1::SendTurnRequest>) -> Answer<Events> {
        let (received, receipt) = (Instant::now(), Receipt::of(request.extensions()));
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        check_id("turn_id", &request.turn_id)?;
        let call = |mut home: Client, request| async move { home.send_turn(request).await };
        if let Some((events, home)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(relay(events, home));
        }
        let feed = self.gateway.sessions.send_turn(key, request, received).await?;
        if let Some(receipt) = receipt {
            // The turn keeps its messages until it is stored, also if the client hangs up.
            let feed = feed.clone();
            tokio::spawn(async move { (feed.result().await, receipt) });
        }
        stream(feed, 0)
    }

    async fn resume_turn(&self, request: Request<v1::ResumeTurnRequest>) -> Answer<Events> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        check_id("turn_id", &request.turn_id)?;
        let call = |mut home: Client, request| async move { home.resume_turn(request).await };
        if let Some((events, home)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(relay(events, home));
        }
        stream(self.gateway.sessions.resume(key, request.turn_id).await?, request.after_event)
    }

    async fn get_session(
        &self,
        request: Request<v1::GetSessionRequest>,
    ) -> Answer<v1::GetSessionResponse> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        let call = |mut home: Client, request| async move { home.get_session(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(Response::new(answer));
        }
        Ok(Response::new(self.gateway.sessions.read(key, request).await?))
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> Answer<v1::ListSessionsResponse> {
        let (caller, request) = self.authenticate(request)?;
        if !request.page_token.is_empty() {
            check_id("page_token", &request.page_token)?;
        }
        let mut pages = vec![self.gateway.sessions.list(caller.tenant.clone(), &request).await?];
        if let Some(homes) = self.forwarding() {
            let list = |replica: Replica| {
                let request = caller.credentials.sign(request.clone());
                let list = |channel| async { client(channel).list_sessions(request).await };
                async move { homes.call(&replica, list).await.map(Response::into_inner) }
            };
            let all = || async { try_join_all(homes.others()?.into_iter().map(list)).await };
            pages.extend(patiently(all).await?);
        }
        Ok(Response::new(merge_pages(pages, &request)))
    }

    async fn close_session(
        &self,
        request: Request<v1::CloseSessionRequest>,
    ) -> Answer<v1::CloseSessionResponse> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        let call = |mut home: Client, request| async move { home.close_session(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(Response::new(answer));
        }
        let session = self.gateway.sessions.close(key).await?;
        Ok(Response::new(v1::CloseSessionResponse { session: Some(session) }))
    }

    async fn delete_session(
        &self,
        request: Request<v1::DeleteSessionRequest>,
    ) -> Answer<v1::DeleteSessionResponse> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        let call = |mut home: Client, request| async move { home.delete_session(request).await };
        if self.at_home(&caller, &key, &request, call).await?.is_none() {
            self.gateway.sessions.delete(key).await?;
        }
        Ok(Response::new(v1::DeleteSessionResponse {}))
    }

    async fn cancel_turn(
        &self,
        request: Request<v1::CancelTurnRequest>,
    ) -> Answer<v1::CancelTurnResponse> {
        // A tenant that is over its rate can still stop what it has started.
        let (caller, request) = self.recognize(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        check_id("turn_id", &request.turn_id)?;
        let call = |mut home: Client, request| async move { home.cancel_turn(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(Response::new(answer));
        }
        let result = self.gateway.sessions.cancel(key, request.turn_id).await?;
        Ok(Response::new(v1::CancelTurnResponse { result: Some(result) }))
    }

    async fn compact_session(
        &self,
        request: Request<v1::CompactSessionRequest>,
    ) -> Answer<v1::CompactSessionResponse> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        let call = |mut home: Client, request| async move { home.compact_session(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(Response::new(answer));
        }
        let compaction = self.gateway.sessions.compact(key, request).await?;
        Ok(Response::new(v1::CompactSessionResponse { compaction }))
    }

    async fn clear_session(
        &self,
        request: Request<v1::ClearSessionRequest>,
    ) -> Answer<v1::ClearSessionResponse> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        let call = |mut home: Client, request| async move { home.clear_session(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(Response::new(answer));
        }
        let compaction = Some(self.gateway.sessions.clear(key, request.sections).await?);
        Ok(Response::new(v1::ClearSessionResponse { compaction }))
    }

    async fn clear_results(
        &self,
        request: Request<v1::ClearResultsRequest>,
    ) -> Answer<v1::ClearResultsResponse> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        let call = |mut home: Client, request| async move { home.clear_results(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(Response::new(answer));
        }
        let compaction = self.gateway.sessions.clear_results(key, request).await?;
        Ok(Response::new(v1::ClearResultsResponse { compaction }))
    }

    async fn read_result(
        &self,
        request: Request<v1::ReadResultRequest>,
    ) -> Answer<v1::ReadResultResponse> {
        let (caller, request) = self.authenticate(request)?;
        let key = caller.session("session_id", &request.session_id)?;
        let call = |mut home: Client, request| async move { home.read_result(request).await };
        if let Some((answer, _)) = self.at_home(&caller, &key, &request, call).await? {
            return Ok(Response::new(answer));
        }
        Ok(Response::new(self.gateway.sessions.read_result(key, request).await?))
    }
}

fn stream(feed: Feed, after_event: u32) -> Answer<Events> {
    Ok(Response::new(feed.events_after(after_event)?.map_err(Status::from).boxed()))
}
