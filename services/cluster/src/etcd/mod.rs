//! Membership through etcd. Each member holds a leased `record`, and every process follows them all.
//!
//! etcd is on no request's path. Both halves run in the background and never give up: `register`
//! writes its record again after any failure, and `follow` keeps the last known members meanwhile.

mod changes;
mod follow;
mod purges;
mod record;
mod register;
mod replicas;
mod roster;

use std::convert::Infallible;
use std::error::Error as _;
use std::sync::Arc;
use std::time::{Duration, Instant};

use etcd_client::{Client, ConnectOptions, Error, GetOptions};
use futures::future::select_ok;
use tonic::Status;
use tonic::transport::Uri;

use self::record::Record;
pub use self::register::Registration;
pub use self::replicas::{Enrolment, Replica, Replicas};
use crate::{ClientTls, ClusterSecret, ClusterView, Member, Peers};

/// An endpoint that takes longer over one call is given up for the next.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(250);
const WARN_EVERY: Duration = Duration::from_secs(30);

/// A URL that cannot be one of etcd's.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an etcd URL such as http://127.0.0.1:2379; user names are not supported")]
pub struct BadEndpoint(String);

/// One etcd cluster, by any number of its endpoints.
#[derive(Clone, Debug)]
pub struct Etcd {
    endpoints: Arc<[String]>,
    secret: ClusterSecret,
    tls: ClientTls,
}

impl Etcd {
    /// Checks the URLs, and calls none of them. Records are signed and checked with `secret`.
    pub fn new(urls: &[String], secret: ClusterSecret) -> Result<Self, BadEndpoint> {
        if urls.is_empty() {
            return Err(BadEndpoint(String::new()));
        }
        let endpoints = urls.iter().map(|url| endpoint(url.trim())).collect::<Result<_, _>>()?;
        Ok(Self { endpoints, secret, tls: ClientTls::default() })
    }

    /// The files for `https` endpoints, which are read anew for each connection.
    pub fn with_tls(self, tls: ClientTls) -> Self {
        Self { tls, ..self }
    }

    /// Its URLs, each with its scheme.
    pub fn endpoints(&self) -> &[String] {
        &self.endpoints
    }

    /// Asks one endpoint for its version, and for the records. Fails with the cause.
    pub async fn probe(&self, endpoint: &str) -> Result<String, String> {
        let probe = async {
            let mut client = self.connect(endpoint).await?;
            let count = GetOptions::new().with_prefix().with_count_only();
            in_time(client.get(record::PREFIX, Some(count))).await?;
            Ok(in_time(client.status()).await?.version().to_owned())
        };
        probe.await.map_err(|error| cause(&error))
    }

    /// Follows the members for as long as the view is held, and has `peers` forget those that
    /// leave. The view's `workers` first change once etcd has answered, even if there are none.
    pub fn follow(&self, peers: Peers) -> ClusterView {
        follow::start(self.clone(), peers)
    }

    /// Makes a worker known.
    pub fn register_worker(&self, member: Member) -> Registration {
        Registration::start(self.clone(), Record::Worker(member))
    }

    /// Makes the scheduler at `address` known.
    pub fn register_scheduler(&self, address: String) -> Registration {
        Registration::start(self.clone(), Record::Scheduler { address, draining: false })
    }

    /// Makes a gateway known to the others of its model, and follows them.
    pub fn enrol_gateway(&self, own: Replica) -> Enrolment {
        Enrolment::start(self.clone(), own)
    }

    /// Tries every endpoint at once.
    async fn delete(&self, key: &str) -> Result<(), Error> {
        let delete = async |endpoint: &String| {
            in_time(self.connect(endpoint).await?.delete(key, None)).await
        };
        select_ok(self.endpoints.iter().map(|endpoint| Box::pin(delete(endpoint)))).await.map(drop)
    }

    async fn connect(&self, endpoint: &str) -> Result<Client, Error> {
        // An endpoint that is cut off from the rest would go on serving its stale view.
        let mut options = ConnectOptions::new().with_require_leader(true);
        if endpoint.starts_with("https://") {
            let tls = self.tls.load().map_err(|error| Error::InvalidArgs(error.to_string()))?;
            options = options.with_tls(tls);
        }
        in_time(Client::connect([endpoint], Some(options))).await
    }
}

fn endpoint(url: &str) -> Result<String, BadEndpoint> {
    let (scheme, address) = url.split_once("://").unwrap_or(("http", url));
    let endpoint = format!("{scheme}://{}", address.trim_end_matches('/'));
    let is_web = matches!(scheme, "http" | "https");
    if let Some((_credentials, host)) = address.rsplit_once('@') {
        return Err(BadEndpoint(format!("...@{host}")));
    }
    match endpoint.parse::<Uri>() {
        Ok(uri) if is_web && uri.port().is_some() && uri.path() == "/" => Ok(endpoint),
        _ => Err(BadEndpoint(url.to_owned())),
    }
}

/// A failed connection says what went wrong only at the end of its chain.
fn cause(error: &Error) -> String {
    let Error::GRpcStatus(status) = error else { return error.to_string() };
    let chain = std::iter::successors(status.source(), |&error| error.source());
    chain.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::GRpcStatus(Status::deadline_exceeded("no answer"));
    tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(late)?
}

/// Moves one task from endpoint to endpoint, as each fails.
struct Rotation {
    endpoints: Arc<[String]>,
    current: usize,
    warned: Option<Instant>,
}

impl Rotation {
    fn new(etcd: &Etcd) -> Self {
        Self { endpoints: Arc::clone(&etcd.endpoints), current: 0, warned: None }
    }

    fn endpoint(&self) -> &str {
        &self.endpoints[self.current]
    }

    /// Logs why `task` stopped, and waits until the next endpoint may be tried.
    async fn advance(&mut self, task: &str, ended: Result<Infallible, Error>) {
        let Err(error) = ended;
        if self.warned.is_none_or(|warned| warned.elapsed() >= WARN_EVERY) {
            self.warned = Some(Instant::now());
            let cause = cause(&error);
            tracing::warn!(etcd = self.endpoint(), cause, "cannot {task}; trying again");
        }
        self.current = (self.current + 1) % self.endpoints.len();
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_a_host_and_port() {
        for url in ["http://etcd:2379", "etcd:2379", "http://etcd:2379/"] {
            assert_eq!(endpoint(url).unwrap(), "http://etcd:2379");
        }
        assert_eq!(endpoint("https://etcd:2379/").unwrap(), "https://etcd:2379");
        for url in ["", "etcd", "unix://etcd:2379", "http://etcd:2379/v3", "two words:1"] {
            assert!(endpoint(url).is_err(), "{url}");
        }
        let refusal = endpoint("http://root:hunter2@etcd:2379").unwrap_err();
        assert!(!refusal.to_string().contains("hunter2"));
    }
}
