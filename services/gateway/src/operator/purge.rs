//! A gateway's part of a purge: its stored sessions, its memory, and telling the workers.
//!
//! `purges.json`, beside the sessions, lists the purges that have been carried out here. So none is
//! carried out twice, and the gateway knows them all with no etcd.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use hearth_cluster::{Purge, Purges};
use hearth_proto::v1;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{Client, Nodes, unanswered};
use crate::{
    auth::TenantName,
    blocking,
    error::Error,
    http::{Courses, ResponseStore},
    session::Sessions,
    store::SessionKey,
    turn::Pipeline,
};

const FILE: &str = "purges.json";
const VERSION: u32 = 1;
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// A worker waits 10 seconds for running turns, and may have to rewrite a large index.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Purger {
    /// Turns go by the pipeline's own list, which has a purge only once its sessions are gone. So what
    /// they write until then is covered too.
    pub heard: Purges,
    path: PathBuf,
    sessions: Arc<Sessions>,
    pipeline: Arc<Pipeline>,
    responses: Arc<ResponseStore>,
    courses: Arc<Courses>,
    done: Mutex<BTreeSet<Purge>>,
}

#[derive(Deserialize, Serialize)]
struct Saved {
    version: u32,
    purges: BTreeSet<Purge>,
}

impl Purger {
    /// Carries out each purge that it hears of, for as long as it lives.
    pub fn start(
        dir: &Path,
        heard: Purges,
        sessions: &Arc<Sessions>,
        pipeline: &Arc<Pipeline>,
        responses: &Arc<ResponseStore>,
        courses: &Arc<Courses>,
    ) -> io::Result<Arc<Self>> {
        let path = dir.join(FILE);
        let done = load(&path)?;
        heard.learn(done.iter().cloned());
        pipeline.purges.learn(done.iter().cloned());
        let this = Arc::new(Self {
            heard,
            path,
            sessions: Arc::clone(sessions),
            pipeline: Arc::clone(pipeline),
            responses: Arc::clone(responses),
            courses: Arc::clone(courses),
            done: Mutex::new(done),
        });
        tokio::spawn(Self::follow(Arc::downgrade(&this), this.heard.clone()));
        Ok(this)
    }

    /// Returns once `purge` has been carried out here, and that is on disk.
    pub async fn carry_out(&self, purge: Purge) -> Result<(), Error> {
        self.heard.learn([purge]);
        self.catch_up().await
    }

    /// Carries out every purge that etcd has, however long that takes.
    pub async fn caught_up(&self) {
        self.heard.known().await;
        while let Err(error) = self.catch_up().await {
            tracing::error!(%error, "cannot carry out a purge; trying again");
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    /// Applies the known purges to sessions that have just been adopted, and so may have been on
    /// their way when one came. A later purge finds them in the store.
    pub async fn screen(&self, adopted: &[SessionKey]) -> Result<(), Error> {
        let mut is_any_named = false;
        for purge in self.heard.all() {
            let is_named = |key: &&SessionKey| {
                key.tenant.as_str() == purge.tenant
                    && purge.session.as_ref().is_none_or(|session| *session == key.session_id)
            };
            let named: Vec<_> = adopted.iter().filter(is_named).cloned().collect();
            is_any_named |= !named.is_empty();
            self.sessions.purge_among(named, &purge).await?;
        }
        if is_any_named {
            let sessions = Arc::clone(&self.sessions);
            blocking::run(move || Ok(sessions.store.compact()?)).await?;
        }
        Ok(())
    }

    async fn catch_up(&self) -> Result<(), Error> {
        let (mut done, all) = (self.done.lock().await, self.heard.all());
        if all.is_subset(&done) {
            return Ok(());
        }
        let mut tenants = HashSet::new();
        for purge in all.difference(&done) {
            self.sessions.purge(purge).await?;
            tenants.insert(TenantName::unchecked(&purge.tenant));
        }
        self.pipeline.purges.learn(all.iter().cloned());
        for tenant in &tenants {
            self.pipeline.forget_purged(tenant);
            self.responses.forget_purged(tenant);
            self.courses.forget(tenant);
        }
        let path = self.path.clone();
        let sessions = Arc::clone(&self.sessions);
        let saved = Saved { version: VERSION, purges: all };
        *done = blocking::run(move || {
            // Also for sessions that were deleted earlier, whose text may still be in the files.
            sessions.store.compact()?;
            save(&path, &saved).map_err(|error| {
                Error::Unavailable(format!("cannot write {}: {error}", path.display()))
            })?;
            Ok(saved.purges)
        })
        .await?;
        tracing::info!("carried out a purge");
        Ok(())
    }

    async fn follow(this: Weak<Self>, heard: Purges) {
        let mut changes = heard.changes();
        while let Some(alive) = this.upgrade() {
            alive.caught_up().await;
            drop(alive);
            // `heard` holds the sender.
            let _ = changes.changed().await;
        }
    }
}

impl Nodes {
    /// Returns how many workers have finished, and the others.
    pub async fn purge(&self, purge: &v1::Purge) -> (usize, Vec<v1::Unanswered>) {
        let apply = |mut client: Client| {
            let request = v1::ApplyPurgeRequest { purge: Some(purge.clone()) };
            async move { client.apply_purge(request).await }
        };
        let answers = self.call_all(PATIENCE, apply).await;
        let failures = answers.iter().filter_map(|(worker, answer)| {
            Some(unanswered(&worker.address, worker.role.name(), answer.as_ref().err()?))
        });
        let pending: Vec<_> = failures.collect();
        (answers.len() - pending.len(), pending)
    }
}

fn load(path: &Path) -> io::Result<BTreeSet<Purge>> {
    let saved: Saved = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
        bytes => serde_json::from_slice(&bytes?)?,
    };
    if saved.version != VERSION {
        return Err(io::Error::other(format!("it has version {}, not {VERSION}", saved.version)));
    }
    Ok(saved.purges)
}

fn save(path: &Path, saved: &Saved) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(&serde_json::to_vec(saved)?)?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
