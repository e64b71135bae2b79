//! Follows files that may change under a running process.
//!
//! It compares what they hold, since Kubernetes swaps a link above them and sends no signal. Files
//! that cannot be used change nothing: they are reported once, and tried again.

use std::fmt::Display;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Follows the files until it is dropped.
#[derive(Debug)]
pub struct Reloader {
    _alive: mpsc::Sender<()>,
}

impl Reloader {
    /// Calls `apply` whenever `read` gives something other than what is in use, at first `current`.
    /// `what` names it in the log.
    pub fn start<Contents: PartialEq + Send + 'static, Cause: Display>(
        what: &'static str,
        mut current: Contents,
        read: impl Fn() -> Result<Contents, Cause> + Send + 'static,
        apply: impl Fn(&Contents) -> Result<(), Cause> + Send + 'static,
    ) -> Self {
        let mut reload = move || {
            let contents = read()?;
            if contents != current {
                apply(&contents)?;
                current = contents;
                tracing::info!("reloaded the {what}");
            }
            Ok(())
        };
        let (alive, dropped) = mpsc::channel();
        thread::spawn(move || {
            let mut reported = None;
            while dropped.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                let failure = reload().err().map(|cause: Cause| format!("{cause:#}"));
                if let Some(cause) = failure.as_deref().filter(|_| failure != reported) {
                    tracing::error!(cause, "cannot reload the {what}; keeping the last good ones");
                }
                reported = failure;
            }
        });
        Self { _alive: alive }
    }
}
