//! A server that answers a worker as vLLM with Hearth's connector does, and fails on command.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response, Sse, sse},
    routing::{get, post},
};
use futures::{StreamExt, stream};
use hearth_kvstore::transfer::Client;
use hearth_proto::fingerprint;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::{Mutex, MutexGuard, watch},
    task::JoinSet,
};
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use super::{
    free_address,
    model::{self, Model, SHARD_BYTES, SHARDS},
};
use crate::server::Server;

/// What the test model's tokenizer makes of the worker's probe.
const PROBE_TOKENS: [u32; 11] = [56, 22480, 8211, 216, 36, 32, 41, 38, 17837, 3091, 30];

pub struct StandIn {
    pub url: String,
    events: SocketAddr,
    engine: Arc<Mutex<Engine>>,
    _tasks: JoinSet<()>,
}

pub struct Engine {
    pub model: Model,
    /// The body of its answer to a probe.
    pub probed: Value,
    pub is_up: bool,
    /// It passes `/health`, and writes no token.
    pub is_stuck: watch::Sender<bool>,
    /// Its batches reach only the replay socket.
    pub is_muted: bool,
    /// Every batch of this run. `None` if it can no longer be replayed.
    pub batches: Vec<Option<Vec<u8>>>,
    pub requests: Vec<Value>,
    /// The one token that it writes, in place of its model's.
    pub only_token: Option<u64>,
    /// Lives as long as the stream of the last reply.
    pub streaming: Weak<()>,
    publisher: PubSocket,
}

impl StandIn {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, events) = (format!("http://{}", listener.local_addr().unwrap()), free_address());
        let mut replayer = RouterSocket::new();
        let replay = replayer.bind("tcp://127.0.0.1:0").await.unwrap();
        let description = json!({
            "version": 1, "key_root": "11".repeat(32), "block_tokens": 32, "layer_groups": 1,
            "shards": SHARDS, "shard_bytes": SHARD_BYTES, "data_parallel": 1,
            "window_tokens": 8192, "capacity_tokens": 16384, "chunk_tokens": 2048,
            "priorities": true, "grammar_backend": "guidance",
            "events": format!("tcp://{events}"), "replay": replay.to_string(),
        });
        let engine = Arc::new(Mutex::new(Engine {
            model: Model::default(),
            probed: json!({
                "choices": [{ "prompt_token_ids": PROBE_TOKENS }],
                "kv_transfer_params": { "hearth": description },
            }),
            is_up: true,
            is_stuck: watch::Sender::new(false),
            is_muted: false,
            batches: Vec::new(),
            requests: Vec::new(),
            only_token: None,
            streaming: Weak::new(),
            publisher: PubSocket::new(),
        }));
        let router = Router::new()
            .route("/health", get(health))
            .route("/v1/completions", post(complete))
            .with_state(engine.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn(async { axum::serve(listener, router).await.unwrap() });
        tasks.spawn(serve_replays(replayer, engine.clone()));
        Self { url, events, engine, _tasks: tasks }
    }

    /// Connects to a worker's pool and to its socket for events.
    pub async fn join(&self, worker: &Server) {
        let mut engine = self.engine().await;
        engine.model.pool = Some(Client::new(worker.address("transfer"), Default::default()));
        engine.publisher.connect(&format!("tcp://{}", self.events)).await.unwrap();
    }

    pub async fn engine(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().await
    }

    /// As schedulers should know its own cache.
    pub async fn fingerprints(&self) -> BTreeSet<u64> {
        self.engine().await.model.blocks.iter().map(|(_, id)| fingerprint(id)).collect()
    }
}

impl Engine {
    pub fn description(&mut self) -> &mut Value {
        &mut self.probed["kv_transfer_params"]["hearth"]
    }

    pub fn crash(&mut self) {
        self.is_up = false;
        self.batches.clear();
        self.model.blocks.clear();
    }

    pub async fn evict(&mut self, blocks: usize) {
        let event = self.model.evict(blocks);
        self.publish(vec![event]).await;
    }

    async fn publish(&mut self, events: Vec<Value>) {
        let payload = rmp_serde::to_vec(&json!([0.0, events, 0])).unwrap();
        if !self.is_muted {
            self.publisher.send(frames(self.batches.len() as u64, &payload)).await.unwrap();
        }
        self.batches.push(Some(payload));
    }
}

/// The topic, the number and the payload.
fn frames(number: u64, payload: &[u8]) -> ZmqMessage {
    let mut message = ZmqMessage::from("");
    message.push_back(number.to_be_bytes().to_vec().into());
    message.push_back(payload.to_vec().into());
    message
}

async fn serve_replays(mut socket: RouterSocket, engine: Arc<Mutex<Engine>>) {
    loop {
        let Ok(request) = socket.recv().await else { continue };
        let [client, empty, start] = &request.into_vec()[..] else { panic!("not three frames") };
        let start = u64::from_be_bytes(start[..].try_into().unwrap());
        let batches = (0..).zip(engine.lock().await.batches.clone()).skip(start as usize);
        for (number, payload) in batches.chain([(u64::MAX, Some(Vec::new()))]) {
            let Some(payload) = payload else { continue };
            let mut message = frames(number, &payload);
            message.push_front(empty.clone());
            message.push_front(client.clone());
            let _ = socket.send(message).await;
        }
    }
}

async fn health(State(engine): State<Arc<Mutex<Engine>>>) -> StatusCode {
    if engine.lock().await.is_up { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn complete(
    State(engine): State<Arc<Mutex<Engine>>>,
    Json(request): Json<Value>,
) -> Response {
    let mut is_stuck = engine.lock().await.is_stuck.subscribe();
    drop(is_stuck.wait_for(|is_stuck| !is_stuck).await);
    let mut engine = engine.lock().await;
    if !engine.is_up {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    }
    if request["prompt"].is_string() {
        return Json(engine.probed.clone()).into_response();
    }
    let model::Prefilled { digest, events } = engine.model.prefill(&request);
    engine.publish(events).await;
    let (count, streaming) = (request["max_tokens"].as_u64().unwrap(), Arc::new(()));
    engine.streaming = Arc::downgrade(&streaming);
    engine.requests.push(request);
    let only_token = engine.only_token;

    let chunks = stream::iter(1..=count).then(move |position| {
        let _held = &streaming;
        let token = only_token.unwrap_or(1000 + model::hash((digest, position)) % 1000);
        let chunk = json!({ "choices": [{
            "token_ids": [token],
            "logprobs": { "token_logprobs": [-1.0], "top_logprobs": [null] },
            "finish_reason": (position == count).then_some("length"),
        }]});
        async move {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok::<_, Infallible>(sse::Event::default().data(chunk.to_string()))
        }
    });
    Sse::new(chunks).into_response()
}
