//! The flags for a role's logs and traces.

use clap::ValueEnum;
use hearth_cluster::{Collector, TelemetryConfig};
use tonic::transport::Uri;

/// A role's own flags, and those for its telemetry.
#[derive(clap::Args)]
pub struct Observed<Role: clap::Args> {
    #[command(flatten)]
    pub args: Role,
    /// How to write the log; HEARTH_LOG sets its levels
    #[arg(long, env = "HEARTH_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Send a trace of each turn to this OTLP/gRPC collector [default: nowhere]
    #[arg(long, env = "HEARTH_OTLP_ENDPOINT", value_name = "URL", value_parser = url)]
    otlp_endpoint: Option<Uri>,
    /// The share of turns that a gateway traces, from 0 to 1
    #[arg(long, env = "HEARTH_TRACE_RATIO", value_name = "SHARE", value_parser = share)]
    #[arg(default_value_t = 1.0)]
    trace_ratio: f64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl<Role: clap::Args> Observed<Role> {
    /// `service` is what traces call the process.
    pub fn telemetry(&self, service: &str) -> TelemetryConfig {
        let collector =
            |endpoint| Collector { endpoint, service: service.to_owned(), ratio: self.trace_ratio };
        TelemetryConfig {
            json: self.log_format == LogFormat::Json,
            collector: self.otlp_endpoint.clone().map(collector),
        }
    }
}

fn url(text: &str) -> Result<Uri, String> {
    let is_usable =
        |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.path() == "/";
    let url = text.parse().ok().filter(is_usable);
    url.ok_or_else(|| format!("{text:?} is not an OTLP/gRPC URL such as http://collector:4317"))
}

fn share(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| format!("{text:?} is not a number from 0 to 1"))
}
