//! `RetirementService` for operators, and `InheritanceService` between gateways.

use std::sync::Arc;

use futures::future::join_all;
use hearth_cluster::Replica;
use hearth_proto::v1::{
    self, inheritance_service_client::InheritanceServiceClient,
    inheritance_service_server::InheritanceService, retirement_service_server::RetirementService,
};
use tonic::{Request, Response, Status};

use super::Port;
use crate::{error::Error, retirement::choose, store::SessionKey};

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl RetirementService for Port {
    async fn retire_gateways(
        &self,
        request: Request<v1::RetireGatewaysRequest>,
    ) -> Answer<v1::RetireGatewaysResponse> {
        let (credentials, request) = self.authorize(request)?;
        let invalid = |message: &str| Error::Invalid(message.to_owned());
        let choice = request.choice.ok_or_else(|| invalid("`name` or `keep` is required"))?;
        let homes = self.homes.as_ref().ok_or_else(|| invalid("`hearth up` has one gateway"))?;
        let mut all = homes.others()?;
        all.push(homes.replicas.own().clone());
        let chosen = choose(&all, &choice)?;

        let leaving: Vec<_> = chosen.iter().map(|replica| replica.id.clone()).collect();
        let retire = |replica: Replica| {
            let (replica_id, leaving) = (replica.id.clone(), leaving.clone());
            let request = credentials.sign(v1::RetireRequest { replica_id, leaving });
            let retire =
                |channel| async { InheritanceServiceClient::new(channel).retire(request).await };
            async move { homes.call(&replica, retire).await.map(Response::into_inner) }
        };
        let gateways = join_all(chosen.into_iter().map(retire)).await;
        let gateways = gateways.into_iter().collect::<Result<_, _>>()?;
        Ok(Response::new(v1::RetireGatewaysResponse { gateways }))
    }
}

/// Each piece of work has a task of its own, so that a caller who hangs up leaves no half of it.
#[tonic::async_trait]
impl InheritanceService for Port {
    async fn retire(&self, request: Request<v1::RetireRequest>) -> Answer<v1::RetiredGateway> {
        let (_, request) = self.authorize(request)?;
        let (homes, retirement) = self.addressed_as(&request.replica_id)?;
        let moved = tokio::spawn(Arc::clone(retirement).retire(request.leaving));
        let moved_sessions = moved.await.map_err(|error| Error::Internal(error.to_string()))??;
        let Replica { id, address, .. } = homes.replicas.own().clone();
        Ok(Response::new(v1::RetiredGateway { id, address, moved_sessions }))
    }

    async fn sound(&self, request: Request<v1::SoundRequest>) -> Answer<v1::SoundResponse> {
        let request = request.into_inner();
        let (_, retirement) = self.addressed_as(&request.replica_id)?;
        let mut holds_any = false;
        for key in request.sessions.iter().map(SessionKey::from) {
            holds_any |= self.gateway.sessions.presence(key).await? == v1::Presence::Held;
        }
        let retiring = retirement.is_retiring() || self.gateway.pipeline.check_open().is_err();
        Ok(Response::new(v1::SoundResponse { retiring, holds_any }))
    }

    async fn adopt(&self, request: Request<v1::AdoptRequest>) -> Answer<v1::AdoptResponse> {
        let request = request.into_inner();
        let retirement = Arc::clone(self.addressed_as(&request.replica_id)?.1);
        // A gateway that stops must know whether it has sessions, so it waits for this too.
        let running = self.gateway.pipeline.running.token();
        let is_stopping = self.gateway.pipeline.check_open().is_err();
        let purger = Arc::clone(&self.gateway.purger);
        let parcel = request.parcel.unwrap_or_default();
        let adopted = tokio::spawn(async move {
            let _running = running;
            let keys: Vec<_> = parcel.sessions.iter().map(SessionKey::from).collect();
            retirement.adopt(parcel, is_stopping).await?;
            Ok::<_, Status>(purger.screen(&keys).await?)
        });
        adopted.await.map_err(|error| Error::Internal(error.to_string()))??;
        Ok(Response::new(v1::AdoptResponse {}))
    }
}
