//! Servers that stop together.

use anyhow::anyhow;
use hearth_cluster::{ClusterSecret, Listener, serve_grpc, serve_http};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

#[derive(Default)]
pub struct Servers {
    tasks: JoinSet<anyhow::Result<()>>,
    shutdown: CancellationToken,
}

impl Servers {
    /// Cancelled when these servers are told to stop.
    pub fn shutdown(&self) -> CancellationToken {
        self.shutdown.clone()
    }

    pub fn serve_grpc(
        &mut self,
        listener: Listener,
        routes: Routes,
        secret: Option<ClusterSecret>,
    ) {
        let shutdown = self.shutdown();
        self.tasks.spawn(async move { Ok(serve_grpc(listener, routes, secret, shutdown).await?) });
    }

    pub fn serve_http(&mut self, listener: Listener, router: axum::Router) {
        let shutdown = self.shutdown();
        self.tasks.spawn(async move { Ok(serve_http(listener, router, shutdown).await?) });
    }

    /// Waits for one to end by itself, which none should.
    pub async fn failure(&mut self) -> anyhow::Error {
        self.first_to_end().await.err().unwrap_or_else(|| anyhow!("a server stopped unasked"))
    }

    async fn first_to_end(&mut self) -> anyhow::Result<()> {
        self.tasks.join_next().await.unwrap_or(Ok(Ok(())))?
    }

    /// Tells them all to stop, and waits for each.
    pub async fn stop(&mut self) -> anyhow::Result<()> {
        self.shutdown.cancel();
        let mut result = Ok(());
        while !self.tasks.is_empty() {
            result = result.and(self.first_to_end().await);
        }
        result
    }
}
