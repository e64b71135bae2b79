//! Draining a gateway for good: no request is dropped, no turn is lost, and the cache stays warm.

use std::cell::Cell;

use futures::future::join_all;
use hearth_proto::v1::{
    self, admin_service_client::AdminServiceClient, retire_gateways_request::Choice,
    retirement_service_client::RetirementServiceClient,
};
use tonic::{Code, Status};

use crate::{
    cluster::{Cluster, await_members},
    grpc::{Client, STORY, SYSTEM_PROMPT, channel, long_turn, turn},
    server::{Server, Site, hearth, output_of},
};

/// Has `asked` retire `leaving`, and returns the number of sessions that moved.
async fn retire(asked: &Server, leaving: &Server) -> Result<u64, Status> {
    let choice = Some(Choice::Name(leaving.address("advertise").to_owned()));
    let mut service = RetirementServiceClient::new(channel(asked));
    let answer = service.retire_gateways(v1::RetireGatewaysRequest { choice }).await?;
    Ok(answer.into_inner().gateways[0].moved_sessions)
}

/// Takes turns back to back until `is_over`, and one more. Each must find the last in the cache.
async fn converse(client: &Client, session: &str, is_over: &Cell<bool>) -> usize {
    let (mut turns, mut history_tokens) = (0, 0);
    loop {
        let is_last = is_over.get();
        let reply = client.send(turn(session, &format!("t{turns}"), STORY, 2)).await.unwrap();
        assert!(reply.usage().cached_tokens >= history_tokens);
        (turns, history_tokens) = (turns + 1, reply.usage().prompt_tokens);
        if is_last {
            return turns;
        }
    }
}

#[tokio::test]
async fn sessions_move_to_the_other_gateways_under_their_clients() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (leaving, _worker) = tokio::join!(cluster.gateway(&[]), cluster.worker("both", &[]));
    await_members(&[&leaving], &[("both", 1)]).await;
    assert!(retire(&leaving, &leaving).await.unwrap_err().message().contains("no gateway would"));
    let (first, second) = tokio::join!(cluster.gateway(&[]), cluster.gateway(&[]));
    let clients = [&leaving, &first, &second].map(Client::new);
    let [at_home, other, _] = &clients;

    let busy = ["a", "b", "c", "d", "e", "f"];
    for session in busy.iter().chain(&["parent"]) {
        at_home.create(session, SYSTEM_PROMPT).await.unwrap();
    }
    at_home.send(turn("parent", "1", STORY, 4)).await.unwrap();
    let (parent_id, session_id) = ("parent".to_owned(), "fork".to_owned());
    let fork = v1::ForkSessionRequest { parent_id, session_id, ttl_seconds: None };
    at_home.service().fork_session(fork).await.unwrap();
    let acknowledged = at_home.send(turn("fork", "2", "Go on.", 4)).await.unwrap();
    let delete = v1::DeleteSessionRequest { session_id: "parent".into() };
    at_home.service().delete_session(delete).await.unwrap();
    let (before, long) = (at_home.read("fork").await.unwrap(), long_turn(at_home, STORY).await);
    let _running = other.start(long.clone()).await.unwrap();

    let is_over = Cell::new(false);
    let talk = busy.iter().zip(clients.iter().cycle());
    let talk = join_all(talk.map(|(session, client)| converse(client, session, &is_over)));
    let drain = async {
        let moved = retire(&first, &leaving).await;
        is_over.set(true);
        moved.unwrap()
    };
    let (turn_counts, moved) = tokio::join!(talk, drain);
    assert_eq!(moved, 8);
    let drain = |flags| output_of(hearth(&["drain", "--endpoint", &leaving.grpc, flags]), "");
    let again = format!("--gateway={}", leaving.address("advertise"));
    assert!(drain(&again).await.ends_with("Sessions moved: 0\n"));
    assert_eq!(drain("--keep-gateways=1").await, "No gateway has to leave.\n");
    at_home.create("late", "").await.unwrap();
    assert_eq!(at_home.create("a", "").await.unwrap_err().code(), Code::AlreadyExists);
    leaving.stop().await;

    for (session, turns) in busy.iter().zip(turn_counts) {
        assert_eq!(other.read(session).await.unwrap().1.len(), turns);
    }
    assert_eq!(other.read("fork").await.unwrap(), before);
    assert_eq!(other.send(turn("fork", "2", "Go on.", 4)).await.unwrap(), acknowledged);
    assert_eq!(other.send(long).await.unwrap().result.output_tokens, 100);
    other.read("late").await.unwrap();
    // Nobody waits for it any more.
    other.create("parent", "").await.unwrap();
    for heir in [first, second] {
        heir.logged("took over another gateway's sessions").await;
    }
}

