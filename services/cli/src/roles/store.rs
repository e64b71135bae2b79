//! `hearth store`: a pool on its own, for engines and programs that bring their own routing. It
//! joins no cluster, and so needs no etcd.

use anyhow::Context;
use hearth_kvstore::Pool;
use hearth_kvstore::transfer::{Server, ServerOptions};
use tokio::task::spawn_blocking;

use super::Running;
use super::address::Port;
use super::data_dir::DataOptions;
use super::secret::SecretOptions;
use super::storage::{self, PoolOptions, Storage};
use crate::config_file::Credentials;

#[derive(clap::Args)]
pub struct Args {
    /// Where clients read and write its blocks; port 0 picks a free one
    #[arg(long, env = "HEARTH_TRANSFER_LISTEN", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:7001")]
    transfer_listen: String,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    secret: SecretOptions,
    #[command(flatten)]
    pool: PoolOptions,
}

pub struct Store {
    server: Server,
    pool: Pool,
    _storage: Storage,
}

pub async fn start(args: Args, credentials: Credentials) -> anyhow::Result<Store> {
    let (secret, guard) = args.secret.read(credentials.cluster_secret)?;
    let port = Port::open("--transfer-listen", &args.transfer_listen, guard).await?;
    let listener = port.listener.tcp.into_std()?;
    listener.set_nonblocking(false)?;
    let storage = args.pool.reserve(&args.data, true)?;
    let pool = storage.open(None)?;
    let options = ServerOptions { secret: secret.for_transfer(), ..Default::default() };
    let server = Server::start(pool.clone(), listener, options);
    Ok(Store { server: server.context("cannot serve the transfer port")?, pool, _storage: storage })
}

impl Running for Store {
    fn describe(&self) -> String {
        format!("transfer={}", self.server.address())
    }

    async fn failure(&mut self) -> anyhow::Error {
        std::future::pending().await
    }

    async fn stop(self) -> anyhow::Result<()> {
        let stop = move || {
            let store = self;
            drop(store.server);
            storage::save(&store.pool);
        };
        Ok(spawn_blocking(stop).await?)
    }
}
