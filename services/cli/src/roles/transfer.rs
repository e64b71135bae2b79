//! A worker's transfer port, over which other pools read and write its blocks.

use std::net::SocketAddr;

use anyhow::Context;
use hearth_kvstore::Pool;
use hearth_kvstore::transfer::{ClientOptions, Peers, Server, ServerOptions, Transport};
use hearth_worker::Transfer;

use super::address::{Advertised, Port};
use super::joining::{Link, Listening};

#[derive(clap::Args)]
pub struct TransferOptions {
    /// Where other workers read and write its blocks [default: a free port on --listen's host]
    #[arg(long, env = "HEARTH_TRANSFER_LISTEN", value_name = "ADDR")]
    transfer_listen: Option<String>,
    /// Move blocks only this way, such as tcp or shm [default: the best for each peer]
    #[arg(long, env = "HEARTH_TRANSPORT", value_name = "NAME")]
    transport: Option<Transport>,
}

/// A transfer port that has no pool yet.
pub struct TransferPort {
    port: Port,
    advertised: Advertised,
    transport: Option<Transport>,
}

impl TransferOptions {
    pub async fn open(&self, link: &Link, main: &Listening) -> anyhow::Result<TransferPort> {
        let main_ip = main.port.address.ip();
        let default = SocketAddr::new(main_ip, 0).to_string();
        let text = self.transfer_listen.as_ref().unwrap_or(&default);
        let port = Port::open("--transfer-listen", text, link.guard).await?;
        // An address of its own is a network of its own, which --advertise does not name.
        let is_apart = port.address.ip() != main_ip && !port.address.ip().is_unspecified();
        let host = (!is_apart).then_some(main.advertised.host.as_str());
        let advertised = Advertised::new(host, port.address)?;
        Ok(TransferPort { port, advertised, transport: self.transport })
    }
}

impl TransferPort {
    /// Serves `pool` until the server is dropped.
    pub fn serve(self, pool: &Pool, link: &Link) -> anyhow::Result<Server> {
        let listener = self.port.listener.tcp.into_std()?;
        listener.set_nonblocking(false)?;
        let options = ServerOptions { secret: link.secret.for_transfer(), ..Default::default() };
        let server = Server::start(pool.clone(), listener, options);
        server.context("cannot serve the transfer port")
    }

    /// How the worker reaches other pools, and where they reach this one.
    pub fn transfer(&self, pool: &Pool, link: &Link) -> Transfer {
        let (secret, transport) = (link.secret.for_transfer(), self.transport);
        Transfer {
            address: self.advertised.to_string(),
            peers: Peers::new(
                pool.clone(),
                ClientOptions { secret, transport, ..Default::default() },
            ),
            membership: link.view.workers.clone(),
        }
    }
}
