//! Connections to the cluster's other services: one per address, shared by every caller.
//!
//! Both ends of a connection ping, so a call to a peer that is paused or cut off fails in seconds.
//! Pings are answered by the threads that move requests, which never wait for the engine, so a busy
//! peer keeps its calls for as long as they take.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tonic::Status;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

use crate::{ClusterSecret, Tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection that has been silent for this long is pinged.
pub(crate) const PING_AFTER: Duration = Duration::from_secs(1);
/// A connection whose ping goes unanswered for this long is closed.
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// Far above any cluster's size, so only addresses that are no member's can add up to it.
const MAX_CHANNELS: usize = 4096;

/// The largest message that carries a prompt or its block ids between members. Those take 5 bytes a
/// token, so it holds a window of 16 million tokens with a grammar and a cache edit.
pub const MAX_PROMPT_BYTES: usize = 128 << 20;

/// A connection that adds the cluster's secret to each call. Any generated client takes it.
pub type PeerChannel = InterceptedService<Channel, ClusterSecret>;

/// Hands out connections to other members.
#[derive(Clone, Debug)]
pub struct Peers {
    secret: ClusterSecret,
    tls: Option<Tls>,
    channels: Arc<Mutex<HashMap<String, Channel>>>,
}

impl Peers {
    /// Connections made through it show `secret`.
    pub fn new(secret: ClusterSecret) -> Self {
        Self { secret, tls: None, channels: Arc::default() }
    }

    /// Makes its connections over mutual TLS, if `tls` is given.
    pub fn with_tls(self, tls: Option<Tls>) -> Self {
        Self { tls, ..Self::new(self.secret) }
    }

    /// The connection to `host:port`. It opens on its first call, and again after a failure.
    pub fn channel(&self, address: &str) -> Result<PeerChannel, Status> {
        let mut channels = self.channels.lock();
        let channel = match channels.get(address) {
            Some(channel) => channel.clone(),
            None => {
                let channel = self.open(address)?;
                if channels.len() == MAX_CHANNELS {
                    // Calls in flight keep their own handles, and live members are dialled again.
                    channels.clear();
                }
                channels.insert(address.to_owned(), channel.clone());
                channel
            }
        };
        Ok(InterceptedService::new(channel, self.secret.clone()))
    }

    fn open(&self, address: &str) -> Result<Channel, Status> {
        let endpoint = endpoint(address)?;
        let Some(tls) = self.tls.clone() else { return Ok(endpoint.connect_lazy()) };
        // tonic's own TLS would reconnect with the first certificate for ever.
        let address = address.to_owned();
        Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let (tls, address) = (tls.clone(), address.clone());
            async move { tls.dial(&address).await.map(TokioIo::new) }
        })))
    }

    /// Forgets the connection to every other address. Calls in flight go on.
    pub(crate) fn retain(&self, addresses: &HashSet<&str>) {
        self.channels.lock().retain(|address, _| addresses.contains(address.as_str()));
    }
}

fn endpoint(address: &str) -> Result<Endpoint, Status> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| Status::invalid_argument(format!("{address:?} is not a host and port")))?;
    Ok(endpoint
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true))
}
