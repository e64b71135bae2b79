//! The credential that a cluster's own services show each other. It is never printed.

use std::fmt;

use hearth_kvstore::transfer;
use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

const HEADER: &str = "hearth-cluster-secret";

/// Shorter ones could be guessed from a signed record.
const LEAST_BYTES: usize = 16;

/// A secret that is too short.
#[derive(Debug, thiserror::Error)]
#[error(
    "the cluster secret needs at least {LEAST_BYTES} characters; `openssl rand -hex 32` makes one"
)]
pub struct WeakSecret;

/// Proves that a call comes from inside the cluster, where a request's tenant is taken on trust.
///
/// Each use has a key of its own, so what one of them shows on the wire opens no other.
#[derive(Clone)]
pub struct ClusterSecret {
    header: AsciiMetadataValue,
    transfer: Option<transfer::Secret>,
    record_key: [u8; 32],
}

impl ClusterSecret {
    /// The operator's secret. White space around it does not count, nor does a file's last newline.
    pub fn new(text: &str) -> Result<Self, WeakSecret> {
        let text = text.trim();
        if text.len() < LEAST_BYTES { Err(WeakSecret) } else { Ok(Self::derive(text.as_bytes())) }
    }

    /// Draws a secret for a cluster that lives in one process.
    pub fn random() -> Self {
        Self::derive(&rand::random::<[u8; 32]>())
    }

    /// What processes on loopback share when they are given no secret. Anybody can derive it.
    pub fn none() -> Self {
        Self::derive(&[])
    }

    fn derive(material: &[u8]) -> Self {
        let shown = blake3::Hash::from_bytes(blake3::derive_key("hearth 1 grpc", material));
        let mut header =
            AsciiMetadataValue::try_from(shown.to_hex().as_str()).expect("hex digits are ASCII");
        header.set_sensitive(true);
        Self {
            header,
            transfer: (!material.is_empty()).then(|| transfer::Secret::new(material)),
            record_key: blake3::derive_key("hearth 1 membership", material),
        }
    }

    /// What guards the transfer port. Its other clients derive it from the same text.
    pub fn for_transfer(&self) -> Option<transfer::Secret> {
        self.transfer.clone()
    }

    /// The signature of a member's record. Signatures compare in constant time.
    pub(crate) fn sign(&self, record: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.record_key, record.as_bytes())
    }

    /// Rejects a request that does not carry this secret.
    pub(crate) fn check(&self, request: &Request<()>) -> Result<(), Status> {
        match request.metadata().get(HEADER) {
            Some(shown) if bool::from(shown.as_bytes().ct_eq(self.header.as_bytes())) => Ok(()),
            _ => Err(Status::unauthenticated("this port serves only the cluster's own members")),
        }
    }
}

/// Adds the secret, and the trace that it is part of, to each outgoing call.
impl Interceptor for ClusterSecret {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(HEADER, self.header.clone());
        crate::telemetry::pass_on(request.metadata_mut());
        Ok(request)
    }
}

impl fmt::Debug for ClusterSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ClusterSecret").finish_non_exhaustive()
    }
}
