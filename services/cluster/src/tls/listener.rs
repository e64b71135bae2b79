//! Accepts TLS connections. Handshakes run side by side, so a silent client holds up no other.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::serve::Listener;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::Tls;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Further clients wait in the kernel's queue.
const MAX_HANDSHAKES: usize = 4096;
const WARN_EVERY: Duration = Duration::from_secs(30);

pub struct TlsListener {
    tcp: TcpListener,
    tls: Tls,
    handshakes: JoinSet<(io::Result<TlsStream<TcpStream>>, SocketAddr)>,
    warned: Option<Instant>,
}

impl TlsListener {
    pub fn new(tcp: TcpListener, tls: Tls) -> Self {
        Self { tcp, tls, handshakes: JoinSet::new(), warned: None }
    }

    fn greet(&mut self, socket: TcpStream, peer: SocketAddr) {
        let acceptor = self.tls.acceptor();
        let handshake = async move {
            socket.set_nodelay(true)?;
            timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await?
        };
        self.handshakes.spawn(async move { (handshake.await, peer) });
    }

    /// A port check that only connects and hangs up is not worth a word.
    fn report(&mut self, error: &io::Error, peer: SocketAddr) {
        let is_due = self.warned.is_none_or(|warned| warned.elapsed() >= WARN_EVERY);
        if error.kind() == ErrorKind::InvalidData && is_due {
            self.warned = Some(Instant::now());
            tracing::warn!(%peer, %error, "a TLS handshake failed");
        }
    }
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let has_room = self.handshakes.len() < MAX_HANDSHAKES;
            tokio::select! {
                (socket, peer) = Listener::accept(&mut self.tcp), if has_room => {
                    self.greet(socket, peer);
                }
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok((Ok(stream), peer)) => return (stream, peer),
                    Ok((Err(error), peer)) => self.report(&error, peer),
                    // A panic has been reported already.
                    Err(_) => {}
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
