//! The purges that a process has heard of.
//!
//! Sets of purges are only ever merged. So a member may hear of a purge in any order, more than
//! once, and from etcd, another member or its own disk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hearth_kvstore::{Owner, Purged, TenantId, Writer};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// Past this many purges of sessions, the oldest are forgotten. Those of tenants never are.
const MOST_SESSIONS: usize = 16_384;

/// The end of all that a tenant, or one of its sessions, had stored by then.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Purge {
    /// Its stamp too: it is later than the tenant's earlier purges.
    pub unix_ms: u64,
    /// Which need not be configured any more.
    pub tenant: String,
    /// `None` for the whole tenant.
    pub session: Option<String>,
}

/// Clones share what they know.
#[derive(Clone, Default)]
pub struct Purges {
    log: watch::Sender<Log>,
    pub(crate) in_etcd: watch::Sender<InEtcd>,
}

/// What [`Purges::changes`] watches.
#[derive(Default)]
pub struct Log {
    latest: BTreeMap<(String, Option<String>), u64>,
    purged: Arc<Purged>,
}

#[derive(Default)]
pub(crate) enum InEtcd {
    #[default]
    NoEtcd,
    NotRead,
    Read(BTreeSet<Purge>),
}

impl Purge {
    fn add_to(&self, purged: &mut Purged) {
        let session = self.session.as_deref().map(Writer::digest);
        purged.add(TenantId::of(&self.tenant), session, self.unix_ms);
    }
}

impl Purges {
    /// A new purge, which nobody has heard of yet.
    pub fn draft(&self, tenant: String, session: Option<String>, now_unix_ms: u64) -> Purge {
        let log = self.log.borrow();
        let earlier = log.latest.iter().filter(|((name, _), _)| *name == tenant);
        let next = earlier.map(|(_, unix_ms)| unix_ms.saturating_add(1)).max();
        Purge { unix_ms: now_unix_ms.max(next.unwrap_or(1)), tenant, session }
    }

    /// Takes note of those that are news.
    pub fn learn(&self, purges: impl IntoIterator<Item = Purge>) {
        self.log.send_if_modified(|log| {
            let mut is_news = false;
            for purge in purges {
                let latest = log.latest.entry((purge.tenant.clone(), purge.session.clone()));
                let latest = latest.or_default();
                if *latest < purge.unix_ms {
                    *latest = purge.unix_ms;
                    is_news = true;
                    purge.add_to(Arc::make_mut(&mut log.purged));
                }
            }
            log.forget_oldest();
            is_news
        });
    }

    /// The latest of each tenant and session, oldest first.
    pub fn all(&self) -> BTreeSet<Purge> {
        self.log.borrow().all()
    }

    /// The same purges, in the form that a pool takes.
    pub fn purged(&self) -> Arc<Purged> {
        Arc::clone(&self.log.borrow().purged)
    }

    /// Whether a purge has come since `owner` wrote.
    pub fn covers(&self, owner: &Owner) -> bool {
        self.log.borrow().purged.covers(owner)
    }

    /// The purge epoch of a tenant's block ids, and the tag of the blocks that a session writes now.
    pub fn epoch_and_writer(&self, tenant: &str, session: &str) -> (u64, Writer) {
        let (tenant, session) = (TenantId::of(tenant), Writer::digest(session));
        let purged = &self.log.borrow().purged;
        let purge_stamp = purged.stamp(tenant, Some(session));
        (purged.stamp(tenant, None), Writer { session, purge_stamp })
    }

    /// Changes with each purge that is news.
    pub fn changes(&self) -> watch::Receiver<Log> {
        self.log.subscribe()
    }

    /// Waits until etcd's purges have been read once, if there is an etcd.
    pub async fn known(&self) {
        // `self` holds the sender.
        let _ = self.in_etcd.subscribe().wait_for(|state| !matches!(state, InEtcd::NotRead)).await;
    }

    /// Waits until etcd has `purge`, if there is an etcd.
    pub async fn recorded(&self, purge: &Purge) {
        let is_recorded = |state: &InEtcd| match state {
            InEtcd::NoEtcd => true,
            InEtcd::NotRead => false,
            InEtcd::Read(purges) => purges.contains(purge),
        };
        let _ = self.in_etcd.subscribe().wait_for(is_recorded).await;
    }
}

impl Log {
    fn all(&self) -> BTreeSet<Purge> {
        let latest = self.latest.clone().into_iter();
        latest.map(|((tenant, session), unix_ms)| Purge { unix_ms, tenant, session }).collect()
    }

    fn forget_oldest(&mut self) {
        if self.latest.len() <= MOST_SESSIONS {
            return;
        }
        let (mut purged, mut sessions) = (Purged::default(), 0);
        for purge in self.all().into_iter().rev() {
            sessions += usize::from(purge.session.is_some());
            if purge.session.is_some() && sessions > MOST_SESSIONS {
                self.latest.remove(&(purge.tenant, purge.session));
            } else {
                purge.add_to(&mut purged);
            }
        }
        self.purged = Arc::new(purged);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(purges: &Purges, tenant: &str, session: &str) -> Owner {
        Owner { tenant: TenantId::of(tenant), writer: purges.epoch_and_writer(tenant, session).1 }
    }

    #[test]
    fn a_purge_covers_what_came_before_it_whatever_the_clocks_say() {
        let purges = Purges::default();
        let [first, other, foreign] =
            [("red", "a"), ("red", "b"), ("blue", "a")].map(|(name, id)| owner(&purges, name, id));
        purges.learn([purges.draft("red".into(), Some("a".into()), 9000)]);
        let second = owner(&purges, "red", "a");
        let covered = || [first, other, second, foreign].map(|owner| purges.covers(&owner));
        assert_eq!(covered(), [true, false, false, false]);

        purges.learn([purges.draft("red".into(), None, 5)]);
        assert_eq!(covered(), [true, true, true, false]);
        assert!(!purges.covers(&owner(&purges, "red", "a")));
    }

    #[test]
    fn only_the_oldest_sessions_are_forgotten() {
        let purges = Purges::default();
        let purge = |unix_ms: u64| Purge {
            unix_ms,
            tenant: "red".into(),
            session: (unix_ms > 1).then(|| unix_ms.to_string()),
        };
        purges.learn((1..MOST_SESSIONS as u64 + 4).map(purge));
        let kept: Vec<_> = purges.all().iter().map(|purge| purge.unix_ms).take(2).collect();
        assert_eq!(kept, [1, 4]);
    }
}
