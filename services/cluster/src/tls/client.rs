//! TLS to a gRPC server that is checked by its own host name: etcd, a collector, or a gateway.

use std::path::PathBuf;

use rustls::RootCertStore;
use tonic::transport::{ClientTlsConfig, Identity};

use super::pem::{Pem, TlsError};

/// Whom a client trusts, and what it shows.
#[derive(Clone, Debug, Default)]
pub struct ClientTls {
    /// `None` trusts the system's authorities.
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl ClientTls {
    /// Reads the files as they are now.
    pub fn load(&self) -> Result<ClientTlsConfig, TlsError> {
        let roots = match &self.ca {
            Some(path) => Pem::read(path)?.roots()?,
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                roots
            }
        };
        let config = ClientTlsConfig::new().trust_anchors(roots.roots);
        let Some((cert, key)) = &self.identity else { return Ok(config) };
        let (cert, key) = (Pem::read(cert)?, Pem::read(key)?);
        cert.with_key(&key)?;
        Ok(config.identity(Identity::from_pem(cert.bytes, key.bytes)))
    }
}
