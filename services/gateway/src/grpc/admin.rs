//! `AdminService`.

use hearth_proto::v1::{
    self, admin_service_client::AdminServiceClient, admin_service_server::AdminService,
};
use tonic::{Request, Response, Status};

use super::Port;

#[tonic::async_trait]
impl AdminService for Port {
    async fn get_pool(
        &self,
        request: Request<v1::GetPoolRequest>,
    ) -> Result<Response<v1::GetPoolResponse>, Status> {
        self.identify(request)?;
        Ok(Response::new(v1::GetPoolResponse { tiers: self.gateway.router.pool_usage().await? }))
    }

    /// Any gateway may have served the turns, and the first that remembers them answers.
    async fn explain(
        &self,
        request: Request<v1::ExplainRequest>,
    ) -> Result<Response<v1::ExplainResponse>, Status> {
        let (caller, request) = self.authenticate(request)?;
        let own = self.gateway.pipeline.explain(&caller.tenant, &request.session);
        if let (Err(_), Some(homes)) = (&own, self.forwarding()) {
            for replica in homes.others()? {
                let request = caller.credentials.sign(request.clone());
                let explain =
                    |channel| async { AdminServiceClient::new(channel).explain(request).await };
                if let Ok(answer) = homes.call(&replica, explain).await {
                    return Ok(Response::new(answer.into_inner()));
                }
            }
        }
        Ok(Response::new(own?))
    }
}
