//! The limit on large requests at once.

use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tonic::Code;

use super::serve;
use crate::{
    grpc::{Client, turn},
    http::request,
    server::{Server, Site, eventually},
};

const MIB: usize = 1 << 20;
const PATH: &str = "/v1/chat/completions";

/// A short request, padded to this size.
async fn status_of(server: &Server, bytes: usize) -> u16 {
    let short = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 1 });
    let body = " ".repeat(bytes) + &short.to_string();
    request(server, Method::POST, PATH).body(body).send().await.unwrap().status().as_u16()
}

#[tokio::test]
#[ignore = "heavy: `make limits-test`"]
async fn eight_of_the_largest_bodies_leave_room_only_for_smaller_ones() {
    let site = Site::shared().await;
    let server = serve(&site, 4096, &[]).await;
    let mut unfinished = Vec::new();
    for _ in 0..8 {
        let mut socket = TcpStream::connect(&server.http).await.unwrap();
        let head =
            format!("POST {PATH} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", 32 * MIB);
        socket.write_all((head + &" ".repeat(32 * MIB - 1)).as_bytes()).await.unwrap();
        unfinished.push(socket);
    }
    // The end of the last one is still in its socket.
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!([status_of(&server, 8 * MIB).await, status_of(&server, 10 * MIB).await], [200, 429]);

    let client = Client::new(&server);
    client.create("s", "").await.unwrap();
    let refusal = client.send(turn("s", "1", &"a".repeat(10 * MIB), 1)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.message().contains("256 MiB"), "{refusal}");
    client.send(turn("s", "1", "Hi", 1)).await.unwrap();

    drop(unfinished);
    eventually("there is room", async || status_of(&server, 31 * MIB).await == 200).await;
    server.stop().await;
}
