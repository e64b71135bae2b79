//! Keeps the cluster's purges in etcd, so that a member that was down learns of them before it
//! serves.
//!
//! Each purge has a key of its own, so no write can undo another. Gateways keep them on disk too,
//! and put back those that etcd has lost.

use std::collections::BTreeSet;
use std::convert::Infallible;

use etcd_client::{Client, Error, EventType, KeyValue, WatchResponse, WatchStream};

use super::changes::{Snapshot, next_answer};
use super::record::{open_signed, sign};
use super::{Etcd, Rotation, in_time};
use crate::purges::InEtcd;
use crate::{Purge, Purges};

const PREFIX: &str = "/hearth/purges/";

struct Follower {
    etcd: Etcd,
    purges: Purges,
    writes: bool,
}

impl Etcd {
    /// Follows the purges for as long as the runtime lives. If `writes`, it also records those that
    /// this process hears of otherwise.
    pub fn follow_purges(&self, writes: bool) -> Purges {
        let purges = Purges::default();
        purges.in_etcd.send_replace(InEtcd::NotRead);
        let follower = Follower { etcd: self.clone(), purges: purges.clone(), writes };
        tokio::spawn(async move {
            let mut rotation = Rotation::new(&follower.etcd);
            loop {
                let ended = follower.follow(rotation.endpoint()).await;
                rotation.advance("follow the purges", ended).await;
            }
        });
        purges
    }
}

impl Follower {
    async fn follow(&self, endpoint: &str) -> Result<Infallible, Error> {
        let mut client = self.etcd.connect(endpoint).await?;
        let snapshot = Snapshot::read(&client, PREFIX).await?;
        let mut stored: BTreeSet<_> =
            snapshot.stored.kvs().iter().filter_map(|pair| self.read(pair)).collect();
        self.purges.learn(stored.iter().cloned());

        let mut changes = snapshot.watch(&mut client).await?;
        let mut news = self.purges.changes();
        loop {
            if self.writes {
                self.write(&mut client, &mut stored).await?;
            }
            self.purges.in_etcd.send_replace(InEtcd::Read(stored.clone()));
            let answer = tokio::select! {
                _ = news.changed() => continue,
                answer = next_events(&mut changes) => answer?,
            };
            for event in answer.events() {
                if event.event_type() == EventType::Put {
                    let purge = event.kv().and_then(|pair| self.read(pair));
                    self.purges.learn(purge.clone());
                    stored.extend(purge);
                } else if let Some(purge) = event.prev_kv().and_then(|pair| self.read(pair)) {
                    stored.remove(&purge);
                }
            }
        }
    }

    /// A record is deleted only once the one that outdates it is there.
    async fn write(&self, client: &mut Client, stored: &mut BTreeSet<Purge>) -> Result<(), Error> {
        let known = self.purges.all();
        for missing in known.difference(stored) {
            in_time(client.put(key(missing), sign(missing, &self.etcd.secret), None)).await?;
        }
        for outdated in stored.difference(&known) {
            in_time(client.delete(key(outdated), None)).await?;
        }
        *stored = known;
        Ok(())
    }

    fn read(&self, pair: &KeyValue) -> Option<Purge> {
        let ignore = |cause: &_| {
            tracing::warn!(key = ?String::from_utf8_lossy(pair.key()), "ignoring a purge: {cause}");
        };
        open_signed(pair.value(), &self.etcd.secret).inspect_err(ignore).ok()
    }
}

async fn next_events(changes: &mut WatchStream) -> Result<WatchResponse, Error> {
    loop {
        let answer = next_answer(changes).await?;
        if !answer.events().is_empty() {
            return Ok(answer);
        }
    }
}

fn key(Purge { unix_ms, tenant, session }: &Purge) -> String {
    let names = blake3::hash(serde_json::json!([tenant, session]).to_string().as_bytes());
    format!("{PREFIX}{unix_ms}-{:.16}", names.to_hex())
}
