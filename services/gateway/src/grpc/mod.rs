//! The gRPC services. Every call is authenticated before anything else, on either port.

mod admin;
mod forward;
mod purge;
mod retirement;
mod sessions;
mod status;

use std::sync::{Arc, OnceLock};

use axum::{
    extract::{self, State},
    middleware::{self, Next},
    response::Response,
};
use hearth_proto::v1::{
    admin_service_server::AdminServiceServer, home_service_server::HomeServiceServer,
    inheritance_service_server::InheritanceServiceServer,
    retirement_service_server::RetirementServiceServer,
    session_service_server::SessionServiceServer,
};
use tonic::{
    Request, Status,
    service::{Interceptor, Routes, interceptor::InterceptedService},
};

use crate::{
    Gateway,
    auth::{Identity, TenantName},
    error::Error,
    homes::{Credentials, Homes},
    intake,
    retirement::{Pass, Retirement},
    store::SessionKey,
};

const MAX_ID_BYTES: usize = 256;
/// A tool's result may be far larger than what the model is shown of it.
const MAX_REQUEST_BYTES: usize = 32 << 20;

/// One port of a gateway.
#[derive(Clone)]
pub struct Port {
    pub gateway: Gateway,
    /// `None` if there can be no other gateway.
    pub homes: Option<Arc<Homes>>,
    /// `None` if there can be no other gateway.
    pub retirement: Option<Arc<Retirement>>,
    /// Other gateways call it, and it answers only for its own sessions.
    pub is_internal: bool,
}

/// A client whose key has been checked.
struct Caller {
    tenant: TenantName,
    credentials: Credentials,
    /// Keeps a retirement from overtaking the call.
    pass: OnceLock<Pass>,
}

impl Port {
    pub fn routes(self) -> Routes {
        let sessions =
            SessionServiceServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
        let routes = Routes::new(self.guard(sessions))
            .add_service(self.guard(AdminServiceServer::new(self.clone())));
        if !self.is_internal {
            let routes = routes.add_service(self.guard(RetirementServiceServer::new(self.clone())));
            let intake = middleware::from_fn_with_state(self.gateway, take_in);
            return routes.into_axum_router().layer(intake).into();
        }
        // A parcel holds at least one whole family, however large.
        let inheritance =
            InheritanceServiceServer::new(self.clone()).max_decoding_message_size(usize::MAX);
        routes.add_service(inheritance).add_service(HomeServiceServer::new(self))
    }

    /// Turns away a caller with no key by its headers. Decoding its message could take gigabytes.
    fn guard<S>(&self, service: S) -> InterceptedService<S, impl Interceptor + Clone + use<S>> {
        let tenants = self.gateway.tenants.clone();
        InterceptedService::new(service, move |request: Request<()>| {
            Identity::authenticate(&tenants, request.metadata().as_ref())?;
            Ok(request)
        })
    }

    /// A tenant, within its rate. A forwarded call was counted where it came in.
    fn authenticate<T>(&self, request: Request<T>) -> Result<(Caller, T), Error> {
        let (caller, message) = self.recognize(request)?;
        if !self.is_internal {
            self.gateway.admit(&caller.tenant)?;
        }
        Ok((caller, message))
    }

    /// A tenant, whatever its rate.
    fn recognize<T>(&self, request: Request<T>) -> Result<(Caller, T), Error> {
        let tenant = TenantName::authenticate(&self.gateway.tenants, request.metadata().as_ref())?;
        let caller =
            Caller { tenant, credentials: Credentials::of(&request), pass: OnceLock::new() };
        Ok((caller, request.into_inner()))
    }

    /// An operator or a tenant.
    fn identify<T>(&self, request: Request<T>) -> Result<(Identity, Credentials, T), Error> {
        let identity = Identity::authenticate(&self.gateway.tenants, request.metadata().as_ref())?;
        Ok((identity, Credentials::of(&request), request.into_inner()))
    }

    /// An operator.
    fn authorize<T>(&self, request: Request<T>) -> Result<(Credentials, T), Error> {
        match self.identify(request)? {
            (Identity::Operator, credentials, message) => Ok((credentials, message)),
            (Identity::Tenant(_), ..) => Err(Error::NotOperator),
        }
    }
}

impl Caller {
    fn session(&self, field: &str, session_id: &str) -> Result<SessionKey, Error> {
        check_id(field, session_id)?;
        Ok(SessionKey { tenant: self.tenant.clone(), session_id: session_id.to_owned() })
    }
}

async fn take_in(
    State(gateway): State<Gateway>,
    request: extract::Request,
    next: Next,
) -> Response {
    let served = intake::serve(gateway, request, next).await;
    served.unwrap_or_else(|refusal| Status::from(refusal).into_http())
}

/// An HTTP client may have put any characters in it, and the operator must still reach that session.
fn check_session_name(name: &str) -> Result<(), Error> {
    if name.is_empty() || name.len() > MAX_ID_BYTES {
        return Err(Error::Invalid(format!("`session` must have 1 to {MAX_ID_BYTES} bytes")));
    }
    Ok(())
}

fn check_id(field: &str, id: &str) -> Result<(), Error> {
    if id.is_empty() || id.len() > MAX_ID_BYTES || id.contains(char::is_control) {
        return Err(Error::Invalid(format!(
            "`{field}` must have 1 to {MAX_ID_BYTES} bytes and no control characters"
        )));
    }
    Ok(())
}
