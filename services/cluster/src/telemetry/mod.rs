//! Logs and traces, both through `tracing`. Logs go to standard error, so that standard output holds
//! only a command's result. Traces go nowhere, and no span is made, unless a collector is named.

mod calls;
mod export;

use std::io::{self, IsTerminal};

use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

pub(crate) use self::calls::{pass_on, traced};
pub use self::export::Collector;
use self::export::Exporter;

const VARIABLE: &str = "HEARTH_LOG";

/// A target matches by prefix, so `hearth` covers all of our crates. Libraries warn of things that an
/// operator cannot act on, such as the gaps in a model's vocabulary.
const DEFAULT_FILTER: &str = "error,hearth=info";

/// Where a process reports what it does.
#[derive(Debug, Default)]
pub struct TelemetryConfig {
    /// Each line of the log is a JSON object.
    pub json: bool,
    /// `None` sends nothing.
    pub collector: Option<Collector>,
}

/// Why telemetry did not start.
#[derive(Debug, thiserror::Error)]
pub enum TelemetryError {
    /// `HEARTH_LOG` is not a filter.
    #[error(
        "{VARIABLE} is not a log filter such as \"debug\" or \"warn,hearth_worker=debug\": {0}"
    )]
    Filter(tracing_subscriber::filter::ParseError),
    /// The exporter refused its settings.
    #[error("cannot send traces: {0}")]
    Collector(String),
}

/// Dropping it sends the last spans, which blocks briefly and needs the runtime.
pub struct Telemetry {
    _exporter: Option<Exporter>,
}

/// Starts logging at the levels that `HEARTH_LOG` names. Call it once, inside a runtime, and before
/// any server starts.
pub fn init_telemetry(config: TelemetryConfig) -> Result<Telemetry, TelemetryError> {
    let filter = std::env::var(VARIABLE).unwrap_or_else(|_| DEFAULT_FILTER.to_owned());
    let filter = EnvFilter::try_new(filter).map_err(TelemetryError::Filter)?;
    let log = fmt::layer().with_writer(io::stderr);
    let log = if config.json {
        log.json().flatten_event(true).with_span_list(false).boxed()
    } else {
        log.with_ansi(io::stderr().is_terminal()).boxed()
    };
    let exporter = config.collector.map(Exporter::start).transpose()?;
    let mut layers = vec![log.with_filter(filter).boxed()];
    if let Some(exporter) = &exporter {
        layers.push(calls::enable(exporter.tracer()).boxed());
    }
    tracing_subscriber::registry().with(layers).init();
    Ok(Telemetry { _exporter: exporter })
}
