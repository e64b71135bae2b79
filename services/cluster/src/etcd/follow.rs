//! Follows the members: one read of all records, then a watch from that revision.
//!
//! Whatever ends the watch, be it compaction, a restart or silence, is mended by starting over.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use etcd_client::{
    Error, EventType, GetOptions, KeyValue, WatchOptions, WatchResponse, WatchStream,
};
use tokio::sync::watch;

use super::record::{PREFIX, Record};
use super::roster::Roster;
use super::{Etcd, Rotation, in_time};
use crate::{ClusterView, Member, Peers};

/// A watch that is silent for this long is asked for a sign of life. etcd hangs up on clients that
/// send HTTP/2 pings this often.
const PROBE_AFTER: Duration = Duration::from_secs(1);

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
        let all = in_time(client.get(PREFIX, Some(GetOptions::new().with_prefix()))).await?;
        let records: Vec<_> = all.kvs().iter().filter_map(|stored| self.read(stored)).collect();
        self.roster.reset(records, Instant::now());
        self.publish();

        let revision = all.header().map_or(0, |header| header.revision());
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
        let mut changes = in_time(client.watch(PREFIX, Some(options))).await?;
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

pub async fn next_answer(changes: &mut WatchStream) -> Result<WatchResponse, Error> {
    let answer = match tokio::time::timeout(PROBE_AFTER, changes.message()).await {
        Ok(answer) => answer?,
        Err(_) => {
            changes.request_progress().await?;
            in_time(changes.message()).await?
        }
    };
    let answer = answer.filter(|answer| !answer.canceled());
    answer.ok_or_else(|| Error::WatchError("etcd ended or compacted the watch".to_owned()))
}
