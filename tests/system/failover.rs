//! A stream ends once, with no lost, repeated or changed token, whichever worker dies, freezes or hangs.

use crate::{
    cluster::{Cluster, Conversations, await_members, placements, pool_bytes},
    etcd::lasting_address,
    grpc::{Client, STORY, long_turn},
    http::{self, metric},
    server::{Server, Site, eventually},
};

/// Sends the same turn twice, and has `fault` strike the second in mid-reply.
async fn assert_survives(gateway: &Server, fault: impl AsyncFnOnce(String)) {
    let client = Client::new(gateway);
    let failovers = metric(gateway, "hearth_failovers_total").await;
    let expected = client.send(long_turn(&client, STORY).await).await.unwrap();

    let placed = placements(gateway, "decode").len();
    let request = long_turn(&client, STORY).await;
    let mut events = client.start(request.clone()).await.unwrap();
    events.message().await.unwrap();
    eventually("it is placed", async || placements(gateway, "decode").len() > placed).await;
    fault(placements(gateway, "decode").pop().unwrap()).await;

    // This joins the running turn, and replays its events from the first.
    let reply = client.send(request).await.unwrap();
    assert_eq!((&reply.text, reply.bits()), (&expected.text, expected.bits()));
    assert_eq!(reply.usage().prompt_tokens, expected.usage().prompt_tokens);
    assert!(metric(gateway, "hearth_failovers_total").await > failovers);
}

#[tokio::test]
async fn a_stream_outlives_a_decode_worker_that_is_paused_or_killed() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (gateway, scheduler, one, other) = tokio::join!(
        cluster.gateway(&[]),
        cluster.scheduler(&[]),
        cluster.worker("both", &[]),
        cluster.worker("both", &[]),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("both", 2)]).await;
    let mut workers = vec![one, other];
    let position = |workers: &[Server], address: String| {
        workers.iter().position(|worker| worker.address("listen") == address).unwrap()
    };

    assert_survives(&gateway, async |address| workers[position(&workers, address)].pause()).await;
    // One turn has paid for finding that out, and the others are spared.
    let placed = placements(&gateway, "decode").len();
    Conversations::start(&gateway).await;
    assert_eq!(metric(&gateway, "hearth_failovers_total").await, 1);
    assert_eq!(placements(&gateway, "decode").len(), placed + 6);
    // It sleeps through the end of its lease, and registers again.
    cluster.etcd.await_records(2).await;
    workers.iter().for_each(Server::resume);
    cluster.etcd.await_records(3).await;
    await_members(&[&gateway], &[("both", 2)]).await;
    assert_survives(&gateway, async |address| {
        workers.remove(position(&workers, address)).kill().await;
    })
    .await;
    gateway.kill().await;
}

#[tokio::test]
async fn a_stream_waits_for_the_only_workers_successor_and_the_next_for_its_restart() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (gateway, _scheduler, first) =
        tokio::join!(cluster.gateway(&[]), cluster.scheduler(&[]), cluster.worker("both", &[]));
    await_members(&[&gateway], &[("scheduler", 1), ("both", 1)]).await;

    let flags = ["--listen", &lasting_address()];
    let mut worker = Some(first);
    for _ in 0..2 {
        assert_survives(&gateway, async |_| {
            worker.take().unwrap().kill().await;
            assert_eq!(http::get(&gateway, "/readyz").await.status(), 503);
            worker = Some(cluster.worker("both", &flags).await);
        })
        .await;
    }
    assert_eq!(http::get(&gateway, "/readyz").await.status(), 200);
    gateway.kill().await;
}

#[tokio::test]
async fn a_stream_outlives_an_engine_that_hangs_behind_a_worker_that_answers() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    // In the middle of the second reply.
    let hanging = ["--sim", "cost=0,hang=150", "--stall-timeout", "2s"];
    let (gateway, worker) = tokio::join!(cluster.gateway(&[]), cluster.worker("both", &hanging));
    await_members(&[&gateway], &[("both", 1)]).await;
    let mut successor = None;
    assert_survives(&gateway, async |_| {
        successor = Some(cluster.worker("both", &["--sim", "cost=0"]).await);
        worker.logged("error: the engine has hung").await;
    })
    .await;
}

#[tokio::test]
async fn a_turn_outlives_a_prefill_worker_that_is_paused_or_killed() {
    let site = Site::shared().await;
    let cluster = Cluster::simulated(&site).await;
    let (embedded, gateway, scheduler, decode) = tokio::join!(
        // The decoder would repeat itself from its cache, whatever that held.
        site.up(&["--engine", "sim", "--sim", "cost=0"]),
        cluster.gateway(&[]),
        cluster.scheduler(&["--disaggregate", "always"]),
        cluster.worker("decode", &["--sim", "cost=0"]),
    );
    await_members(&[&gateway, &scheduler], &[("scheduler", 1), ("decode", 1)]).await;
    let (client, oracle) = (Client::new(&gateway), Client::new(&embedded));

    for (name, is_killed) in [("paused", false), ("killed", true)] {
        // It would take a minute over the prompt.
        let prefill = cluster.worker("prefill", &["--sim", "step=1,chunk=32"]).await;
        let address = prefill.address("listen").to_owned();
        let mut request = long_turn(&client, STORY).await;
        let mut tries = 0;
        eventually("the scheduler uses it", async || {
            tries += 1;
            let placed = placements(&gateway, "prefill").len();
            request =
                long_turn(&client, &format!("{name} {tries} {}", [STORY; 200].join(" "))).await;
            client.start(request.clone()).await.unwrap();
            eventually("it is placed", async || placements(&gateway, "prefill").len() > placed)
                .await;
            placements(&gateway, "prefill")[placed] == address
        })
        .await;
        let is_computing = async || pool_bytes(&gateway, "pinned_bytes").await > 0;
        eventually("the prefill has begun", is_computing).await;
        let paused = if is_killed {
            prefill.kill().await;
            None
        } else {
            prefill.pause();
            Some(prefill)
        };
        let reply = client.send(request.clone()).await.unwrap();
        drop(paused);

        let alone = long_turn(&oracle, &request.messages[0].text).await;
        assert_eq!(reply.bits(), oracle.send(alone).await.unwrap().bits());
    }
    let pinned = async || metric(&decode, r#"hearth_tier_pinned_bytes{tier="dram"}"#).await;
    eventually("the decoder holds nothing", async || pinned().await == 0).await;
    assert!(metric(&decode, "hearth_failed_hand_offs_total").await >= 2);
    gateway.kill().await;
}
