//! One span for each call that is part of a turn, from its arrival to the end of its stream.
//!
//! A client's turn starts a trace, or joins the one in its `traceparent` header. Every call made
//! while it is served carries that header on. Other calls, such as probes and feeds, get no span.
//! Where tracing is off, servers are built without any of this.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::Response;
use http_body::{Frame, SizeHint};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;
use tonic::metadata::MetadataMap;
use tracing::field::{self, Empty};
use tracing::{Instrument, Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::{Layer, Registry};

const HEADER: &str = "traceparent";
const TURNS: [&str; 4] =
    ["/hearth.v1.SessionService/SendTurn", "/v1/chat/completions", "/v1/messages", "/v1/responses"];
/// A path is the caller's text.
const MAX_NAME_BYTES: usize = 128;

static IS_ON: AtomicBool = AtomicBool::new(false);

/// The layer that hands `tracer` these spans, and the warnings inside them, whatever the log's level.
pub fn enable(tracer: SdkTracer) -> impl Layer<Registry> {
    IS_ON.store(true, Ordering::Relaxed);
    let targets =
        Targets::new().with_target("hearth", Level::WARN).with_target(module_path!(), Level::INFO);
    let layer = tracing_opentelemetry::layer().with_tracer(tracer);
    layer.with_location(false).with_threads(false).with_target(false).with_filter(targets)
}

/// `router` with a span around each traced call.
pub fn traced(router: axum::Router) -> axum::Router {
    if IS_ON.load(Ordering::Relaxed) { router.layer(middleware::from_fn(serve)) } else { router }
}

/// Makes an outgoing call part of the current trace.
pub fn pass_on(metadata: &mut MetadataMap) {
    if !IS_ON.load(Ordering::Relaxed) {
        return;
    }
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject(&mut headers);
    if let Some(value) = headers.get(HEADER).and_then(|value| value.parse().ok()) {
        metadata.insert(HEADER, value);
    }
}

async fn serve(request: Request, next: Next) -> Response {
    let Some(span) = open(&request) else { return next.run(request).await };
    let response = next.run(request).instrument(span.clone()).await;
    let status = response.status();
    if status != StatusCode::OK {
        span.record("http.response.status_code", i64::from(status.as_u16()));
        span.record("otel.status_code", "error");
    }
    note_grpc_status(&span, response.headers());
    response.map(|body| Body::new(Spanned { body, span }))
}

fn open(request: &Request) -> Option<Span> {
    let path = request.uri().path();
    let header = request.headers().get(HEADER).and_then(|value| value.to_str().ok());
    let headers: HashMap<_, _> =
        header.map(|value| (HEADER.to_owned(), value.to_owned())).into_iter().collect();
    let caller = TraceContextPropagator::new().extract_with_context(&Default::default(), &headers);
    if !caller.has_active_span() && !TURNS.contains(&path) {
        return None;
    }
    let span = tracing::info_span!(
        parent: None,
        "call",
        otel.name = &path[..path.floor_char_boundary(MAX_NAME_BYTES)],
        otel.kind = "server",
        otel.status_code = Empty,
        http.response.status_code = Empty,
        rpc.grpc.status_code = Empty,
        trace_id = Empty,
        // A gateway fills these in.
        tenant = Empty,
        prompt_tokens = Empty,
        cached_tokens = Empty,
        output_tokens = Empty,
        ttft_ms = Empty,
    );
    // It fails only for a span that has been entered.
    let _ = span.set_parent(caller);
    span.record("trace_id", field::display(span.context().span().span_context().trace_id()));
    Some(span)
}

fn note_grpc_status(span: &Span, headers: &HeaderMap) {
    let code = headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse::<i64>().ok());
    if let Some(code @ 1..) = code {
        span.record("rpc.grpc.status_code", code);
        span.record("otel.status_code", "error");
    }
}

/// A stream does its work as its body is read, calls to other members included.
struct Spanned {
    body: Body,
    span: Span,
}

impl http_body::Body for Spanned {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, span } = self.get_mut();
        let frame = ready!(span.in_scope(|| Pin::new(body).poll_frame(context)));
        if let Some(Ok(frame)) = &frame
            && let Some(trailers) = frame.trailers_ref()
        {
            note_grpc_status(span, trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
