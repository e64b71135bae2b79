//! Several gateways of one model, any of which takes any session's calls.

use std::fs;

use futures::future::join_all;
use hearth_proto::v1;
use tonic::Code;

use crate::{
    cluster::{Cluster, await_members},
    grpc::{Client, STORY, SYSTEM_PROMPT, long_turn, turn},
    server::{Site, eventually, hearth, output_of},
};

const TENANTS: &str = "
[[tenant]]
name = 'red'
api_keys = ['red-key']

[[tenant]]
name = 'blue'
api_keys = ['blue-key']
";

async fn list(client: &Client) -> Result<Vec<String>, Code> {
    let mut request = v1::ListSessionsRequest { page_token: String::new(), page_size: 3 };
    let mut ids = Vec::new();
    loop {
        let page = client.service().list_sessions(client.signed(request.clone())).await;
        let page = page.map_err(|status| status.code())?.into_inner();
        assert!(page.sessions.len() <= 3);
        ids.extend(page.sessions.into_iter().map(|session| session.session_id));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Ok(ids);
        }
    }
}

#[tokio::test]
async fn any_gateway_takes_any_call_and_an_id_has_one_home() {
    let site = Site::shared().await;
    let mut cluster = Cluster::simulated(&site).await;
    let config = site.path("hearth.toml");
    fs::write(&config, TENANTS).unwrap();
    let flags = ["--config", config.to_str().unwrap()];
    let (home, _worker) = tokio::join!(cluster.gateway(&flags), cluster.worker("both", &[]));
    await_members(&[&home], &[("both", 1)]).await;
    let at_home = Client::with_key(&home, "red-key");
    at_home.create("s", SYSTEM_PROMPT).await.unwrap();
    let first = at_home.send(turn("s", "1", &STORY.repeat(9), 4)).await.unwrap();

    let (second, third) = tokio::join!(cluster.gateway(&flags), cluster.gateway(&flags));
    let [red, other_red] = [&second, &third].map(|gateway| Client::with_key(gateway, "red-key"));
    // The later of the two knew the earlier when it joined. Each tells the others of itself here.
    for client in [&red, &other_red] {
        assert_eq!(client.read("none").await.unwrap_err().code(), Code::NotFound);
    }
    cluster.etcd.kill().await;

    assert_eq!(red.send(turn("s", "1", &STORY.repeat(9), 4)).await.unwrap(), first);
    let next = other_red.send(turn("s", "2", "Go on.", 4)).await.unwrap();
    assert!(next.usage().cached_tokens >= first.usage().prompt_tokens);
    let fork =
        v1::ForkSessionRequest { parent_id: "s".into(), session_id: "t".into(), ttl_seconds: None };
    red.service().fork_session(red.signed(fork)).await.unwrap();
    let forked = other_red.send(turn("t", "1", "Sum it up.", 4)).await.unwrap();
    assert!(forked.usage().cached_tokens >= next.usage().prompt_tokens);
    assert_eq!(home.log().matches("read a session's history").count(), 1);
    let explain = red.signed(v1::ExplainRequest { session: "s".into() });
    let mut admin =
        v1::admin_service_client::AdminServiceClient::new(crate::grpc::channel(&second));
    assert_eq!(admin.explain(explain).await.unwrap().into_inner().turns.len(), 2);

    let blue = Client::with_key(&second, "blue-key");
    assert_eq!(blue.read("s").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(list(&blue).await, Ok(Vec::new()));

    let clients = [&at_home, &red, &other_red];
    let mut ids: Vec<_> = (0..12).map(|number| number.to_string()).collect();
    for id in &ids {
        let attempts = join_all(clients.map(|client| client.create(id, ""))).await;
        let refusals = attempts.iter().filter_map(|attempt| attempt.as_ref().err());
        assert!(refusals.map(|status| status.code()).eq([Code::AlreadyExists; 2]), "{attempts:?}");
    }
    ids.splice(10..10, ["s".to_owned(), "t".to_owned()]);
    for client in clients {
        assert_eq!(list(client).await.as_ref(), Ok(&ids));
    }

    // The third gateway remembers the old home.
    let delete = red.signed(v1::DeleteSessionRequest { session_id: "s".into() });
    red.service().delete_session(delete).await.unwrap();
    red.create("s", "Anew.").await.unwrap();
    assert_eq!(other_red.read("s").await.unwrap().0.system_prompt, "Anew.");
    assert!(red.close("t").await.unwrap().closed);
    let command = hearth(&["sessions", "--endpoint", &third.grpc, "--api-key", "red-key"]);
    let table = output_of(command, "").await;
    let row = table.lines().find(|row| row.starts_with("t ")).unwrap();
    assert!(row.split_whitespace().take(4).eq(["t", "s", "closed", "3"]), "{table}");
}

#[tokio::test]
async fn calls_wait_for_a_home_that_restarts_and_give_up_on_one_that_does_not() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let data_dir = site.path("home");
    let flags = ["--data-dir", data_dir.to_str().unwrap()];
    let (home, _worker) = tokio::join!(cluster.gateway(&flags), cluster.worker("both", &[]));
    let other = cluster.gateway(&[]).await;
    await_members(&[&home], &[("both", 1)]).await;
    let (at_home, client) = (Client::new(&home), Client::new(&other));
    let brief = v1::CreateSessionRequest { ttl_seconds: 5, ..Default::default() };
    at_home.service().create_session(brief).await.unwrap();
    let long = v1::SendTurnRequest { max_tokens: Some(8000), ..long_turn(&at_home, STORY).await };
    at_home.create("s", SYSTEM_PROMPT).await.unwrap();
    let acknowledged = client.send(turn("s", "1", STORY, 4)).await.unwrap();
    let mut cut = client.start(long.clone()).await.unwrap();
    cut.message().await.unwrap();
    home.kill().await;

    let ending = loop {
        if let Err(status) = cut.message().await {
            break status;
        }
    };
    assert_eq!(ending.code(), Code::Unavailable);
    let (sent, named, listed, drawn) = tokio::join!(
        client.send(turn("s", "2", "Go on.", 4)),
        client.create("s", ""),
        list(&client),
        client.create("", ""),
    );
    assert_eq!([sent.unwrap_err().code(), named.unwrap_err().code()], [Code::Unavailable; 2]);
    assert_eq!(listed, Err(Code::Unavailable));
    drawn.unwrap();

    // It comes back on another port, and on a slow machine after the first call has given up.
    let mut replayed = None;
    let waiting = eventually("the home is back", async || {
        replayed = client.send(turn("s", "1", STORY, 4)).await.ok();
        replayed.is_some()
    });
    let (home, ()) = tokio::join!(cluster.gateway(&flags), waiting);
    assert_eq!(replayed, Some(acknowledged));
    let (session_id, turn_id) = (long.session_id, long.turn_id);
    let resume = v1::ResumeTurnRequest { session_id, turn_id, after_event: 1 };
    assert_eq!(client.service().resume_turn(resume).await.unwrap_err().code(), Code::NotFound);
    home.logged("a session has expired").await;

    // A gateway that leaves with no session is not waited for.
    cluster.gateway(&[]).await.stop().await;
    client.create("new", "").await.unwrap();
}
