//! Runs servers on a listener, so that every port has the same TLS, traces and way to stop, and
//! every gRPC port the same health, reflection and guard.

use std::convert::Infallible;
use std::io;

use axum::serve::{Listener as _, ListenerExt};
use futures::stream;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::Request;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;

use crate::peers::{PING_AFTER, PING_TIMEOUT};
use crate::shutdown::drain;
use crate::telemetry::traced;
use crate::tls::TlsListener;
use crate::{ClusterSecret, Tls};

/// Bounds the calls that one connection can hold open. A gateway sends all its turns for a worker
/// over one connection, so this lies above what a worker admits.
const MAX_CALLS_PER_CONNECTION: u32 = 8192;

/// A port to serve. Its connections have Nagle's algorithm off, which would hold a token back.
pub struct Listener {
    /// The bound socket.
    pub tcp: TcpListener,
    /// If this is set, the port speaks nothing but TLS.
    pub tls: Option<Tls>,
}

impl From<TcpListener> for Listener {
    fn from(tcp: TcpListener) -> Self {
        Self { tcp, tls: None }
    }
}

/// Why a gRPC server stopped before it was told to.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// The built-in descriptors are damaged.
    #[error("cannot describe the gRPC services")]
    Reflection(#[from] tonic_reflection::server::Error),
    /// The listener failed.
    #[error("the gRPC server failed")]
    Transport(#[from] tonic::transport::Error),
}

/// Serves `routes`, with health and reflection, until `shutdown`; open calls then get a bounded time
/// to end. With a `secret`, every call must carry it, and callers that stop answering pings lose
/// their calls.
pub async fn serve_grpc(
    listener: impl Into<Listener>,
    routes: Routes,
    secret: Option<ClusterSecret>,
    shutdown: CancellationToken,
) -> Result<(), ServeError> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let routes = Routes::from(traced(routes.into_axum_router()))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .prepare();
    let mut server = Server::builder().max_concurrent_streams(MAX_CALLS_PER_CONNECTION);
    if secret.is_some() {
        server = server
            .http2_keepalive_interval(Some(PING_AFTER))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            // Many clients of a gateway may hang up at once, which must not cost the others their
            // shared connection.
            .http2_max_pending_accept_reset_streams(Some(MAX_CALLS_PER_CONNECTION as usize));
    }
    let server = server.layer(InterceptorLayer::new(move |request: Request<()>| {
        if let Some(secret) = &secret {
            secret.check(&request)?;
        }
        Ok(request)
    }));
    let stopping = async {
        shutdown.cancelled().await;
        health.set_service_status("", ServingStatus::NotServing).await;
    };
    let Listener { tcp, tls } = listener.into();
    let Some(tls) = tls else {
        let incoming = TcpIncoming::from(tcp).with_nodelay(Some(true));
        let server = server.serve_with_incoming_shutdown(routes, incoming, stopping);
        return Ok(drain(server, &shutdown).await?);
    };
    let incoming = stream::unfold(TlsListener::new(tcp, tls), |mut listener| async {
        Some((Ok::<_, Infallible>(listener.accept().await.0), listener))
    });
    Ok(drain(server.serve_with_incoming_shutdown(routes, incoming, stopping), &shutdown).await?)
}

/// Serves `router` until `shutdown`; open requests then get a bounded time to end.
pub async fn serve_http(
    Listener { tcp, tls }: Listener,
    router: axum::Router,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let (router, stopping) = (traced(router), shutdown.clone().cancelled_owned());
    if let Some(tls) = tls {
        let server = axum::serve(TlsListener::new(tcp, tls), router);
        return drain(server.with_graceful_shutdown(stopping).into_future(), &shutdown).await;
    }
    let listener = tcp.tap_io(|socket| {
        if let Err(error) = socket.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
    });
    let server = axum::serve(listener, router);
    drain(server.with_graceful_shutdown(stopping).into_future(), &shutdown).await
}

fn reflection() -> tonic_reflection::server::Builder<'static> {
    tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(hearth_proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}
