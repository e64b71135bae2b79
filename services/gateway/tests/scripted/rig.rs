//! A gateway on loopback, for a model whose tokens are single bytes.

use std::{future::IntoFuture, sync::Arc, time::Duration};

use hearth_cluster::{
    ClusterSecret, ClusterView, Member, Peers, Role, ServedModel, Tenants, serve_grpc,
};
use hearth_context::{ModelFiles, Renderer};
use hearth_gateway::{Config, Gateway};
use hearth_kvstore::KeyRoot;
use hearth_proto::v1::{
    PurgeDataRequest, admin_service_client::AdminServiceClient,
    decode_service_server::DecodeServiceServer, placement_service_server::PlacementServiceServer,
    session_service_client::SessionServiceClient,
};
use serde_json::{Map, json};
use tempfile::TempDir;
use tokio::{
    net::TcpListener,
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::Channel};

use crate::worker::{Call, Scheduler, Worker};

/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(90);
pub const WINDOW_TOKENS: usize = 100;
/// Spells "ab", which the tokenizer would write as two tokens.
pub const AB_TOKEN: u32 = 256;
pub const END_TOKEN: u32 = 257;
/// Ends each message with `;`.
pub const TEMPLATE: &str = "{% for m in messages %}{{ m.content }};{% endfor %}";

pub struct Rig {
    pub gateway: Gateway,
    pub url: String,
    pub client: SessionServiceClient<Channel>,
    admin: AdminServiceClient<Channel>,
    pub calls: mpsc::Receiver<Call>,
    pub members: watch::Sender<Vec<Member>>,
    pub scheduler: Scheduler,
    /// Its workers refuse to take over a reply that is still running.
    pub keeps_replies_in_place: Arc<std::sync::atomic::AtomicBool>,
    call_sender: mpsc::Sender<Call>,
    pub sessions_dir: TempDir,
    window_tokens: usize,
}

impl Rig {
    /// Starts with one worker.
    pub async fn start() -> Self {
        Self::start_on(TempDir::new().unwrap(), WINDOW_TOKENS).await
    }

    pub async fn start_on(sessions_dir: TempDir, window_tokens: usize) -> Self {
        Self::start_with(sessions_dir, window_tokens, TEMPLATE).await
    }

    pub async fn start_with(sessions_dir: TempDir, window_tokens: usize, template: &str) -> Self {
        let (call_sender, calls) = mpsc::channel(16);
        let (listener, address) = listen().await;
        let scheduler = Scheduler::default();
        let (_, schedulers) = watch::channel(vec![address]);
        let (members, workers) = watch::channel(Vec::new());
        let routes = Routes::new(PlacementServiceServer::new(scheduler.clone()));
        tokio::spawn(serve_grpc(listener, routes, None, CancellationToken::new()));

        let gateway = Gateway::open(Config {
            model: "bytes".to_owned(),
            renderer: Arc::new(renderer(template)),
            sessions_dir: sessions_dir.path().to_owned(),
            tenants: Tenants::default(),
            view: ClusterView { workers, schedulers },
            peers: Peers::new(ClusterSecret::random()),
            purges: Default::default(),
            cache: Default::default(),
        })
        .unwrap();

        let (listener, grpc) = listen().await;
        tokio::spawn(serve_grpc(listener, gateway.grpc_routes(), None, CancellationToken::new()));
        let (listener, http) = listen().await;
        tokio::spawn(axum::serve(listener, gateway.http_router()).into_future());
        let rig = Self {
            gateway,
            url: format!("http://{http}"),
            client: SessionServiceClient::connect(format!("http://{grpc}")).await.unwrap(),
            admin: AdminServiceClient::connect(format!("http://{grpc}")).await.unwrap(),
            calls,
            members,
            scheduler,
            keeps_replies_in_place: Arc::default(),
            call_sender,
            sessions_dir,
            window_tokens,
        };
        rig.add_worker(0).await;
        rig
    }

    /// Returns the address of a new worker, each byte of whose key root is `root`.
    pub async fn add_worker(&self, root: u8) -> String {
        let (listener, address) = listen().await;
        let worker = Worker {
            address: address.clone(),
            calls: self.call_sender.clone(),
            keeps_replies_in_place: Arc::clone(&self.keeps_replies_in_place),
            passages: Default::default(),
        };
        let routes = Routes::new(DecodeServiceServer::new(worker));
        tokio::spawn(serve_grpc(listener, routes, None, CancellationToken::new()));
        let key_root = KeyRoot::from_bytes([root; 32]);
        let member = Member {
            address: address.clone(),
            role: Role::Both,
            transfer_address: None,
            model: Some(ServedModel {
                name: "bytes".into(),
                key_root,
                window_tokens: self.window_tokens,
                room_tokens: None,
            }),
            draining: false,
        };
        self.members.send_modify(|members| members.push(member));
        address
    }

    /// Purges one session of the only tenant, or all of it.
    pub async fn purge(&mut self, session: Option<&str>) {
        let (tenant, session) = ("default".to_owned(), session.map(str::to_owned));
        let request = PurgeDataRequest { tenant, session, ..Default::default() };
        self.admin.purge_data(request).await.unwrap();
    }

    pub async fn next_call(&mut self) -> Call {
        timeout(PATIENCE, self.calls.recv()).await.expect("no worker was called").unwrap()
    }
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

fn renderer(template: &str) -> Renderer {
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
        "added_tokens": [{
            "id": END_TOKEN + 1, "content": "<|turn|>", "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        }],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    });
    Renderer::new(&ModelFiles {
        tokenizer_json: tokenizer.to_string(),
        tokenizer_config_json: "{}".to_owned(),
        chat_template_jinja: Some(template.to_owned()),
        config_json: json!({ "eos_token_id": END_TOKEN }).to_string(),
        generation_config_json: None,
    })
    .unwrap()
}
