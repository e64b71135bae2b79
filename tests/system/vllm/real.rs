//! Two real vLLM servers, from the Python environment that `VLLM_ENV` names.

use std::{env, net::SocketAddr, path::Path};

use hearth_proto::v1::Tier;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use super::{free_address, index::Index, worker};
use crate::{
    cluster::{Cluster, await_members, placements},
    grpc::{Client, STORY, SYSTEM_PROMPT, turn},
    http::{body_of, completion, metric, total},
    server::{MODEL, PATIENCE, Server, Site, eventually, hearth, output_of},
};

/// Killed, with its engine's processes, when it is dropped.
struct Vllm(Child);

/// The ports of one vLLM and its worker, which last across restarts.
struct Ports {
    http: SocketAddr,
    pool: SocketAddr,
    events: SocketAddr,
    replay: SocketAddr,
}

impl Ports {
    fn new() -> Self {
        let [http, pool, events, replay] = std::array::from_fn(|_| free_address());
        Self { http, pool, events, replay }
    }

    fn vllm(&self) -> Vllm {
        let connector = json!({
            "kv_connector": "HearthConnector",
            "kv_connector_module_path": "hearthkv.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": { "address": self.pool },
        });
        let events = json!({
            "enable_kv_cache_events": true,
            "endpoint": format!("tcp://{}", self.events),
            "replay_endpoint": format!("tcp://{}", self.replay),
        });
        let environment = env::var("VLLM_ENV").expect("VLLM_ENV names no environment");
        let mut command = Command::new(Path::new(&environment).join("bin/vllm"));
        command
            .args(["serve", MODEL, "--host=127.0.0.1", &format!("--port={}", self.http.port())])
            .args(["--block-size=32", "--disable-hybrid-kv-cache-manager"])
            .args(["--scheduling-policy=priority", "--structured-outputs-config.backend=guidance"])
            .args(["--kv-transfer-config", &connector.to_string()])
            .args(["--kv-events-config", &events.to_string()])
            .args(["--enforce-eager", "--max-model-len=2048", "--kv-cache-memory-bytes=134217728"])
            .args(["--gpu-memory-utilization=0.2", "--disable-uvicorn-access-log"])
            .envs([("VLLM_NO_USAGE_STATS", "1"), ("VLLM_HOST_IP", "127.0.0.1")]);
        Vllm(command.process_group(0).spawn().unwrap())
    }

    async fn worker(&self, cluster: &Cluster<'_>, role: &str) -> Server {
        let flags = ["--transfer-listen", &self.pool.to_string(), "--dram", "128MiB"];
        worker(cluster, role, &format!("http://{}", self.http), &flags).await
    }
}

impl Drop for Vllm {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

#[tokio::test]
#[ignore = "needs vLLM: make vllm-test VLLM_ENV=DIR"]
async fn a_session_runs_on_disaggregated_vllm_workers_and_outlives_a_vllm() {
    let site = Site::new().await;
    let cluster = Cluster::start(&site).await;
    let (prefill_ports, decode_ports) = (Ports::new(), Ports::new());
    let (prefiller, _decoder) = (prefill_ports.vllm(), decode_ports.vllm());
    let (gateway, scheduler, prefill, decode) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&["--disaggregate", "always"]),
        prefill_ports.worker(&cluster, "prefill"),
        decode_ports.worker(&cluster, "decode"),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("prefill", 1), ("decode", 1)])
        .await;
    let client = Client::new(&gateway);
    client.create("s", SYSTEM_PROMPT).await.unwrap();
    let task = format!("{} What is the capital of France?", STORY.repeat(30));
    let first = client.send(turn("s", "1", &task, 8)).await.unwrap();
    let blocks = first.usage().prompt_tokens / 32;
    assert_eq!(first.usage().cached_tokens, 0);
    assert_eq!(total(&decode, "hearth_transfer_received_blocks_total").await, u64::from(blocks));
    let second = client.send(turn("s", "2", "Go on.", 8)).await.unwrap();
    assert_eq!(second.cached_from(Tier::Hbm), blocks * 32);
    assert_eq!(placements(&gateway, "prefill"), [prefill.address("listen"); 2]);
    assert_eq!(metric(&decode, "hearth_hand_off_seconds_count").await, 2);

    let mut index = Index::of(&prefill);
    let prompt_blocks = second.usage().prompt_tokens as usize / 32;
    index.until(|held| held.len() == prompt_blocks).await;
    let words = ["explain", "s", "--json", "--endpoint", &gateway.grpc];
    let explained: Value = serde_json::from_str(&output_of(hearth(&words), "").await).unwrap();
    assert_eq!(explained["turns"][1]["cached_by_tier"]["hbm"], blocks * 32);

    // The decoder's vLLM computed only what follows the last whole block of each prompt.
    let after_blocks = |tokens: u32| u64::from((tokens - 1) % 32 + 1);
    let computed = total(&decode, "hearth_engine_computed_tokens_total").await;
    let prompts = [&first, &second].map(|reply| after_blocks(reply.usage().prompt_tokens));
    assert!(computed <= prompts.iter().sum::<u64>() + 16, "{computed}");

    let schema = json!({
        "type": "object",
        "properties": { "is_long": { "type": "boolean" } },
        "required": ["is_long"],
        "additionalProperties": false,
    });
    let format = json!({ "type": "json_schema", "json_schema": { "name": "n", "schema": schema } });
    let fields = json!({ "response_format": format, "max_tokens": 40 });
    let choice = body_of(completion(&gateway, STORY, fields), 200).await["choices"][0].take();
    let held: Value = serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
    assert!(held["is_long"].is_boolean() && choice["finish_reason"] == "stop", "{choice}");
    let tool = json!({ "type": "function", "function": { "name": "rate", "parameters": schema } });
    let fields = json!({ "tools": [tool], "tool_choice": "required", "max_tokens": 80 });
    let reply = body_of(completion(&gateway, STORY, fields), 200).await;
    assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "rate");

    drop(prefiller);
    prefill.logged("lost vLLM").await;
    let _prefiller = prefill_ports.vllm();
    let back = async {
        while !prefill.log().contains("vLLM is back") {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(PATIENCE, back).await.unwrap();
    let from_the_pool = async || {
        let again = client.ask(SYSTEM_PROMPT, &task, 8).await;
        assert_eq!(again.text, first.text);
        again.cached_from(Tier::Dram) == (first.usage().prompt_tokens - 1) / 32 * 32
    };
    // Until the scheduler has heard, the decoder serves from its own cache.
    eventually("the new vLLM loads the old one's blocks", from_the_pool).await;

    // The built-in engine is the oracle for what the hand-off gave.
    let built_in = site.up(&[]).await;
    assert_eq!(Client::new(&built_in).ask(SYSTEM_PROMPT, &task, 8).await.text, first.text);
}
