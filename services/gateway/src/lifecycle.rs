//! Tells workers when turns begin and end and when sessions close, so that their pools keep the right
//! blocks.
//!
//! No turn waits for any of this. The calls are hints, made by tasks of their own and never retried.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use hearth_cluster::{ClusterView, PeerChannel, Peers};
use hearth_context::{Message, Part, Role};
use hearth_kvstore::{BLOCK_TOKENS, BlockKey};
use hearth_proto::{
    abridge, abridged, encode_ids,
    v1::{self, lifecycle_service_client::LifecycleServiceClient},
};
use tokio::sync::{Semaphore, oneshot};
use tonic::Status;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    auth::TenantName,
    blocking,
    cache::{BlockIds, Caching, Leases, Tokens},
    store::SessionKey,
};

/// Twice the turns that may run. Past it, hints are dropped.
const MAX_TASKS: usize = 8192;
const DEADLINE: Duration = Duration::from_secs(5);

/// What a gateway knows of a turn's session.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    session: Option<u64>,
    hints: Option<v1::TurnHints>,
    follows_tool: bool,
}

impl Facts {
    /// Only a stored session is named: unrelated histories may share a header.
    pub fn new(tenant: &TenantName, caching: &Caching, messages: &[Message]) -> Self {
        let is_result = |part: &Part| matches!(part, Part::Result(_));
        let last = messages.iter().rfind(|message| message.role != Role::System);
        Self {
            session: caching.owned_session().map(|id| session_hash(tenant, id, caching.view.epoch)),
            hints: Some(caching.hints),
            follows_tool: last
                .is_some_and(|last| last.role == Role::Tool || last.parts.iter().any(is_result)),
        }
    }
}

/// What is known of a turn only once it has run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ending {
    pub stop: v1::TurnStop,
    /// The turn's leases, and the time at which they start.
    pub leases: Option<(Leases, Instant)>,
}

impl Ending {
    fn leases(&self) -> Vec<v1::Lease> {
        let Some((leases, since)) = self.leases else { return Vec::new() };
        let leases = leases.prefixes().map(|(ttl, tokens)| v1::Lease {
            blocks: tokens / BLOCK_TOKENS as u32,
            seconds: ttl.duration().saturating_sub(since.elapsed()).as_secs_f32().round() as u32,
        });
        leases.collect()
    }
}

/// One attempt at a turn.
pub struct Placed {
    blocks: Arc<BlockIds>,
    prompt_tokens: usize,
    decode_address: String,
    /// Empty if the decode worker computes the prompt.
    prefill_address: String,
    holders: Vec<v1::Holder>,
}

impl Placed {
    pub fn new(
        blocks: Arc<BlockIds>,
        prompt_tokens: usize,
        decode_address: &str,
        request: &v1::DecodeRequest,
    ) -> Self {
        let job = request.job.as_ref();
        Self {
            blocks,
            prompt_tokens,
            decode_address: decode_address.to_owned(),
            prefill_address: request.prefill_address.clone(),
            holders: job.map(|job| job.holders.clone()).unwrap_or_default(),
        }
    }
}

/// Ends an attempt when it is given the prompt and the reply. Dropped, it leaves the attempt to age.
pub struct Report(oneshot::Sender<(Tokens, Ending)>);

impl Report {
    pub fn end(self, tokens: Tokens, ending: Ending) {
        // Nobody listens if the hint was dropped.
        let _ = self.0.send((tokens, ending));
    }
}

#[derive(Clone)]
pub struct Lifecycle {
    peers: Peers,
    view: ClusterView,
    tasks: Arc<Semaphore>,
}

impl Lifecycle {
    pub fn new(peers: Peers, view: ClusterView) -> Self {
        Self { peers, view, tasks: Arc::new(Semaphore::new(MAX_TASKS)) }
    }

    pub fn begin(&self, placed: Placed, facts: Facts) -> Report {
        let (this, (report, ending)) = (self.clone(), oneshot::channel());
        self.spawn(async move {
            let turn = rand::random();
            this.tell_begin(turn, &placed, facts).await;
            if let Ok((tokens, ending)) = ending.await {
                this.tell_end(turn, placed, tokens, ending).await;
            }
        });
        Report(report)
    }

