//! Follows the members' records, and publishes them as a [`ClusterView`].
//!
//! While etcd cannot be reached, the view keeps the members that were last known.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Instant;

use etcd_client::{Error, EventType, KeyValue};
use tokio::sync::watch;

use super::changes::{Snapshot, next_answer};
use super::record::{PREFIX, Record};
use super::roster::Roster;
use super::{Etcd, Rotation};
use crate::{ClusterView, Member, Peers};

struct Follower {
    etcd: Etcd,
    peers: Peers,
    roster: Roster,
    has_published: bool,
    workers: watch::Sender<Vec<Member>>,
    schedulers: watch::Sender<Vec<String>>,
}

pub fn start(etcd: Etcd, peers: Peers) -> ClusterView {
    let (workers, schedulers) = (watch::Sender::default(), watch::Sender::default());
    let view = ClusterView { workers: workers.subscribe(), schedulers: schedulers.subscribe() };
    let follower = Follower {
        etcd,
        peers,
        roster: Roster::default(),
        has_published: false,
        workers: workers.clone(),
        schedulers: schedulers.clone(),
    };
    tokio::spawn(async move {
        tokio::select! {
            () = follower.run() => {}
            _ = async { tokio::join!(workers.closed(), schedulers.closed()) } => {}
        }
    });
    view
}

impl Follower {
    async fn run(mut self) {
        let mut rotation = Rotation::new(&self.etcd);
        loop {
            let ended = self.follow(rotation.endpoint()).await;
            rotation.advance("follow the members", ended).await;
        }
    }

    async fn follow(&mut self, endpoint: &str) -> Result<Infallible, Error> {
        let mut client = self.etcd.connect(endpoint).await?;
        let snapshot = Snapshot::read(&client, PREFIX).await?;
        let records: Vec<_> =
            snapshot.stored.kvs().iter().filter_map(|stored| self.read(stored)).collect();
        self.roster.reset(records, Instant::now());
        self.publish();

        let mut changes = snapshot.watch(&mut client).await?;
        loop {
            for event in next_answer(&mut changes).await?.events() {
                let Some(stored) = event.kv() else { continue };
                let is_put = event.event_type() == EventType::Put;
                match is_put.then(|| self.read(stored)).flatten() {
                    Some(record) => self.roster.put(record),
                    None => self.roster.delete(stored.key(), Instant::now()),
                }
            }
            self.publish();
        }
    }

    fn read(&self, stored: &KeyValue) -> Option<Record> {
        let ignore = |cause: &_| {
            let key = String::from_utf8_lossy(stored.key());
            tracing::warn!(?key, "ignoring a member: {cause}");
        };
        Record::decode(stored.key(), stored.value(), &self.etcd.secret).inspect_err(ignore).ok()
    }

    fn publish(&mut self) {
        self.roster.expire(Instant::now());
        let (mut workers, mut schedulers) = (Vec::new(), Vec::new());
        for record in self.roster.records() {
            match record {
                Record::Worker(member) => workers.push(member.clone()),
                Record::Scheduler { address, draining: false } => schedulers.push(address.clone()),
                Record::Scheduler { .. } => {}
            }
        }
        let is_same = *self.workers.borrow() == workers && *self.schedulers.borrow() == schedulers;
        if is_same && self.has_published {
            return;
        }
        self.has_published = true;
        let draining = workers.iter().filter(|worker| worker.draining).count();
        let counts = (workers.len() - draining, schedulers.len());
        self.schedulers.send_replace(schedulers);
        self.workers.send_replace(workers);
        self.peers.retain(&self.roster.records().map(Record::address).collect::<HashSet<_>>());
        tracing::info!(workers = counts.0, draining, schedulers = counts.1, "members changed");
    }
}
