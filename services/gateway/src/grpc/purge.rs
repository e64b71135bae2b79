//! `PurgeData`. Gateways go first, so that the turns which hold a stored session's blocks have ended
//! by the time that the workers sweep.

use std::time::{Duration, UNIX_EPOCH};

use hearth_cluster::{Purge, Replica};
use hearth_proto::v1;
use tonic::Status;

use super::{
    Port,
    admin::{Client, ask},
    check_id, check_session_name,
};
use crate::{auth::TenantName, homes::Credentials, operator::unanswered};

const ETCD_PATIENCE: Duration = Duration::from_secs(5);

impl Port {
    pub(super) async fn purge(
        self,
        credentials: Credentials,
        request: v1::PurgeDataRequest,
    ) -> Result<v1::PurgeDataResponse, Status> {
        let tenant = self.gateway.nodes.tenant(&request.tenant)?;
        check_id("tenant", tenant.as_str())?;
        request.session.as_deref().map_or(Ok(()), check_session_name)?;
        let request = v1::PurgeDataRequest { tenant: tenant.as_str().to_owned(), ..request };
        let purger = &self.gateway.purger;
        if self.is_internal && !request.is_trial {
            let v1::PurgeDataRequest { tenant, session, unix_ms, .. } = request;
            purger.carry_out(Purge { tenant, session, unix_ms }).await?;
            return Ok(v1::PurgeDataResponse::default());
        }
        let found = self.find_subject(&credentials, &tenant, &request).await?;
        if request.is_trial {
            return Ok(found);
        }

        let v1::Purge { tenant, session, .. } = found.purge.clone().unwrap_or_default();
        let now_unix_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let purge = purger.heard.draft(tenant, session, now_unix_ms);
        purger.carry_out(purge.clone()).await?;
        let Purge { tenant, session, unix_ms } = purge.clone();
        let request = v1::PurgeDataRequest { tenant, session, unix_ms, is_trial: false };
        let (mut finished, mut pending) = (1, Vec::new());
        for (replica, answer) in self.ask_every_gateway(&credentials, &request).await? {
            match answer {
                Ok(_) => finished += 1,
                Err(status) => pending.push(unanswered(&replica.address, "gateway", &status)),
            }
        }
        let sent = v1::Purge { tenant: request.tenant, session: request.session, unix_ms };
        let (workers, late_workers) = self.gateway.nodes.purge(&sent).await;
        pending.extend(late_workers);
        if tokio::time::timeout(ETCD_PATIENCE, purger.heard.recorded(&purge)).await.is_err() {
            pending.push(unanswered("", "etcd", &Status::unavailable("it has not recorded it")));
        }
        tracing::info!(tenant = purge.tenant, session = ?purge.session, "an operator purged");
        let finished = finished + workers as u32;
        Ok(v1::PurgeDataResponse { purge: Some(sent), finished, pending, ..found })
    }

    /// A purge is the whole cluster's, so the gateways of other models count too.
    async fn ask_every_gateway(
        &self,
        credentials: &Credentials,
        request: &v1::PurgeDataRequest,
    ) -> Result<Vec<(Replica, Result<v1::PurgeDataResponse, Status>)>, Status> {
        let Some(homes) = self.homes.as_deref().filter(|_| !self.is_internal) else {
            return Ok(Vec::new());
        };
        let gateways = [homes.others()?, homes.replicas.of_other_models()].concat();
        Ok(ask(homes, gateways, credentials, request, purge_data).await)
    }

    /// What the gateways that answer know of the tenant or the session.
    async fn find_subject(
        &self,
        credentials: &Credentials,
        tenant: &TenantName,
        request: &v1::PurgeDataRequest,
    ) -> Result<v1::PurgeDataResponse, Status> {
        let gateway = &self.gateway;
        let asked = request.session.as_deref();
        let remembered = asked.and_then(|name| gateway.pipeline.explain(tenant, name).ok());
        let mut is_known = match asked {
            Some(_) => remembered.is_some(),
            None => gateway.nodes.tenant_names().contains(&request.tenant),
        };
        // The id of a response stands for its session.
        let mut session = remembered.map(|found| found.session).or(request.session.clone());
        let own = gateway.sessions.keys(tenant.as_str(), session.as_deref()).await?;
        let mut stored_sessions = own.len() as u64;

        let trial = v1::PurgeDataRequest { is_trial: true, ..request.clone() };
        let answers = self.ask_every_gateway(credentials, &trial).await?;
        for other in answers.into_iter().filter_map(|(_, answer)| answer.ok()) {
            stored_sessions += other.stored_sessions;
            if other.is_known && !is_known {
                is_known = true;
                session = other.purge.and_then(|purge| purge.session).or(session);
            }
        }
        Ok(v1::PurgeDataResponse {
            purge: Some(v1::Purge { tenant: request.tenant.clone(), session, unix_ms: 0 }),
            is_known: is_known || stored_sessions > 0,
            stored_sessions,
            ..Default::default()
        })
    }
}

async fn purge_data(
    mut other: Client,
    request: tonic::Request<v1::PurgeDataRequest>,
) -> Result<tonic::Response<v1::PurgeDataResponse>, Status> {
    other.purge_data(request).await
}
