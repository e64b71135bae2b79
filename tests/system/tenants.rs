//! Tenants share neither sessions nor blocks, and nobody else gets in.

use std::fs;

use hearth_proto::v1::Tier;
use reqwest::Method;
use serde_json::json;
use tonic::Code;

use crate::{
    grpc::{Client, STORY, SYSTEM_PROMPT, turn},
    http::{self, body_of, completion},
    server::{Site, error_of, hearth},
};

const CONFIG: &str = r#"
[[tenant]]
name = "red"
api_keys = ["red-key"]

[[tenant]]
name = "blue"
api_keys = ["blue-key"]

[[tenant]]
name = "green"
api_keys = ["green-key"]
"#;

#[tokio::test]
async fn a_tenant_hits_only_its_own_blocks_and_sees_only_its_own_sessions() {
    let site = Site::new().await;
    let config = site.path("hearth.toml");
    fs::write(&config, CONFIG).unwrap();
    let flags = ["--config", config.to_str().unwrap()];
    let server = site.up(&flags).await;

    for stranger in [Client::new(&server), Client::with_key(&server, "wrong")] {
        assert_eq!(stranger.create("s", "").await.unwrap_err().code(), Code::Unauthenticated);
    }
    body_of(completion(&server, STORY, json!({})).bearer_auth("wrong"), 401).await;
    body_of(http::request(&server, Method::GET, "/v1/models"), 401).await;
    assert!(error_of(hearth(&["pool", "--endpoint", &server.grpc])).await.contains("API key"));
    assert_eq!(http::get(&server, "/readyz").await.status(), 200);

    let (red, blue) = (Client::with_key(&server, "red-key"), Client::with_key(&server, "blue-key"));
    let unknown = blue.read("s").await.unwrap_err();
    red.create("s", SYSTEM_PROMPT).await.unwrap();
    // More than a block, so that there is a whole one to hit as well as a partial one.
    let text = [STORY; 3].join(" ");
    let reds = red.send(turn("s", "1", &text, 2)).await.unwrap();
    let cached_tokens = reds.usage().prompt_tokens - 1;
    let refusals = [
        blue.read("s").await.unwrap_err(),
        blue.send(turn("s", "1", &text, 2)).await.unwrap_err(),
        blue.cancel("s", "1").await.unwrap_err(),
        blue.close("s").await.unwrap_err(),
    ];
    for refusal in refusals {
        assert_eq!((refusal.code(), refusal.message()), (Code::NotFound, unknown.message()));
    }

    blue.create("s", SYSTEM_PROMPT).await.unwrap();
    let blues = blue.send(turn("s", "1", &text, 2)).await.unwrap();
    assert_eq!((blues.usage().cached_tokens, blues.bits()), (0, reds.bits()));
    let request = completion(&server, &text, json!({ "max_tokens": 1 }));
    let body = body_of(request.header("x-api-key", "red-key"), 200).await;
    assert_eq!(body["usage"]["prompt_tokens_details"]["cached_tokens"], cached_tokens);
    assert!(!server.stop().await.contains("red-key"), "a key is in the log");

    let server = site.up(&flags).await;
    for (key, expected) in [("green-key", 0), ("red-key", cached_tokens)] {
        let reply = Client::with_key(&server, key).ask(SYSTEM_PROMPT, &text, 1).await;
        assert_eq!(
            (reply.usage().cached_tokens, reply.cached_from(Tier::Nvme)),
            (expected, expected)
        );
    }
    server.kill().await;
}
