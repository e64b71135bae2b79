//! Stopping: a signal asks for it, and no client can delay it for long.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// How long open calls may take to end once a server is stopping.
const GRACE: Duration = Duration::from_secs(5);

/// The shell's code for a process ended by an interrupt.
const INTERRUPTED: i32 = 130;

/// A token that the first SIGINT or SIGTERM cancels. A second one ends the process at once, which
/// loses only cache.
pub fn shutdown_on_signal() -> io::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let shutdown = CancellationToken::new();
    let trigger = shutdown.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if trigger.is_cancelled() {
                std::process::exit(INTERRUPTED);
            }
            trigger.cancel();
        }
    });
    Ok(shutdown)
}

/// Runs a `server` that winds down on `shutdown`, and stops waiting for it after a grace period.
pub async fn drain<E>(
    server: impl Future<Output = Result<(), E>>,
    shutdown: &CancellationToken,
) -> Result<(), E> {
    let deadline = async {
        shutdown.cancelled().await;
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        result = server => result,
        () = deadline => {
            tracing::warn!("calls were still open {GRACE:?} after shutdown began");
            Ok(())
        }
    }
}
