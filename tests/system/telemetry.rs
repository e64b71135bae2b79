//! Traces, as a collector gets them from real processes, and logs as JSON.

use std::{collections::HashMap, fs};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value::Value as Attribute},
    trace::v1::Span,
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};
use tonic::{
    Request, Response, Status,
    transport::{Server as GrpcServer, server::TcpIncoming},
};

use crate::{
    cluster::{Cluster, await_members},
    grpc::{Client, STORY, turn},
    http::{self, completion},
    server::{Site, eventually},
};

const CALLERS_TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
/// Each would forge a field or a line, or steer a terminal, if it were not kept as text.
const TENANT: &str = "red\",\"level\":\"ERROR";
const SESSION: &str = "s\u{202e}\" level=ERROR";

/// Keeps each span with the name of its service.
#[derive(Clone, Default)]
struct Collector(watch::Sender<Vec<(String, Span)>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let service = attribute(&batch.resource.unwrap().attributes, "service.name");
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.0.send_modify(|all| all.extend(spans.map(|span| (service.clone(), span))));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    async fn start() -> (Self, String) {
        let (this, listener) = (Self::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let url = format!("http://{}", listener.local_addr().unwrap());
        let service = TraceServiceServer::new(this.clone());
        tokio::spawn(
            GrpcServer::builder().serve_with_incoming(service, TcpIncoming::from(listener)),
        );
        (this, url)
    }

    /// By trace id: each span as `parent > service:method`, in order.
    fn traces(&self) -> HashMap<String, Vec<String>> {
        let (spans, mut traces) = (self.0.borrow(), HashMap::<_, Vec<_>>::new());
        let method = |span: &Span| span.name.rsplit('/').next().unwrap().to_owned();
        for (service, span) in spans.iter() {
            let parent = spans.iter().find(|(_, other)| other.span_id == span.parent_span_id);
            let parent = parent.map(|(_, parent)| method(parent)).unwrap_or_default();
            let id: String = span.trace_id.iter().map(|byte| format!("{byte:02x}")).collect();
            traces.entry(id).or_default().push(format!("{parent} > {service}:{}", method(span)));
        }
        traces.values_mut().for_each(|trace| trace.sort());
        traces
    }
}

fn attribute(attributes: &[KeyValue], key: &str) -> String {
    let found = attributes.iter().find(|attribute| attribute.key == key);
    match found.and_then(|found| found.value.clone()?.value) {
        Some(Attribute::StringValue(text)) => text,
        Some(Attribute::IntValue(number)) => number.to_string(),
        other => panic!("{key} is {other:?} in {attributes:?}"),
    }
}

#[tokio::test]
async fn each_turn_is_one_trace_across_the_processes_and_logs_are_json() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let ((collector, url), config) = (Collector::start().await, site.path("hearth.toml"));
    let settings = format!(
        "otlp_endpoint = '{url}'\nlog_format = 'json'\ndisaggregate = 'always'\n\
         [[tenant]]\nname = '{TENANT}'\napi_keys = ['red-key']"
    );
    fs::write(&config, settings).unwrap();
    let flags = ["--config", config.to_str().unwrap()];
    let (gateway, scheduler, prefill, decode) = tokio::join!(
        cluster.gateway(&flags),
        cluster.scheduler(&flags),
        cluster.worker("prefill", &flags),
        cluster.worker("decode", &flags),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("prefill", 1), ("decode", 1)])
        .await;
    let is_known = async || http::total(&gateway, "hearth_pool_capacity_bytes").await > 30 << 20;
    eventually("the scheduler follows both workers", is_known).await;

    let client = Client::with_key(&gateway, "red-key");
    client.create(SESSION, "").await.unwrap();
    let reply = client.send(turn(SESSION, "1", STORY, 3)).await.unwrap();
    let request = completion(&gateway, STORY, json!({ "stream": true })).bearer_auth("red-key");
    let parent = format!("00-{CALLERS_TRACE}-b7ad6b7169203331-01");
    http::chunks_of(request.header("traceparent", parent)).await;
    // Each sends its last spans as it stops.
    let logs = tokio::join!(gateway.stop(), scheduler.stop(), prefill.stop(), decode.stop());

    let expected = |root: &str| {
        let mut spans = vec![
            format!(" > hearth-gateway:{root}"),
            format!("{root} > hearth-scheduler:Place"),
            format!("{root} > hearth-worker:Decode"),
            "Decode > hearth-worker:Prefill".to_owned(),
        ];
        spans.sort();
        spans
    };
    let mut traces = collector.traces();
    assert_eq!(traces.remove(CALLERS_TRACE), Some(expected("completions")));
    assert_eq!(traces.into_values().collect::<Vec<_>>(), [expected("SendTurn")]);
    let spans = collector.0.borrow();
    let (_, root) = spans.iter().find(|(_, span)| span.name.ends_with("SendTurn")).unwrap();
    let facts =
        ["tenant", "prompt_tokens", "output_tokens"].map(|key| attribute(&root.attributes, key));
    assert_eq!(facts, [TENANT, &reply.usage().prompt_tokens.to_string(), "3"]);
    let sent = format!("{spans:?}");
    assert!(!sent.contains("lighthouse") && !sent.contains("red-key"), "{sent}");

    let lines = [&logs.0, &logs.1, &logs.2, &logs.3].into_iter().flat_map(|log| log.lines());
    let lines: Vec<Value> = lines.map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().all(|line| line["level"] != "ERROR" && line["message"].is_string()));
    let is_traced = |line: &&Value| line["span"]["trace_id"] == CALLERS_TRACE;
    let placed = lines.iter().filter(is_traced).find(|line| line["message"] == "placed a turn");
    assert_eq!(placed.unwrap()["span"]["tenant"], TENANT);
}

#[tokio::test]
async fn a_collector_that_is_down_costs_only_the_spans() {
    let site = Site::shared().await;
    let url = format!("http://{}", crate::etcd::lasting_address());
    let server = site.up(&["--engine", "sim", "--otlp-endpoint", &url]).await;
    Client::new(&server).ask("", STORY, 2).await;
    let log = server.stop().await;
    assert!(log.contains("cannot send traces") || log.contains("before the collector"), "{log}");
}