#[tokio::test]
async fn a_gateway_that_crashes_in_a_move_neither_loses_nor_revives_a_session() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let data_dir = site.path("leaving");
    let flags = ["--data-dir", data_dir.to_str().unwrap()];
    let (leaving, _worker) = tokio::join!(cluster.gateway(&flags), cluster.worker("both", &[]));
    let heir = cluster.gateway(&[]).await;
    await_members(&[&leaving, &heir], &[("both", 1)]).await;
    let (at_home, at_heir) = (Client::new(&leaving), Client::new(&heir));
    for session in ["kept", "deleted"] {
        at_home.create(session, SYSTEM_PROMPT).await.unwrap();
        at_heir.send(turn(session, "1", STORY, 2)).await.unwrap();
    }

    // The first crash comes before the heir has the parcel.
    heir.limit_files_to("0").await;
    tokio::select! {
        ended = retire(&heir, &leaving) => panic!("it ended with {ended:?}"),
        () = leaving.logged("cannot hand sessions") => {}
    }
    leaving.kill().await;
    let leaving = cluster.gateway(&flags).await;

    // The second comes after, and before the sender can write that down.
    leaving.limit_files_to("0").await;
    heir.limit_files_to("unlimited").await;
    leaving.logged("cannot record a move").await;
    leaving.kill().await;
    at_heir.send(turn("kept", "2", "Go on.", 2)).await.unwrap();
    let delete = v1::DeleteSessionRequest { session_id: "deleted".into() };
    at_heir.service().delete_session(delete).await.unwrap();

    let leaving = cluster.gateway(&flags).await;
    for client in [Client::new(&leaving), at_heir] {
        assert_eq!(client.read("kept").await.unwrap().1.len(), 2);
        assert_eq!(client.read("deleted").await.unwrap_err().code(), Code::NotFound);
    }
    assert_eq!(retire(&heir, &leaving).await.unwrap(), 0);
}

#[tokio::test]
async fn a_session_that_is_purged_on_its_way_stays_gone() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (leaving, heir) = tokio::join!(cluster.gateway(&[]), cluster.gateway(&[]));
    for session in ["kept", "purged"] {
        Client::new(&leaving).create(session, "").await.unwrap();
    }
    let at_heir = Client::new(&heir);
    at_heir.read("kept").await.unwrap();
    heir.limit_files_to("0").await;
    tokio::select! {
        ended = retire(&heir, &leaving) => panic!("it ended with {ended:?}"),
        () = leaving.logged("cannot hand sessions") => leaving.pause(),
    }
    heir.limit_files_to("unlimited").await;
    at_heir.create("", "").await.expect("its store takes writes again");
    let purge = v1::PurgeDataRequest { session: Some("purged".into()), ..Default::default() };
    let mut admin = AdminServiceClient::new(channel(&heir));
    tokio::select! {
        answer = admin.purge_data(purge) => drop(answer.unwrap()),
        () = heir.logged("carried out a purge") => {}
    }

    leaving.resume();
    leaving.logged("moved every session").await;
    at_heir.read("kept").await.unwrap();
    assert_eq!(at_heir.read("purged").await.unwrap_err().code(), Code::NotFound);
}
