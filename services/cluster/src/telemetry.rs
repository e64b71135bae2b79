//! Logs. They go to standard error, so that standard output holds only a command's result.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

const VARIABLE: &str = "HEARTH_LOG";

/// A target matches by prefix, so `hearth` covers all of our crates. Libraries warn of things that an
/// operator cannot act on, such as the gaps in a model's vocabulary.
const DEFAULT_FILTER: &str = "error,hearth=info";

/// `HEARTH_LOG` is not a filter.
#[derive(Debug, thiserror::Error)]
#[error("{VARIABLE} is not a log filter such as \"debug\" or \"warn,hearth_worker=debug\": {0}")]
pub struct LogFilterError(tracing_subscriber::filter::ParseError);

/// Starts logging at the levels that `HEARTH_LOG` names. Call it once.
pub fn init_telemetry() -> Result<(), LogFilterError> {
    let filter = std::env::var(VARIABLE).unwrap_or_else(|_| DEFAULT_FILTER.to_owned());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(filter).map_err(LogFilterError)?)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
    Ok(())
}
