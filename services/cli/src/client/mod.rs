//! The gRPC connection that the operator's commands use, and its errors in a user's terms.

pub mod compaction;
mod session;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use hearth_cluster::ClientTls;
use tokio::time::timeout;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

pub use session::{ReplyOptions, Session, Turn};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub type Connection = InterceptedService<Channel, ApiKey>;

/// Which server to call, and as whom.
#[derive(clap::Args, Clone, Default)]
#[group(skip)]
pub struct Server {
    /// The gateway's gRPC address; begin it with https:// for TLS
    #[arg(long, env = "HEARTH_ENDPOINT", value_name = "ADDR")]
    #[arg(default_value = crate::roles::gateway::DEFAULT_GRPC)]
    pub endpoint: String,
    /// A tenant's key, if the server has tenants
    #[arg(long, env = "HEARTH_API_KEY", value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// An operator's key, if the server has any keys
    #[arg(long, env = "HEARTH_OPERATOR_KEY", value_name = "KEY", hide_env_values = true)]
    pub operator_key: Option<String>,
    /// Use TLS, and trust only the authorities in this PEM file [default: the system's]
    #[arg(long, env = "HEARTH_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and expect this name in the certificate [default: the host of --endpoint]
    #[arg(long, env = "HEARTH_TLS_NAME", value_name = "NAME")]
    tls_name: Option<String>,
}

impl Server {
    /// A server that needs neither a key nor TLS.
    pub fn open(endpoint: String) -> Self {
        Self { endpoint, ..Self::default() }
    }

    pub async fn connect(&self) -> anyhow::Result<Connection> {
        let keys = ApiKey {
            tenant: header("--api-key", "Bearer ", self.api_key.as_deref())?,
            operator: header("--operator-key", "", self.operator_key.as_deref())?,
        };
        let endpoint = self.endpoint()?.connect_timeout(CONNECT_TIMEOUT);
        let address = &self.endpoint;
        let channel = endpoint.connect().await.map_err(|error| {
            let error = anyhow::Error::new(error);
            let cause = error.root_cause();
            let remedy = match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
                Some(io::ErrorKind::InvalidData) => {
                    "Check that it speaks TLS, and give its authority with --tls-ca and its name \
                     with --tls-name."
                }
                _ => "Start one with `hearth up`, or name another with --endpoint.",
            };
            anyhow!("cannot reach a server at {address}: {cause}\n{remedy}")
        })?;
        let mut health = HealthClient::new(channel.clone());
        let probe = timeout(CONNECT_TIMEOUT, health.check(HealthCheckRequest::default()));
        ensure!(
            matches!(probe.await, Ok(Ok(_))),
            "{address} does not answer as a gateway. It may still be loading its model, or need \
             https://, or be the HTTP port: --endpoint takes the gRPC one."
        );
        Ok(InterceptedService::new(channel, keys))
    }

    fn endpoint(&self) -> anyhow::Result<Endpoint> {
        let wants_tls = self.tls_ca.is_some() || self.tls_name.is_some();
        let implied = if wants_tls { "https" } else { "http" };
        let (scheme, address) =
            self.endpoint.split_once("://").unwrap_or((implied, &self.endpoint));
        let endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
            .ok()
            .filter(|endpoint| {
                scheme == "https" || scheme == "http" && endpoint.uri().port().is_some()
            })
            .with_context(|| format!("--endpoint {:?} is not a host and port", self.endpoint))?;
        if scheme == "http" {
            ensure!(!wants_tls, "--tls-ca and --tls-name are not for an http:// --endpoint");
            return Ok(endpoint);
        }
        let mut tls = ClientTls { ca: self.tls_ca.clone(), identity: None }.load()?;
        if let Some(name) = &self.tls_name {
            tls = tls.domain_name(name);
        }
        endpoint.tls_config(tls).context("the name for TLS is not a host name; see --tls-name")
    }
}

/// A key that was read from a file may still have its line end.
fn header(
    flag: &str,
    prefix: &str,
    key: Option<&str>,
) -> anyhow::Result<Option<AsciiMetadataValue>> {
    let header = key.map(|key| format!("{prefix}{}", key.trim()).parse());
    header.transpose().with_context(|| format!("{flag} is not printable ASCII"))
}

/// Adds the caller's keys to each call. A gateway looks for either kind in both headers.
#[derive(Clone)]
pub struct ApiKey {
    tenant: Option<AsciiMetadataValue>,
    operator: Option<AsciiMetadataValue>,
}

impl Interceptor for ApiKey {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, key) in [("authorization", &self.tenant), ("x-api-key", &self.operator)] {
            if let Some(key) = key {
                request.metadata_mut().insert(name, key.clone());
            }
        }
        Ok(request)
    }
}

/// What went wrong with a call, and what the user can do about it.
pub fn explain(status: Status) -> anyhow::Error {
    let message = status.message();
    // Only a failure of the connection itself has a source.
    if std::error::Error::source(&status).is_some() {
        anyhow!("lost the connection to the server: {message}")
    } else if status.code() == Code::Unauthenticated {
        anyhow!(
            "{message}\nGive a tenant's key with --api-key, or an operator's with --operator-key."
        )
    } else if status.code() == Code::PermissionDenied {
        anyhow!("{message}\nGive an operator's key with --operator-key or HEARTH_OPERATOR_KEY.")
    } else {
        anyhow!("{message} ({:?})", status.code())
    }
}
