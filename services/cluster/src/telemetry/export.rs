//! Sends spans to a collector over OTLP, from a thread of its own. Its queue is bounded, so a
//! collector that is slow or down costs spans and never a turn.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::WithTonicConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use tonic::transport::{Endpoint, Uri};

use super::TelemetryError;
use crate::ClientTls;

const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a stopping process waits for its last spans to be taken.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Where traces go.
#[derive(Debug)]
pub struct Collector {
    /// Its OTLP/gRPC port. With `https`, the system's authorities must vouch for it.
    pub endpoint: Uri,
    /// What traces call this process.
    pub service: String,
    /// The share of turns that start a trace here. A caller's own decision is followed.
    pub ratio: f64,
}

pub struct Exporter(SdkTracerProvider);

impl Exporter {
    pub fn start(
        Collector { endpoint, service, ratio }: Collector,
    ) -> Result<Self, TelemetryError> {
        let mut endpoint = Endpoint::from(endpoint).timeout(EXPORT_TIMEOUT);
        if endpoint.uri().scheme_str() == Some("https") {
            let tls = ClientTls::default().load().map_err(refused)?;
            endpoint = endpoint.tls_config(tls).map_err(refused)?;
        }
        let otlp = opentelemetry_otlp::SpanExporter::builder().with_tonic();
        let otlp = otlp.with_channel(endpoint.connect_lazy()).build().map_err(refused)?;
        let provider = SdkTracerProvider::builder()
            .with_resource(Resource::builder().with_service_name(service).build())
            .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(ratio))))
            .with_batch_exporter(Reporting { otlp, is_failing: AtomicBool::new(false) });
        Ok(Self(provider.build()))
    }

    pub fn tracer(&self) -> SdkTracer {
        self.0.tracer("hearth")
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if self.0.shutdown_with_timeout(FLUSH_TIMEOUT).is_err() {
            tracing::warn!("stopping before the collector has the last spans");
        }
    }
}

fn refused(error: impl ToString) -> TelemetryError {
    TelemetryError::Collector(error.to_string())
}

/// Logs the first of a run of failures, which the SDK would keep to itself.
#[derive(Debug)]
struct Reporting {
    otlp: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Reporting {
    async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        let result = self.otlp.export(spans).await;
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&result, was_failing) {
            tracing::warn!(%error, "cannot send traces; dropping spans until the collector answers");
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
