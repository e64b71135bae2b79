//! Keys and rates, as they change under a running server.

use std::{fs, os::unix::fs::symlink, path::Path};

use hearth_proto::v1::{RetireGatewaysRequest, retirement_service_client::RetirementServiceClient};
use reqwest::Method;
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    grpc::{Client, channel, turn},
    http::{self, completion},
    server::{MODEL, Server, Site, eventually},
};

/// Changes a folder's files as the kubelet does: all at once, by moving a link above them.
pub fn mount(folder: &Path, files: &[(&str, &str)]) {
    let version = folder.join(format!("..{}", uuid::Uuid::new_v4()));
    fs::create_dir_all(&version).unwrap();
    for (name, text) in files {
        fs::write(version.join(name), text).unwrap();
        if !folder.join(name).is_symlink() {
            symlink(Path::new("..data").join(name), folder.join(name)).unwrap();
        }
    }
    symlink(&version, folder.join("..next")).unwrap();
    fs::rename(folder.join("..next"), folder.join("..data")).unwrap();
}

async fn is_let_in(server: &Server, key: &str) -> bool {
    let request = http::request(server, Method::GET, "/v1/models").bearer_auth(key);
    request.send().await.unwrap().status() != 401
}

#[tokio::test]
async fn keys_follow_their_files_and_a_bad_file_changes_nothing() {
    let site = Site::shared().await;
    let (folder, file) = (site.path("secret"), site.path("secret/tenants.toml"));
    let tenants = format!(
        "\u{FEFF}operator_keys = ['boss-key']\r\n\
         [[tenant]]\r\nname = 'red'\r\napi_keys_file = {:?}\r\n",
        folder.join("red")
    );
    mount(&folder, &[("tenants.toml", &tenants), ("red", "old-key\n")]);
    let server = site.up(&["--engine", "sim", "--tenants-file", file.to_str().unwrap()]).await;
    Client::with_key(&server, "old-key").create("s", "").await.unwrap();

    // With nothing to choose, an operator gets as far as the check of the request.
    let as_operator = async |key| {
        let request = Client::with_key(&server, key).signed(RetireGatewaysRequest::default());
        let mut service = RetirementServiceClient::new(channel(&server));
        service.retire_gateways(request).await.unwrap_err().code()
    };
    assert_eq!(as_operator("boss-key").await, Code::InvalidArgument);
    assert_eq!(as_operator("old-key").await, Code::PermissionDenied);
    assert_eq!(as_operator("new-key").await, Code::Unauthenticated);
    assert!(!is_let_in(&server, "boss-key").await);

    let mistakes = [
        (format!("{tenants}pool_bytes = 'lots'"), "line 5: `tenant[0].pool_bytes`"),
        (String::new(), "lets anyone in"),
    ];
    for (text, cause) in mistakes {
        mount(&folder, &[("tenants.toml", &text), ("red", "new-key")]);
        server.logged(cause).await;
        assert!(is_let_in(&server, "old-key").await && !is_let_in(&server, "new-key").await);
    }
    mount(&folder, &[("tenants.toml", &tenants), ("red", "new-key")]);
    eventually("the new key works", async || is_let_in(&server, "new-key").await).await;
    assert!(!is_let_in(&server, "old-key").await);
    Client::with_key(&server, "new-key").read("s").await.unwrap();
    assert!(!server.kill().await.contains("-key"), "a key is in the log");
}

#[tokio::test]
async fn a_tenant_over_its_rate_is_told_when_to_come_back_in_every_dialect() {
    let site = Site::shared().await;
    let config = site.path("hearth.toml");
    let tenants = r#"
        [[tenant]]
        name = 'a"} 1 \'
        api_keys = ["slow-key"]
        requests_per_minute = 1
        request_burst = 2
        [[tenant]]
        name = "free"
        api_keys = ["free-key"]
    "#;
    fs::write(&config, format!("operator_keys = ['boss-key']\n{tenants}")).unwrap();
    let server = site.up(&["--engine", "sim", "--config", config.to_str().unwrap()]).await;
    let slow = Client::with_key(&server, "slow-key");
    slow.create("s", "").await.unwrap();
    slow.send(turn("s", "1", "Hi", 1)).await.unwrap();

    // Large enough that a client would not hear a refusal that left it unread.
    let body = json!({ "model": MODEL, "input": "x".repeat(8 << 20) });
    for path in ["/v1/chat/completions", "/v1/responses", "/v1/messages"] {
        let request = http::request(&server, Method::POST, path).bearer_auth("slow-key");
        let response = request.json(&body).send().await.unwrap();
        let header = |name| response.headers()[name].to_str().unwrap().parse::<u64>().unwrap();
        assert_eq!(response.status(), 429);
        assert_eq!(header("retry-after"), header("retry-after-ms").div_ceil(1000));
        assert!((1..=60_001).contains(&header("retry-after-ms")));
        assert_eq!(response.headers()["x-should-retry"], "true");
        assert_eq!(response.json::<Value>().await.unwrap()["error"]["type"], "rate_limit_error");
    }
    let refusal = slow.send(turn("s", "2", "Hi", 1)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.metadata().contains_key("grpc-retry-pushback-ms"));
    slow.cancel("s", "1").await.unwrap();
    http::body_of(completion(&server, "Hi", json!({})).bearer_auth("free-key"), 200).await;

    let series = r#"hearth_rate_limited_requests_total{tenant="a\"} 1 \\"} 4"#;
    for (key, is_shown) in [("boss-key", true), ("free-key", false)] {
        let request = http::request(&server, Method::GET, "/metrics").bearer_auth(key);
        let page = request.send().await.unwrap().text().await.unwrap();
        assert_eq!(
            (page.contains(series), page.contains("tenant=")),
            (is_shown, is_shown),
            "{page}"
        );
    }
}
