//! `AdminService`. What one gateway does not know, it asks the others of its model.

use std::time::Duration;

use futures::future::join_all;
use hearth_cluster::{PeerChannel, Replica};
use hearth_proto::v1::{
    self, admin_service_client::AdminServiceClient, admin_service_server::AdminService,
};
use tonic::{Code, Request, Response, Status};

use super::{Port, check_session_name};
use crate::{
    Gateway,
    auth::Identity,
    homes::{Credentials, Homes, patiently},
    session::merge_pages,
};

type Answer<Message> = Result<Response<Message>, Status>;
pub(super) type Client = AdminServiceClient<PeerChannel>;

/// Past what any call of another gateway waits for by itself.
const PATIENCE: Duration = Duration::from_secs(40);

#[tonic::async_trait]
impl AdminService for Port {
    async fn get_pool(&self, request: Request<v1::GetPoolRequest>) -> Answer<v1::GetPoolResponse> {
        let (identity, _, request) = self.identify(request)?;
        let mut pool = self.gateway.nodes.pool(wait(request.wait_ms)).await;
        if let Identity::Tenant(tenant) = identity {
            pool.tenants.retain(|usage| usage.name == tenant.as_str());
            pool.nodes = Vec::new();
            pool.evictions = Vec::new();
            // A tenant learns how many workers the figures leave out, and not where they are.
            pool.silent.fill(v1::Unanswered::default());
        }
        Ok(Response::new(pool))
    }

    async fn get_status(
        &self,
        request: Request<v1::GetStatusRequest>,
    ) -> Answer<v1::GetStatusResponse> {
        let (_, request) = self.authorize(request)?;
        Ok(Response::new(self.status(wait(request.wait_ms)).await))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Answer<v1::ExplainResponse> {
        let (caller, request) = self.authenticate(request)?;
        let own = self.gateway.pipeline.explain(&caller.tenant, &request.session);
        let call = |mut other: Client, request| async move { other.explain(request).await };
        // Any gateway may have served any of its turns.
        let others = self.ask_others(&caller.credentials, &request, call).await.unwrap_or_default();
        let others = others.into_iter().filter_map(|(_, answer)| answer.ok());
        let latest = |found: &v1::ExplainResponse| found.turns.last().map(|turn| turn.unix_seconds);
        let newest = others.chain(own.clone()).max_by_key(latest);
        Ok(Response::new(newest.map_or(own, Ok)?))
    }

    async fn list_tenant_sessions(
        &self,
        request: Request<v1::ListTenantSessionsRequest>,
    ) -> Answer<v1::ListSessionsResponse> {
        let (credentials, request) = self.authorize(request)?;
        let (tenant, page) = (self.gateway.nodes.tenant(&request.tenant)?, request.page.clone());
        let page = page.unwrap_or_default();
        let mut pages = vec![self.gateway.sessions.list(tenant, &page).await?];
        let call =
            |mut other: Client, request| async move { other.list_tenant_sessions(request).await };
        let all = || async {
            let answers = self.ask_others(&credentials, &request, call).await?;
            answers.into_iter().map(|(_, answer)| answer).collect::<Result<Vec<_>, _>>()
        };
        pages.extend(patiently(all).await?);
        Ok(Response::new(merge_pages(pages, &page)))
    }

    async fn pin_session(
        &self,
        request: Request<v1::PinSessionRequest>,
    ) -> Answer<v1::PinSessionResponse> {
        let (credentials, request) = self.authorize(request)?;
        let tenant = self.gateway.nodes.tenant(&request.tenant)?;
        check_session_name(&request.session)?;
        let own = match self.gateway.pipeline.latest_blocks(&tenant, &request.session) {
            Ok(blocks) => self.gateway.nodes.pin(&tenant, &blocks.ids, request.seconds).await,
            Err(error) => Err(error.into()),
        };
        // Each gateway may have served a later turn of it.
        let call = |mut other: Client, request| async move { other.pin_session(request).await };
        let others = self.ask_others(&credentials, &request, call).await?;
        let others = others.into_iter().map(|(_, answer)| answer).filter(is_verdict);
        let answers = [own].into_iter().chain(others).max_by_key(|answer| match answer {
            Ok(pinned) => pinned.tokens,
            Err(status) if status.code() == Code::NotFound => 0,
            Err(_) => u64::MAX,
        });
        answers.expect("its own is among them").map(Response::new)
    }

    async fn purge_data(
        &self,
        request: Request<v1::PurgeDataRequest>,
    ) -> Answer<v1::PurgeDataResponse> {
        let (credentials, request) = self.authorize(request)?;
        // It goes on if the operator hangs up.
        let purge = tokio::spawn(self.clone().purge(credentials, request));
        purge.await.map_err(|error| Status::internal(error.to_string()))?.map(Response::new)
    }

    async fn drain_worker(
        &self,
        request: Request<v1::DrainWorkerRequest>,
    ) -> Answer<v1::DrainWorkerResponse> {
        let (_, request) = self.authorize(request)?;
        let Gateway { nodes, router, .. } = &self.gateway;
        let address = nodes.drain(&request.worker, request.force, router).await?;
        Ok(Response::new(v1::DrainWorkerResponse { address }))
    }
}

impl Port {
    /// Makes `call` on every other gateway at once, and on none if another has called this one.
    pub(super) async fn ask_others<Message: Clone, T, Call: Future<Output = Answer<T>>>(
        &self,
        credentials: &Credentials,
        message: &Message,
        call: impl Fn(Client, Request<Message>) -> Call,
    ) -> Result<Vec<(Replica, Result<T, Status>)>, Status> {
        let Some(homes) = self.forwarding() else { return Ok(Vec::new()) };
        Ok(ask(homes, homes.others()?, credentials, message, call).await)
    }
}

pub(super) async fn ask<Message: Clone, T, Call: Future<Output = Answer<T>>>(
    homes: &Homes,
    gateways: Vec<Replica>,
    credentials: &Credentials,
    message: &Message,
    call: impl Fn(Client, Request<Message>) -> Call,
) -> Vec<(Replica, Result<T, Status>)> {
    let call = &call;
    let calls = gateways.into_iter().map(|replica| async move {
        let request = credentials.sign(message.clone());
        let answer = homes.call(&replica, |channel| call(Client::new(channel), request));
        let answer = tokio::time::timeout(PATIENCE, answer).await;
        let answer = answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")));
        (replica, answer.map(Response::into_inner))
    });
    join_all(calls).await
}

/// Whether another gateway's answer says anything of the session.
fn is_verdict<T>(answer: &Result<T, Status>) -> bool {
    let code = answer.as_ref().err().map(Status::code);
    matches!(code, None | Some(Code::ResourceExhausted | Code::FailedPrecondition))
}

fn wait(wait_ms: u32) -> Option<Duration> {
    (wait_ms > 0).then(|| Duration::from_millis(wait_ms.into()))
}