    /// Releases the blocks that only this epoch of the session has used. It tells every worker, as
    /// any may have served it.
    pub fn close(&self, key: &SessionKey, epoch: u32) {
        let session = session_hash(&key.tenant, &key.session_id, epoch);
        let request = v1::ReleaseSessionRequest { session };
        let this = self.clone();
        self.spawn(async move {
            let workers = this.view.workers.borrow().clone();
            let calls = workers.iter().map(|worker| {
                let client = this.client(&worker.address);
                call(async move { client?.release_session(request).await })
            });
            join_all(calls).await;
        });
    }

    /// Holders come last: one that shares a pool with the turn's workers then knows of the turn.
    async fn tell_begin(&self, turn: u64, placed: &Placed, facts: Facts) {
        let Facts { session, hints, follows_tool } = facts;
        let tell = |address: &String, elsewhere| {
            let (client, ids) = (self.client(address), &placed.blocks.ids);
            call(abridged(ids.len(), move |skipped| {
                let (client, (after, block_ids)) = (client.clone(), abridge(ids, skipped));
                let request = v1::BeginTurnRequest {
                    turn,
                    block_ids,
                    session,
                    follows_tool,
                    hints,
                    elsewhere,
                    after,
                };
                async move { client?.begin_turn(request).await }
            }))
        };
        let workers = [&placed.decode_address, &placed.prefill_address];
        let named = workers.into_iter().filter(|address| !address.is_empty());
        join_all(named.map(|address| tell(address, false))).await;

        let holds = |address: &String| {
            placed.holders.iter().any(|holder| holder.transfer_address == *address)
        };
        let members = self.view.workers.borrow().clone();
        let holders = members.iter().filter(|member| {
            member.transfer_address.as_ref().is_some_and(holds)
                && !workers.contains(&&member.address)
        });
        join_all(holders.map(|member| tell(&member.address, true)).collect::<Vec<_>>()).await;
    }

    /// The decode worker comes first: in a pool that the two share, the first end counts.
    async fn tell_end(&self, turn: u64, placed: Placed, tokens: Tokens, ending: Ending) {
        let Placed { blocks, prompt_tokens, decode_address, prefill_address, .. } = placed;
        // The last token of a reply is sampled, and never computed.
        let computed_tokens = prompt_tokens.max(tokens.len().saturating_sub(1));
        let mut ends = vec![(decode_address, computed_tokens), (prefill_address, prompt_tokens)];
        ends.retain(|(address, _)| !address.is_empty());
        for (address, count) in ends {
            let (end, rest) = (blocks.end(), tokens.copy(blocks.tokens()..count));
            let last_ids = blocking::run_if_large(size_of_val(rest.as_slice()), move || {
                Ok(encode_ids(&Vec::from_iter(end.keys(&rest).iter().map(BlockKey::id))))
            });
            let Ok(last_ids) = last_ids.await else { return };
            call(abridged(blocks.ids.len(), |skipped| {
                let (after, mut block_ids) = abridge(&blocks.ids, skipped);
                block_ids.extend(&last_ids);
                let client = self.client(&address);
                let stop = ending.stop.into();
                let leases = ending.leases();
                let request = v1::EndTurnRequest { turn, block_ids, stop, leases, after };
                async move { client?.end_turn(request).await }
            }))
            .await;
        }
    }

    fn client(&self, address: &str) -> Result<LifecycleServiceClient<PeerChannel>, Status> {
        Ok(LifecycleServiceClient::new(self.peers.channel(address)?))
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(permit) = Arc::clone(&self.tasks).try_acquire_owned() {
            tokio::spawn(async move {
                task.await;
                drop(permit);
            });
        }
    }
}

async fn call<T>(call: impl Future<Output = Result<T, Status>>) {
    if !matches!(tokio::time::timeout(DEADLINE, call).await, Ok(Ok(_))) {
        tracing::debug!("a worker missed a hint");
    }
}

/// To the pool, each change of the prefix starts another session, so that the last can be released.
fn session_hash(tenant: &TenantName, session_id: &str, epoch: u32) -> u64 {
    let seed = xxh3_64(tenant.as_str().as_bytes()) ^ u64::from(epoch);
    xxh3_64_with_seed(session_id.as_bytes(), seed)
}
