//! Each fault gives a clear error or a miss: never a panic, a wrong token or a lost session.

use std::{
    fs,
    future::IntoFuture,
    path::{Path, PathBuf},
};

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    time::timeout,
};
use tonic::Code;

use crate::{
    grpc::{Client, STORY, SYSTEM_PROMPT, turn},
    http::{self, body_of, completion},
    server::{SHORT_PATIENCE, Site, error_of},
};

fn files_under(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(files_under(&path, extension));
        } else if path.extension().is_some_and(|found| found == extension) {
            files.push(path);
        }
    }
    files
}

#[tokio::test]
async fn an_unknown_model_is_named() {
    let site = Site::new().await;
    let empty_hub = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", empty_hub.local_addr().unwrap());
    tokio::spawn(axum::serve(empty_hub, axum::Router::new()).into_future());

    let (missing, empty) = (site.path("missing"), site.path("empty"));
    fs::create_dir(&empty).unwrap();
    let cases = [
        ("nobody/nothing", "unknown model"),
        (missing.to_str().unwrap(), "folder"),
        (empty.to_str().unwrap(), "has no config.json"),
    ];
    for (model, cause) in cases {
        let mut command = site.up_command(&["--model", model]);
        command
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HOME", site.path("hub"))
            .env_remove("HF_TOKEN");
        let error = error_of(command).await;
        assert!(error.contains(model) && error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_download_waits_for_one_that_another_process_has_begun() {
    let site = Site::shared().await;
    let hub = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let command = || {
        let mut command = site.up_command(&["--model", "nobody/nothing"]);
        command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
        command.env("HF_HUB_CACHE", site.path("hub")).env_remove("HF_TOKEN");
        command
    };
    let mut first = command().spawn().unwrap();
    let _unanswered = hub.accept().await.unwrap();

    let mut second = command();
    second.env("HEARTH_DATA_DIR", site.path("second")).env("HEARTH_LOG", "info");
    let mut second = second.spawn().unwrap();
    let mut log = BufReader::new(second.stderr.take().unwrap()).lines();
    let waits = async {
        while !log.next_line().await.unwrap().unwrap().contains("waiting for another process") {}
    };
    tokio::select! {
        () = waits => {}
        _ = hub.accept() => panic!("both are downloading"),
    }
    first.kill().await.unwrap();
    timeout(SHORT_PATIENCE, hub.accept()).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_port_or_data_folder_in_use_is_named_and_its_holder_goes_on() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let client = Client::new(&server);
    client.create("s", SYSTEM_PROMPT).await.unwrap();

    let other_folder = site.path("other");
    for (flag, address) in [("--http", &server.http), ("--grpc", &server.grpc)] {
        let flags = [flag, address, "--data-dir", other_folder.to_str().unwrap()];
        let error = error_of(site.up_command(&flags)).await;
        assert!(error.contains(address) && error.contains("in use"), "{error}");
    }
    let error = error_of(site.up_command(&[])).await;
    assert!(error.contains(site.path("data").to_str().unwrap()), "{error}");
    assert!(error.contains("another process"), "{error}");

    client.send(turn("s", "1", "Hi", 1)).await.unwrap();
    server.kill().await;
}

#[tokio::test]
async fn a_prompt_past_the_window_or_the_pool_is_refused_and_the_session_goes_on() {
    let site = Site::new().await;
    let server = site.up(&["--dram", "8MiB"]).await;
    let client = Client::new(&server);
    client.create("s", SYSTEM_PROMPT).await.unwrap();

    // With the template and the system prompt, each is 17 tokens more.
    for (words, named) in [(9000, ["9017", "8191"]), (1000, ["1017", "--dram"])] {
        let text = vec!["word"; words].join(" ");
        let status = client.send(turn("s", "1", &text, 1)).await.unwrap_err();
        assert_eq!(status.code(), Code::OutOfRange);
        assert!(named.iter().all(|part| status.message().contains(part)), "{status}");

        let body = body_of(completion(&server, &text, json!({ "stream": true })), 400).await;
        assert_eq!(body["error"]["code"], "context_length_exceeded");
        assert!(body["error"]["message"].as_str().unwrap().starts_with(status.message()), "{body}");
    }
    client.send(turn("s", "1", "Hi", 1)).await.unwrap();
    assert_eq!(client.read("s").await.unwrap().0.turn_count, 1);
    server.kill().await;
}

#[tokio::test]
async fn a_damaged_block_file_is_a_miss() {
    let site = Site::new().await;
    let text = [STORY; 3].join(" ");
    let server = site.up(&["--nvme", "8MiB"]).await;
    let intact = Client::new(&server).ask(SYSTEM_PROMPT, &text, 4).await;
    server.stop().await;

    let damages: [fn(&mut Vec<u8>); 2] = [
        |bytes| bytes.iter_mut().step_by(100_000).for_each(|byte| *byte ^= 0x40),
        |bytes| bytes.truncate(1000),
    ];
    for damage in damages {
        let slabs = files_under(&site.path("data/pool"), "slab");
        assert!(!slabs.is_empty());
        for slab in slabs {
            let mut bytes = fs::read(&slab).unwrap();
            damage(&mut bytes);
            fs::write(&slab, bytes).unwrap();
        }
        let server = site.up(&["--nvme", "8MiB"]).await;
        let reply = Client::new(&server).ask(SYSTEM_PROMPT, &text, 4).await;
        assert_eq!((reply.usage().cached_tokens, reply.bits()), (0, intact.bits()));
        server.stop().await;
    }
}

#[tokio::test]
async fn a_damaged_session_store_is_an_error_and_is_not_emptied() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    Client::new(&server).create("s", SYSTEM_PROMPT).await.unwrap();
    server.kill().await;

    let log = files_under(&site.path("data/sessions"), "log").into_iter().max().unwrap();
    let intact = fs::read(&log).unwrap();
    fs::write(&log, &intact[..intact.len() / 2]).unwrap();
    let error = error_of(site.up_command(&[])).await;
    assert!(error.contains("session store is damaged"), "{error}");

    fs::write(&log, intact).unwrap();
    let server = site.up(&[]).await;
    assert_eq!(Client::new(&server).read("s").await.unwrap().0.system_prompt, SYSTEM_PROMPT);
    server.kill().await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_fails_only_session_writes_and_only_while_it_is_full() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    let client = Client::new(&server);
    client.create("s", SYSTEM_PROMPT).await.unwrap();
    client.send(turn("s", "1", "Hi", 2)).await.unwrap();

    server.limit_files_to("0").await;
    for _ in 0..2 {
        let status = client.send(turn("s", "2", STORY, 2)).await.unwrap_err();
        assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
        assert!(status.message().contains("cannot write to the session store"), "{status}");
        assert_eq!(client.read("s").await.unwrap().0.turn_count, 1);
    }
    let while_full = body_of(completion(&server, STORY, json!({})), 200).await;
    assert_eq!(http::get(&server, "/readyz").await.status(), 200);

    server.limit_files_to("unlimited").await;
    let second = client.send(turn("s", "2", STORY, 2)).await.unwrap();
    server.kill().await;

    let server = site.up(&[]).await;
    let (_, turns) = Client::new(&server).read("s").await.unwrap();
    assert_eq!((turns.len(), &turns[1].reply), (2, &second.text));
    let afterwards = body_of(completion(&server, STORY, json!({})), 200).await;
    assert_eq!(afterwards["choices"], while_full["choices"]);
    server.kill().await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_restart_on_a_disk_that_is_still_full_keeps_the_sessions_and_the_cache() {
    let site = Site::new().await;
    let server = site.up(&[]).await;
    Client::new(&server).create("s", SYSTEM_PROMPT).await.unwrap();
    let before = body_of(completion(&server, STORY, json!({})), 200).await;
    server.stop().await;

    let server = site.up(&[]).await;
    Client::new(&server).send(turn("s", "1", "Hi", 2)).await.unwrap();
    server.limit_files_to("0").await;
    Client::new(&server).send(turn("s", "2", "Hi", 2)).await.unwrap_err();
    server.kill().await;

    let server = site.up_on_a_full_disk().await;
    let after = body_of(completion(&server, STORY, json!({})), 200).await;
    assert_eq!(after["choices"], before["choices"]);
    assert!(after["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0);
    let client = Client::new(&server);
    assert_eq!(client.read("s").await.unwrap().0.turn_count, 1);
    let status = client.send(turn("s", "2", "Hi", 2)).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted, "{status}");

    server.limit_files_to("unlimited").await;
    client.send(turn("s", "2", "Hi", 2)).await.unwrap();
    assert_eq!(client.read("s").await.unwrap().0.turn_count, 2);
    server.kill().await;
}
