//! The cache contract over HTTP: what is kept, what is shared, and why a turn missed.

use futures::TryStreamExt;
use hearth_proto::v1::{
    self, send_turn_response::Event, session_service_client::SessionServiceClient,
    session_settings::Scope,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, await_members},
    http::{body_of, metric, request},
    server::{MODEL, Server, Site, error_of, eventually, hearth, output_of},
};

const SIM: [&str; 6] =
    ["--engine", "sim", "--sim", "cost=0,reply=40,window=32768", "--disaggregate", "never"];
/// 256 blocks of the simulated engine: two conversations, and not three.
const SMALL_POOL: [&str; 4] = ["--dram", "1MiB", "--nvme", "0"];
const SECRET: &str = " marmalade";

/// A Messages client that asks for diagnostics.
#[derive(Clone)]
struct Agent {
    body: Value,
    session: String,
    key: &'static str,
}

impl Agent {
    /// Its system prompt is 3,000 times `word`.
    fn new(word: &str) -> Self {
        let system = json!([{ "type": "text", "text": format!(" {word}").repeat(3000) }]);
        let body = json!({ "model": MODEL, "max_tokens": 64, "system": system, "messages": [] });
        Self { body, session: word.to_owned(), key: "red" }
    }

    fn with(mut self, field: &str, value: Value) -> Self {
        self.body[field] = value;
        self
    }

    async fn say(&mut self, server: &Server, text: &str) -> Value {
        self.add("user", text.into());
        let post = request(server, Method::POST, "/v1/messages").json(&self.body);
        let post = post.header("x-session-id", &self.session).header("x-api-key", self.key);
        let reply = body_of(post, 200).await;
        self.add("assistant", reply["content"].clone());
        reply
    }

    fn add(&mut self, role: &str, content: Value) {
        let messages = self.body["messages"].as_array_mut().unwrap();
        messages.push(json!({ "role": role, "content": content }));
    }
}

fn count(reply: &Value, name: &str) -> u64 {
    reply["usage"][name].as_u64().unwrap()
}

fn read(reply: &Value) -> u64 {
    count(reply, "cache_read_input_tokens")
}

fn prompt(reply: &Value) -> u64 {
    read(reply) + count(reply, "cache_creation_input_tokens") + count(reply, "input_tokens")
}

fn tool(name: &str, description: &str) -> Value {
    json!({ "name": name, "description": description, "input_schema": { "type": "object" } })
}

async fn explain(server: &Server, session: &str, key: &str) -> Value {
    let words = ["explain", session, "--json", "--api-key", key, "--endpoint", &server.grpc];
    serde_json::from_str(&output_of(hearth(&words), "").await).unwrap()
}

/// The cause and the subject of the last turn's miss.
async fn last_miss(server: &Server, agent: &Agent) -> String {
    let report = explain(server, &agent.session, agent.key).await;
    let miss = &report["turns"].as_array().unwrap().last().unwrap()["miss"];
    let words = [&miss["cause"], &miss["subject"]].map(|word| word.as_str().unwrap_or_default());
    words.join(" ").trim().to_owned()
}

#[tokio::test]
async fn generated_tokens_are_read_back_and_a_change_of_tools_keeps_the_prefix() {
    let site = Site::shared().await;
    let server = site.up(&SIM).await;
    let mut agent = Agent::new("one");
    let mut known = 0;
    let (list, find) = (tool("list", "Lists."), tool("find", "Finds."));
    for tools in [json!([list]), json!([list]), json!([find, list]), json!([find]), json!([])] {
        agent = agent.with("tools", tools);
        let reply = agent.say(&server, "Go on.").await;
        assert!(read(&reply) >= known, "{reply}");
        // The last token of a reply is never computed.
        known = prompt(&reply) + count(&reply, "output_tokens") - 1;
    }
    server.kill().await;
}

