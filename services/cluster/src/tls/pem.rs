//! Certificates and keys in PEM files. Every error names its file.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

/// Why TLS cannot be set up.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(pub(super) String);

/// What a file held when it was read.
#[derive(Clone, PartialEq)]
pub struct Pem {
    path: PathBuf,
    pub bytes: Vec<u8>,
}

impl Pem {
    pub fn read(path: &Path) -> Result<Self, TlsError> {
        let unreadable = |error| TlsError(format!("cannot read {}: {error}", path.display()));
        let bytes = std::fs::read(path).map_err(unreadable)?;
        let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes).to_vec();
        Ok(Self { path: path.to_owned(), bytes })
    }

    pub fn mistake(&self, cause: impl Display) -> TlsError {
        TlsError(format!("{}: {cause}", self.path.display()))
    }

    /// The file's certificates. It is an error if there is none.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, TlsError> {
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.bytes).collect();
        let all = all.ok().filter(|all| !all.is_empty());
        all.ok_or_else(|| self.mistake("it is not a list of PEM certificates"))
    }

    pub fn roots(&self) -> Result<RootCertStore, TlsError> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots.add(certificate).map_err(|error| self.mistake(error))?;
        }
        Ok(roots)
    }

    /// These certificates, once the first has proved to belong to `key`.
    pub fn with_key(&self, key: &Self) -> Result<CertifiedKey, TlsError> {
        let chain = self.certificates()?;
        let private = PrivateKeyDer::from_pem_slice(&key.bytes)
            .map_err(|_| key.mistake("it has no unencrypted PEM private key"))?;
        CertifiedKey::from_der(chain, private, &aws_lc_rs::default_provider()).map_err(|error| {
            key.mistake(format!("it is not a usable key for {} ({error})", self.path.display()))
        })
    }
}
