//! A real server on loopback, called through `Peers`.

use hearth_cluster::{ClusterSecret, Peers, ServeError, serve_grpc};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tonic::codegen::tokio_stream;
use tonic::service::Routes;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

struct Server {
    address: String,
    peers: Peers,
    shutdown: CancellationToken,
    task: JoinHandle<Result<(), ServeError>>,
}

async fn start() -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let address = listener.local_addr().expect("a bound socket").to_string();
    let secret = ClusterSecret::random();
    let peers = Peers::new(secret.clone());
    let shutdown = CancellationToken::new();
    let server = serve_grpc(listener, Routes::default(), Some(secret), shutdown.clone());
    Server { address, peers, shutdown, task: tokio::spawn(server) }
}

#[tokio::test]
async fn only_members_are_served() {
    let server = start().await;
    let mut member = HealthClient::new(server.peers.channel(&server.address).unwrap());
    let health = member.check(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(health.status(), ServingStatus::Serving);

    let other_cluster = Peers::new(ClusterSecret::random());
    let mut stranger = HealthClient::new(other_cluster.channel(&server.address).unwrap());
    let refusal = stranger.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unauthenticated);
}

#[tokio::test]
async fn reflection_lists_the_api() {
    let server = start().await;
    let mut client = ServerReflectionClient::new(server.peers.channel(&server.address).unwrap());
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let answers = client.server_reflection_info(tokio_stream::once(request)).await.unwrap();
    let answer = answers.into_inner().message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = answer else {
        panic!("expected a list, got {answer:?}");
    };
    assert!(list.service.iter().any(|service| service.name == "hearth.v1.SessionService"));
}

#[tokio::test]
async fn an_endless_call_hears_of_shutdown_and_cannot_prevent_it() {
    let server = start().await;
    let mut client = HealthClient::new(server.peers.channel(&server.address).unwrap());
    let mut watch = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    server.shutdown.cancel();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    server.task.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_malformed_address_is_an_error() {
    let refusal = Peers::new(ClusterSecret::random()).channel("no spaces:1").unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
}
