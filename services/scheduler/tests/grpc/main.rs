//! The scheduler over real gRPC, watching real pools.

#![allow(clippy::unwrap_used)]

mod worker;

use std::{sync::atomic::Ordering, time::Duration};

use hearth_cluster::{ClusterSecret, Member, PeerChannel, Peers, Role, serve_grpc};
use hearth_kvstore::{Chain, KeyRoot, ModelIdentity, Pool, PoolConfig, Scope, Token};
use hearth_proto::{
    encode_ids,
    v1::{
        PlaceRequest, PlaceResponse, placement_service_client::PlacementServiceClient,
        pool_service_server::PoolServiceServer,
    },
};
use hearth_scheduler::{Disaggregate, Policy};
use tokio::{net::TcpListener, sync::watch, time};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, service::Routes};
use worker::Worker;

const BLOCK_BYTES: u64 = 4096;
const POOL_BLOCKS: u64 = 64;
const PROMPT: [Token; 640] = [7; 640];

struct Cluster {
    secret: ClusterSecret,
    members: watch::Sender<Vec<Member>>,
    client: PlacementServiceClient<PeerChannel>,
}

impl Cluster {
    async fn start(mode: Disaggregate) -> Self {
        let secret = ClusterSecret::random();
        let peers = Peers::new(secret.clone());
        let (members, membership) = watch::channel(Vec::new());
        let policy = Policy { disaggregate: mode, ..Policy::default() };
        let routes = hearth_scheduler::routes(
            membership,
            peers.clone(),
            policy,
            Default::default(),
            CancellationToken::new(),
        );
        let client =
            PlacementServiceClient::new(peers.channel(&serve(routes, &secret).await).unwrap());
        Self { secret, members, client }
    }

    async fn join(&self, role: Role, worker: &Worker) -> String {
        let address =
            serve(Routes::new(PoolServiceServer::new(worker.clone())), &self.secret).await;
        self.members.send_modify(|members| {
            members.push(Member {
                address: address.clone(),
                role,
                transfer_address: None,
                model: None,
                draining: false,
            })
        });
        address
    }

    async fn send(&self, request: PlaceRequest) -> Result<PlaceResponse, Status> {
        Ok(self.client.clone().place(request).await?.into_inner())
    }

    /// Places the prompt until the scheduler has learnt enough to do it as `expected` says.
    async fn place_until(&self, expected: impl Fn(&PlaceResponse) -> bool) -> PlaceResponse {
        let block_ids = encode_ids(&chain().block_ids(&PROMPT));
        let request =
            PlaceRequest { block_ids, prompt_tokens: PROMPT.len() as u32, ..Default::default() };
        for _ in 0..1000 {
            match self.send(request.clone()).await {
                Ok(placement) if expected(&placement) => return placement,
                _ => time::sleep(Duration::from_millis(20)).await,
            }
        }
        panic!("still placed as {:?}", self.send(request).await);
    }
}

async fn serve(routes: Routes, secret: &ClusterSecret) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(serve_grpc(listener, routes, Some(secret.clone()), CancellationToken::new()));
    address
}

fn chain() -> Chain {
    let root = KeyRoot::new(&ModelIdentity {
        weights_digest: [0; 32],
        adapter: None,
        rope: String::new(),
        kv_dtype: String::new(),
        layout: String::new(),
    });
    Chain::new(root, Scope::new("acme"))
}

fn pool_holding(blocks: usize) -> Pool {
    let (block_bytes, dram_bytes) = (BLOCK_BYTES as usize, POOL_BLOCKS * BLOCK_BYTES);
    let pool = Pool::open(PoolConfig::new(block_bytes, dram_bytes)).unwrap();
    store(&pool, blocks);
    pool
}

fn store(pool: &Pool, blocks: usize) {
    for key in chain().keys(&PROMPT).into_iter().take(blocks) {
        pool.allocate().unwrap().publish(key);
    }
}

#[tokio::test]
async fn a_prompt_follows_its_prefix_and_the_membership() {
    let cluster = Cluster::start(Disaggregate::Always).await;
    let (first, second) = (Worker::new(pool_holding(12)), Worker::new(pool_holding(0)));
    let decoder = cluster.join(Role::Decode, &Worker::new(pool_holding(0))).await;
    let first_address = cluster.join(Role::Prefill, &first).await;
    let second_address = cluster.join(Role::Prefill, &second).await;

    let placement = cluster.place_until(|placement| placement.matched_blocks == 12).await;
    assert_eq!((&placement.prefill_address, placement.decode_address), (&first_address, decoder));

    store(&second.pool(), 20);
    let placement = cluster.place_until(|placement| placement.matched_blocks == 20).await;
    assert_eq!(placement.prefill_address, second_address);

    cluster.members.send_modify(|members| members.truncate(1));
    let placement = cluster.place_until(|placement| placement.prefill_address.is_empty()).await;
    assert_eq!(placement.matched_blocks, 0);
}

#[tokio::test]
async fn the_index_recovers_from_a_lost_message_and_from_a_restart() {
    let cluster = Cluster::start(Disaggregate::Auto).await;
    let worker = Worker::new(pool_holding(3));
    cluster.join(Role::Both, &worker).await;
    cluster.place_until(|placement| placement.matched_blocks == 3).await;

    worker.lose_events.store(true, Ordering::SeqCst);
    store(&worker.pool(), 9);
    cluster.place_until(|placement| placement.matched_blocks == 9).await;
    assert!(!worker.lose_events.load(Ordering::SeqCst));

    *worker.pool.lock() = pool_holding(5);
    cluster.place_until(|placement| placement.matched_blocks == 5).await;
}

#[tokio::test]
async fn a_silent_worker_is_passed_over_until_it_speaks_again() {
    let cluster = Cluster::start(Disaggregate::Never).await;
    let warm = Worker::new(pool_holding(20));
    let warm_address = cluster.join(Role::Both, &warm).await;
    cluster.place_until(|placement| placement.matched_blocks == 20).await;

    warm.paused.store(true, Ordering::SeqCst);
    cluster.place_until(|placement| placement.matched_blocks == 0).await;
    cluster.join(Role::Both, &Worker::new(pool_holding(1))).await;
    let placement = cluster.place_until(|placement| placement.matched_blocks == 1).await;
    assert_ne!(placement.decode_address, warm_address);

    warm.paused.store(false, Ordering::SeqCst);
    cluster.place_until(|placement| placement.matched_blocks == 20).await;
}

#[tokio::test]
async fn a_worker_that_cannot_be_watched_is_still_placed() {
    let cluster = Cluster::start(Disaggregate::Auto).await;
    let address = serve(Routes::default(), &cluster.secret).await;
    cluster.members.send_replace(vec![Member {
        address: address.clone(),
        role: Role::Decode,
        transfer_address: None,
        model: None,
        draining: false,
    }]);
    cluster.place_until(|placement| placement.decode_address == address).await;
}

#[tokio::test]
async fn requests_that_cannot_be_placed_say_why() {
    let cluster = Cluster::start(Disaggregate::Auto).await;
    cluster.join(Role::Prefill, &Worker::new(pool_holding(0))).await;
    for (id_bytes, prompt_tokens, code) in [
        (32, 32, Code::Unavailable),
        (31, 32, Code::InvalidArgument),
        (32, 31, Code::InvalidArgument),
    ] {
        let request =
            PlaceRequest { block_ids: vec![0; id_bytes], prompt_tokens, ..Default::default() };
        assert_eq!(cluster.send(request).await.unwrap_err().code(), code);
    }
}
