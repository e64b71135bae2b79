//! The credential that a cluster's own services show each other. It is never printed.

use std::fmt;

use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

const HEADER: &str = "hearth-cluster-secret";

/// Proves that a call comes from inside the cluster, where a request's tenant is taken on trust.
#[derive(Clone)]
pub struct ClusterSecret(AsciiMetadataValue);

impl ClusterSecret {
    /// Draws a secret for a cluster that lives in one process.
    pub fn random() -> Self {
        let digits = format!("{:032x}", rand::random::<u128>());
        let mut value = AsciiMetadataValue::try_from(digits).expect("hex digits are ASCII");
        value.set_sensitive(true);
        Self(value)
    }

    /// Rejects a request that does not carry this secret.
    pub(crate) fn check(&self, request: &Request<()>) -> Result<(), Status> {
        match request.metadata().get(HEADER) {
            Some(shown) if bool::from(shown.as_bytes().ct_eq(self.0.as_bytes())) => Ok(()),
            _ => Err(Status::unauthenticated("this port serves only the cluster's own members")),
        }
    }
}

/// Adds the secret to each outgoing call.
impl Interceptor for ClusterSecret {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(HEADER, self.0.clone());
        Ok(request)
    }
}

impl fmt::Debug for ClusterSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ClusterSecret").finish_non_exhaustive()
    }
}
