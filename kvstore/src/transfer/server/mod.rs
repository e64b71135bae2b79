//! Lends a pool to other processes, with one thread for each connection.

mod budget;
mod roster;
mod session;

use std::{
    fmt,
    net::{Shutdown, SocketAddr, TcpListener},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use budget::Budget;
use roster::Roster;
use socket2::{Domain, Socket, Type};

use super::{Secret, StartError, TransferError, Transport, rdma::Lender, shm};
use crate::Pool;

const BACKLOG: i32 = 1024;
/// After a failed `accept`, as when the process has no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What [`Server::start`] needs.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// Needed on any address but loopback.
    pub secret: Option<Secret>,
    /// How long a client may take over a handshake or a round, and so hold its blocks.
    pub timeout: Duration,
    /// Past this, clients are told that the server is busy.
    pub max_connections: usize,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self { secret: None, timeout: Duration::from_secs(5), max_connections: 512 }
    }
}

/// Serves a pool until it is dropped. That closes every connection, and waits until none holds a
/// block.
pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    doors: Vec<(Arc<Socket>, JoinHandle<()>)>,
}

struct Shared {
    pool: Pool,
    options: ServerOptions,
    /// The name of the Unix socket, if the pool's memory can be shared.
    local_name: Option<[u8; 16]>,
    lender: Option<Lender>,
    roster: Roster,
    budget: Budget,
}

impl Server {
    /// Serves TCP on `listener`, shared memory if the pool is shareable, and RDMA where it can.
    pub fn start(
        pool: Pool,
        listener: TcpListener,
        options: ServerOptions,
    ) -> Result<Self, StartError> {
        let address = listener.local_addr()?;
        if options.secret.is_none() && !address.ip().to_canonical().is_loopback() {
            return Err(StartError::NeedsSecret { address });
        }
        let local_name = pool.arena().memfd().map(|_| rand::random());
        // The arena shows every block, to one who knows no id.
        let lender = options.secret.as_ref().and_then(|_| Lender::new(&pool));
        let roster = Roster::new(options.max_connections);
        let budget = Budget::new(pool.dram_bytes());
        let shared = Arc::new(Shared { pool, options, local_name, lender, roster, budget });
        let mut server = Self { address, shared, doors: Vec::new() };
        server.open(listener.into(), Transport::Tcp)?;
        if let Some(name) = local_name {
            let listener = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            listener.bind(&shm::socket_address(name)?)?;
            server.open(listener, Transport::Shm)?;
        }
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    fn open(&mut self, listener: Socket, transport: Transport) -> Result<(), StartError> {
        listener.set_nonblocking(false)?;
        listener.listen(BACKLOG)?;
        let listener = Arc::new(listener);
        let (shared, door) = (self.shared.clone(), listener.clone());
        let accept = move || accept(&shared, &door, transport);
        self.doors.push((listener, thread::Builder::new().name("kv-accept".into()).spawn(accept)?));
        Ok(())
    }
}

/// Returns once the server has closed and every session has ended.
fn accept(shared: &Shared, listener: &Socket, transport: Transport) {
    thread::scope(|scope| {
        while shared.roster.is_open() {
            let started = listener.accept().and_then(|(socket, address)| {
                let seat = shared.roster.seat(socket);
                let serve = move || match session::serve(shared, &seat, transport) {
                    Ok(()) | Err(TransferError::Io(_)) => {}
                    Err(error) => {
                        let client = address.as_socket().map(tracing::field::display);
                        tracing::debug!(client, %error, "closed a transfer connection");
                    }
                };
                thread::Builder::new().name("kv-serve".into()).spawn_scoped(scope, serve)
            });
            if let Err(error) = started
                && shared.roster.is_open()
            {
                tracing::warn!(%error, "cannot take a transfer connection");
                thread::sleep(ACCEPT_PAUSE);
            }
        }
    });
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.roster.close();
        for (listener, thread) in self.doors.drain(..) {
            // On Linux this wakes `accept`. A panic of the thread has been reported already.
            let _ = listener.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
