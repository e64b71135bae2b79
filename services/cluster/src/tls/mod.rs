//! TLS with certificates that may be renewed in place. Each handshake uses the last good ones, and
//! open connections go on.
//!
//! Members advertise addresses that no certificate can foresee, such as a pod's. So they know each
//! other by one authority and one name that all their certificates carry.

mod client;
mod listener;
mod pem;

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub use self::client::ClientTls;
pub(crate) use self::listener::TlsListener;
use self::pem::Pem;
pub use self::pem::TlsError;
use crate::Reloader;

/// Where a process's certificate is, as PEM.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// Its own certificate, and then any intermediate ones.
    pub cert: PathBuf,
    /// The private key.
    pub key: PathBuf,
    /// Makes it mutual.
    pub members: Option<Members>,
}

/// How members know each other.
#[derive(Clone, Debug)]
pub struct Members {
    /// The authorities that sign their certificates.
    pub ca: PathBuf,
    /// The DNS name that each of those certificates carries.
    pub name: String,
}

/// A certificate that stays current for as long as a clone lives.
#[derive(Clone)]
pub struct Tls {
    current: Arc<RwLock<Configs>>,
    _reloader: Arc<Reloader>,
}

#[derive(PartialEq)]
struct Contents {
    cert: Pem,
    key: Pem,
    /// The authorities, and the members' name.
    members: Option<(Pem, String)>,
}

struct Configs {
    acceptor: TlsAcceptor,
    dialer: Option<(TlsConnector, ServerName<'static>)>,
}

impl Tls {
    /// Reads and checks the files, and then follows them.
    pub fn watch(files: TlsFiles) -> Result<Self, TlsError> {
        let what = if files.members.is_some() { "cluster certificates" } else { "certificates" };
        let contents = files.read()?;
        let current = Arc::new(RwLock::new(contents.configs()?));
        let shared = Arc::clone(&current);
        let apply = move |contents: &Contents| {
            *shared.write() = contents.configs()?;
            Ok(())
        };
        let reloader = Reloader::start(what, contents, move || files.read(), apply);
        Ok(Self { current, _reloader: Arc::new(reloader) })
    }

    fn acceptor(&self) -> TlsAcceptor {
        self.current.read().acceptor.clone()
    }

    /// Connects to the member at `host:port`.
    pub(crate) async fn dial(&self, address: &str) -> io::Result<TlsStream<TcpStream>> {
        let dialer = self.current.read().dialer.clone();
        let (connector, name) =
            dialer.ok_or_else(|| io::Error::other("no authority is given for other members"))?;
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let failed = |error| io::Error::other(format!("TLS with {address} failed: {error}"));
        connector.connect(name, socket).await.map_err(failed)
    }
}

impl TlsFiles {
    fn read(&self) -> Result<Contents, TlsError> {
        let members = match &self.members {
            Some(Members { ca, name }) => Some((Pem::read(ca)?, name.clone())),
            None => None,
        };
        Ok(Contents { cert: Pem::read(&self.cert)?, key: Pem::read(&self.key)?, members })
    }
}

impl Contents {
    fn configs(&self) -> Result<Configs, TlsError> {
        let own = Arc::new(SingleCertAndKey::from(self.cert.with_key(&self.key)?));
        let provider = Arc::new(aws_lc_rs::default_provider());
        let unusable = |error: rustls::Error| TlsError(error.to_string());
        let server = ServerConfig::builder_with_provider(Arc::clone(&provider));
        let server = server.with_safe_default_protocol_versions().map_err(unusable)?;
        let accept = |clients| {
            let mut server =
                server.with_client_cert_verifier(clients).with_cert_resolver(own.clone());
            server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            TlsAcceptor::from(Arc::new(server))
        };
        let Some((ca, name)) = &self.members else {
            let acceptor = accept(WebPkiClientVerifier::no_client_auth());
            return Ok(Configs { acceptor, dialer: None });
        };
        let name = ServerName::try_from(name.clone())
            .map_err(|_| TlsError(format!("the members' name {name:?} is not a DNS name")))?;
        let roots = Arc::new(ca.roots()?);
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let clients = clients.build().map_err(|error| ca.mistake(error))?;
        let servers = WebPkiServerVerifier::builder_with_provider(roots, provider.clone());
        let servers = servers.build().map_err(|error| ca.mistake(error))?;

        // What the others would find out one connection at a time.
        let (chain, now) = (self.cert.certificates()?, UnixTime::now());
        let refused = |error| self.cert.mistake(format!("members would refuse it: {error}"));
        servers.verify_server_cert(&chain[0], &chain[1..], &name, &[], now).map_err(refused)?;
        clients.verify_client_cert(&chain[0], &chain[1..], now).map_err(refused)?;

        let client = ClientConfig::builder_with_provider(provider);
        let client = client.with_safe_default_protocol_versions().map_err(unusable)?;
        let mut client =
            client.with_webpki_verifier(servers).with_client_cert_resolver(own.clone());
        client.alpn_protocols = vec![b"h2".to_vec()];
        let dialer = Some((TlsConnector::from(Arc::new(client)), name));
        Ok(Configs { acceptor: accept(clients), dialer })
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tls").finish_non_exhaustive()
    }
}
