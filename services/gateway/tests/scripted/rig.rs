//! A gateway on loopback, for a model whose tokens are single bytes.

use std::{future::IntoFuture, sync::Arc};

use hearth_cluster::{ClusterSecret, Peers, Tenants, serve_grpc};
use hearth_context::{ModelFiles, Renderer};
use hearth_gateway::{Config, Gateway};
use hearth_kvstore::{KeyRoot, ModelIdentity};
use hearth_proto::v1::{
    decode_service_server::DecodeServiceServer, placement_service_server::PlacementServiceServer,
    session_service_client::SessionServiceClient,
};
use serde_json::{Map, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::Channel};

use crate::worker::{Call, Worker};

pub const WINDOW_TOKENS: usize = 100;
/// Spells "ab", which the tokenizer would write as two tokens.
pub const AB_TOKEN: u32 = 256;
pub const END_TOKEN: u32 = 257;

pub struct Rig {
    pub url: String,
    pub client: SessionServiceClient<Channel>,
    pub calls: mpsc::Receiver<Call>,
    _sessions_dir: TempDir,
}

impl Rig {
    pub async fn start() -> Self {
        let (sender, calls) = mpsc::channel(16);
        let (listener, address) = listen().await;
        let worker = Worker { address: address.clone(), calls: sender };
        let routes = Routes::new(DecodeServiceServer::new(worker.clone()))
            .add_service(PlacementServiceServer::new(worker));
        tokio::spawn(serve_grpc(listener, routes, None, CancellationToken::new()));

        let sessions_dir = TempDir::new().unwrap();
        let gateway = Gateway::open(Config {
            model: "bytes".to_owned(),
            renderer: Arc::new(renderer()),
            key_root: KeyRoot::new(&ModelIdentity {
                weights_digest: [0; 32],
                adapter: None,
                rope: String::new(),
                kv_dtype: String::new(),
                layout: String::new(),
            }),
            window_tokens: WINDOW_TOKENS,
            sessions_dir: sessions_dir.path().to_owned(),
            tenants: Tenants::default(),
            scheduler_address: address,
            peers: Peers::new(ClusterSecret::random()),
        })
        .unwrap();

        let (listener, grpc) = listen().await;
        tokio::spawn(serve_grpc(listener, gateway.grpc_routes(), None, CancellationToken::new()));
        let (listener, http) = listen().await;
        tokio::spawn(axum::serve(listener, gateway.http_router()).into_future());
        Self {
            url: format!("http://{http}"),
            client: SessionServiceClient::connect(format!("http://{grpc}")).await.unwrap(),
            calls,
            _sessions_dir: sessions_dir,
        }
    }

    pub async fn next_call(&mut self) -> Call {
        self.calls.recv().await.unwrap()
    }
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Its template ends each message with `;`.
fn renderer() -> Renderer {
    let mut stand_ins = '\u{100}'..;
    let mut vocabulary = Map::new();
    for byte in 0..=u8::MAX {
        let is_printable = matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
        let letter = if is_printable { char::from(byte) } else { stand_ins.next().unwrap() };
        vocabulary.insert(letter.to_string(), byte.into());
    }
    vocabulary.insert("ab".to_owned(), AB_TOKEN.into());
    vocabulary.insert("end".to_owned(), END_TOKEN.into());
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true,
    });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    });
    Renderer::new(&ModelFiles {
        tokenizer_json: tokenizer.to_string(),
        tokenizer_config_json: "{}".to_owned(),
        chat_template_jinja: Some("{% for m in messages %}{{ m.content }};{% endfor %}".to_owned()),
        config_json: json!({ "eos_token_id": END_TOKEN }).to_string(),
        generation_config_json: None,
    })
    .unwrap()
}