#[tokio::test]
async fn a_break_is_named_in_the_response_the_log_a_metric_and_explain() {
    let site = Site::shared().await;
    let server = site.up(&SIM).await;
    let mut agent = Agent::new("one").with("tools", json!([tool("a\x1b[2J\nb", "Lists.")]));
    agent.session = "s\tx".to_owned();
    let (unanswered, long) = (agent.clone(), SECRET.repeat(1000));
    for text in ["Begin.", &long, &long] {
        agent.say(&server, text).await;
    }
    assert_eq!(last_miss(&server, &agent).await, "");

    agent.body["messages"][2]["content"] = long.replacen(SECRET, "Cleared.", 1).into();
    let reply = agent.say(&server, "Go on.").await;
    assert_eq!(reply["diagnostics"]["cache_miss_reason"]["type"], "messages_changed");
    assert_eq!(last_miss(&server, &agent).await, "message 2");

    let text = format!("Today is 2027-01-03 in /home/ada/src.{}", " two".repeat(3000));
    agent.body["system"][0]["text"] = text.into();
    let reply = agent.say(&server, "Go on.").await;
    assert!(last_miss(&server, &agent).await.starts_with("system"));
    assert_eq!(metric(&server, "hearth_cache_breaks_total{cause=\"system\"}").await, 1);

    // A side request and a subagent share the header, and break nothing.
    for word in ["title", "helper"] {
        let mut other = Agent { session: agent.session.clone(), ..Agent::new(word) };
        assert!(other.say(&server, word).await["diagnostics"].is_null());
    }

    let first = unanswered.clone().say(&server, "Again.").await;
    let mut changed = unanswered
        .with("tools", json!([tool("a\x1b[2J\nb", "Lists files.")]))
        .with("diagnostics", json!({ "previous_message_id": first["id"] }));
    changed.say(&server, "Again.").await;
    assert_eq!(last_miss(&server, &agent).await, "tools a\x1b[2J\nb");

    let words = ["explain", reply["id"].as_str().unwrap(), "--endpoint", &server.grpc];
    let text = output_of(hearth(&words), "").await;
    for words in
        ["message 2 was changed", "holds a date", "a user's own path", r#""a\u{1b}[2J\nb""#]
    {
        assert!(text.contains(words), "{text}");
    }
    let log = server.kill().await;
    assert_eq!(log.matches("cache break").count(), 2, "{log}");
    assert!([log, text].iter().all(|said| !said.contains(SECRET) && !said.contains("/home/ada")));
}

#[tokio::test]
async fn a_lease_outlasts_later_conversations_and_an_eviction_is_named() {
    let site = Site::shared().await;
    let server = site.up(&[&SIM[..], &SMALL_POOL].concat()).await;
    let hour = json!({ "type": "ephemeral", "ttl": "1h" });
    let (mut leased, mut plain) =
        (Agent::new("one").with("cache_control", hour), Agent::new("two"));
    let warmed = leased.clone().with("max_tokens", 0.into()).say(&server, "Begin.").await;
    assert_eq!(warmed["usage"]["cache_creation"]["ephemeral_1h_input_tokens"], prompt(&warmed));
    assert_eq!(read(&leased.say(&server, "Begin.").await), prompt(&warmed) - 1);

    for (ends, mut agent) in (2..).zip([plain.clone(), Agent::new("three"), Agent::new("four")]) {
        let has_heard = async || server.log().matches("heard of a turn's end").count() >= ends;
        eventually("the turns' ends are reported", has_heard).await;
        agent.say(&server, "Begin.").await;
        if agent.session == plain.session {
            plain = agent;
        }
    }
    assert!(read(&leased.say(&server, "Go on.").await) > 3000);
    plain.say(&server, "Go on.").await;
    assert_eq!(last_miss(&server, &plain).await, "evicted dram");
    server.kill().await;
}

#[tokio::test]
async fn tenants_share_only_a_registered_prefix_and_see_only_their_own_sessions() {
    let site = Site::shared().await;
    let config = site.path("hearth.toml");
    let tenant = |name| format!("[[tenant]]\nname = '{name}'\napi_keys = ['{name}']\n");
    let tables =
        format!("[prices]\nread = 0.5\n[[global_prefix]]\nsystem = '{}'\n", " one".repeat(3000));
    std::fs::write(&config, tenant("red") + &tenant("blue") + &tables).unwrap();
    let server = site.up(&[&SIM[..], &["--config", config.to_str().unwrap()]].concat()).await;

    for (word, shared) in [("one", 2968..=3008), ("two", 0..=31)] {
        let long = SECRET.repeat(100);
        Agent::new(word).say(&server, &long).await;
        let reply = Agent { key: "blue", ..Agent::new(word) }.say(&server, &long).await;
        assert!(shared.contains(&read(&reply)), "{reply}");
        let cost = prompt(&reply) as f64 - 0.5 * read(&reply) as f64;
        assert_eq!(explain(&server, word, "blue").await["cost"], cost);
    }
    let reply = Agent::new("three").say(&server, "Begin.").await;
    for name in ["three", reply["id"].as_str().unwrap()] {
        let words = ["explain", name, "--api-key", "blue", "--endpoint", &server.grpc];
        assert!(error_of(hearth(&words)).await.contains("remembers no session"));
    }
    server.kill().await;
}

#[tokio::test]
async fn a_lost_worker_is_named() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (gateway, first) = tokio::join!(cluster.gateway(&[]), cluster.worker("both", &[]));
    await_members(&[&gateway], &[("both", 1)]).await;
    let mut agent = Agent::new("one").with("max_tokens", 2.into());
    agent.say(&gateway, "Begin.").await;

    let _second = cluster.worker("both", &[]).await;
    first.kill().await;
    agent.say(&gateway, "Go on.").await;
    assert_eq!(last_miss(&gateway, &agent).await, "worker_lost");
}

#[tokio::test]
async fn a_session_with_no_scope_reads_nothing_and_leaves_nothing_to_read() {
    let site = Site::shared().await;
    let server = site.up(&SIM).await;
    let mut client =
        SessionServiceClient::connect(format!("http://{}", server.grpc)).await.unwrap();
    let mut reads = async |session_id: &str, scope: Scope| {
        let session = v1::CreateSessionRequest {
            session_id: session_id.into(),
            system_prompt: " one".repeat(3000),
            settings: Some(v1::SessionSettings { scope: scope.into(), ..Default::default() }),
            ..Default::default()
        };
        client.create_session(session).await.unwrap();
        let mut reads = Vec::new();
        for turn_id in ["1", "2"] {
            let (role, text) = (v1::Role::User.into(), "Go on.".into());
            let turn = v1::SendTurnRequest {
                session_id: session_id.into(),
                turn_id: turn_id.into(),
                messages: vec![v1::ChatMessage { role, text, ..Default::default() }],
                ..Default::default()
            };
            let events = client.send_turn(turn).await.unwrap().into_inner();
            let last = events.try_collect::<Vec<_>>().await.unwrap().pop().unwrap();
            let Some(Event::Result(result)) = last.event else { panic!("{last:?}") };
            assert_eq!(result.cache_miss, None);
            reads.push(result.usage.unwrap().cached_tokens / 1000);
        }
        reads
    };
    assert_eq!(reads("first", Scope::None).await, [0, 0]);
    assert_eq!(reads("cached", Scope::Tenant).await, [0, 3]);
    assert_eq!(reads("last", Scope::None).await, [0, 0]);
    server.kill().await;
}
