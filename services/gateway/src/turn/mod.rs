//! The one turn pipeline: a conversation in, steps out, whichever protocol asked.
//!
//! `options` and `limits` check what was asked, and `plan` makes a prompt and a grammar of it.
//! `dispatch` has workers stream token ids into a `generation`, and `reply` parses those into steps.

mod dispatch;
mod generation;
pub mod limits;
mod options;
mod oversize;
mod plan;
mod reply;
mod request;
mod retry;
mod step;
mod trace;
mod urgency;

use std::sync::Arc;

use futures::TryStreamExt;
use hearth_cluster::{Peers, Purges};
use hearth_context::{Conversation, Message, Renderer, topology::GlobalPrefixes};
use hearth_proto::v1::{self, decode_response::Event};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

use self::{dispatch::Dispatch, generation::Progress, plan::Plan, trace::Trace};
pub use self::{
    generation::{Generation, KEEP_ALIVE},
    options::{Options, OutputFormat, ToolChoice},
    request::{Input, TurnRequest},
    step::{Outcome, Start, Step, StopReason},
    urgency::Urgency,
};
pub use crate::cache::{
    Breakpoint, CacheScope, Caching, Diagnosis, Earlier, ResponseId, SessionName, Ttl, ViewFacts,
};
use crate::{
    Config,
    auth::TenantName,
    blocking,
    cache::{BlockIds, Inquirer, Ledger, Memory, Recall, Visit},
    compaction::Policies,
    error::Error,
    lifecycle::Lifecycle,
    metrics::Metrics,
    routing::Router,
};

/// Turns past this many at once are refused, before any work is spent on them.
const MAX_TURNS: usize = 4096;
/// Idle requests may wait for long, so they have places of their own.
const MAX_IDLE: usize = 1024;
/// A count is exact at any size, so those of more than this take turns for the memory that they need.
const LARGE_COUNT_BYTES: usize = 4 << 20;

pub struct Pipeline {
    pub renderer: Arc<Renderer>,
    global_prefixes: GlobalPrefixes,
    memory: Arc<Memory>,
    inquirer: Inquirer,
    router: Arc<Router>,
    peers: Peers,
    metrics: Arc<Metrics>,
    admission: Arc<Semaphore>,
    idle_admission: Arc<Semaphore>,
    large_count: Arc<Semaphore>,
    pub lifecycle: Lifecycle,
    /// The purges that this gateway has carried out.
    pub purges: Purges,
    pub policies: Policies,
    /// What a drain waits for. Once it is closed, no turn starts.
    pub running: TaskTracker,
}

impl Pipeline {
    pub fn new(
        config: &Config,
        global_prefixes: GlobalPrefixes,
        router: Arc<Router>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            renderer: Arc::clone(&config.renderer),
            global_prefixes,
            memory: Arc::new(Memory::new(Ledger::new(config.cache.prices))),
            inquirer: Inquirer { peers: config.peers.clone(), view: config.view.clone() },
            router,
            peers: config.peers.clone(),
            metrics,
            admission: Arc::new(Semaphore::new(MAX_TURNS)),
            idle_admission: Arc::new(Semaphore::new(MAX_IDLE)),
            large_count: Arc::new(Semaphore::new(1)),
            lifecycle: Lifecycle::new(config.peers.clone(), config.view.clone()),
            policies: config.cache.compaction.clone(),
            purges: Purges::default(),
            running: TaskTracker::new(),
        }
    }

    pub fn check_open(&self) -> Result<(), Error> {
        if self.running.is_closed() {
            return Err(Error::Unavailable("this gateway is stopping".to_owned()));
        }
        Ok(())
    }

    /// Starts a turn, and returns once a worker has accepted it.
    pub async fn start(self: &Arc<Self>, request: TurnRequest) -> Result<Generation, Error> {
        if request.cache.aside.is_some() {
            return self.try_start(request).await;
        }
        let started = self.try_start(request).await;
        started.inspect_err(|error| self.metrics.count_turn(Err(error)))
    }

    /// The share of a turn's prompt that the pool holds. `None` if no scheduler answers.
    pub async fn held_share(self: &Arc<Self>, request: TurnRequest) -> Result<Option<f64>, Error> {
        let (this, window_tokens) = (Arc::clone(self), self.window_tokens().await?);
        let Plan { work, tokens, .. } =
            blocking::compute(move || Plan::new(&this, request, window_tokens)).await?;
        Dispatch::new(Arc::clone(self), work, tokens).held_share().await
    }

    /// The length of the prompt that a turn would have, also past the model's window.
    pub async fn count_tokens(
        self: &Arc<Self>,
        tenant: &TenantName,
        conversation: Conversation,
        prefill: Option<String>,
    ) -> Result<u32, Error> {
        let (permit, input) = (self.admit()?, Input::from(conversation));
        let (this, tenant) = (Arc::clone(self), tenant.clone());
        let bytes = oversize::bytes(&input) + prefill.as_ref().map_or(0, String::len);
        let its_turn = match bytes > LARGE_COUNT_BYTES {
            true => Arc::clone(&self.large_count).acquire_owned().await.ok(),
            false => None,
        };
        blocking::compute_if_large(bytes, false, move || {
            let _permits = (permit, its_turn);
            limits::check(&input)?;
            let window_tokens = this.known_window_tokens().unwrap_or(usize::MAX);
            let recall =
                Recall::new(&this.memory, &this.renderer, &tenant, input, None, window_tokens)?;
            let mut more = Vec::new();
            if let Some(text) = prefill {
                let added = this.renderer.prefill(&mut more, &text, recall.prompt().seam.latches());
                added.map_err(|error| Error::Invalid(error.to_string()))?;
            }
            Ok((recall.prompt().tokens.len() + more.len()) as u32)
        })
        .await
    }

    /// The model's window. Only workers know it, so this waits a little for one to join.
    pub async fn window_tokens(&self) -> Result<usize, Error> {
        self.router.await_window_tokens(retry::NEW_TURN_PATIENCE).await
    }

    pub fn known_window_tokens(&self) -> Option<usize> {
        self.router.window_tokens()
    }

    /// Counts compactions that no turn will report.
    pub fn count_compactions(&self, compactions: &[v1::Compaction]) {
        self.metrics.count_compactions(compactions);
    }

    /// The window, or what the largest pool holds if that is less. `None` while there is no worker.
    pub fn known_room_tokens(&self) -> Option<usize> {
        self.router.room_tokens()
    }

    /// As [`Self::known_room_tokens`], but it waits a little for a worker.
    pub async fn room_tokens(&self) -> Result<usize, Error> {
        let window_tokens = self.window_tokens().await?;
        Ok(self.known_room_tokens().unwrap_or(window_tokens))
    }

    /// A stored session's turn `id`, continued by `messages` without its history. It blocks. `None`
    /// means that the whole conversation is needed.
    pub fn recall(
        &self,
        tenant: &TenantName,
        id: ResponseId,
        messages: &[Message],
    ) -> Option<Earlier> {
        limits::check_messages(messages).ok()?;
        Earlier::extend(&self.memory, &self.renderer, tenant, id, messages)
    }

    /// The turns of the session that has this name, or a turn with this id.
    pub fn explain(&self, tenant: &TenantName, name: &str) -> Result<v1::ExplainResponse, Error> {
        self.memory.explain(tenant, name).ok_or_else(|| not_remembered(name))
    }

    /// The whole blocks of that session's latest prompt.
    pub fn latest_blocks(&self, tenant: &TenantName, name: &str) -> Result<Arc<BlockIds>, Error> {
        self.memory.latest_blocks(tenant, name).ok_or_else(|| not_remembered(name))
    }

    pub fn session_of(&self, tenant: &TenantName, id: ResponseId) -> Option<Arc<str>> {
        self.memory.session_of(tenant, id)
    }

    pub fn forget_purged(&self, tenant: &TenantName) {
        self.memory.forget_purged(tenant, &self.purges);
        self.metrics.set_memory_bytes(self.memory.used_bytes());
    }

    pub fn running_turns(&self) -> usize {
        MAX_TURNS - self.admission.available_permits()
    }

    fn admit(&self) -> Result<OwnedSemaphorePermit, Error> {
        Arc::clone(&self.admission).try_acquire_owned().map_err(|_| {
            Error::exhausted(format!("the gateway is running its limit of {MAX_TURNS} turns"))
        })
    }

    fn admit_idle(&self) -> Result<OwnedSemaphorePermit, Error> {
        let permit = Arc::clone(&self.idle_admission).try_acquire_owned();
        permit.map_err(|_| Error::exhausted("the gateway has its limit of idle requests"))
    }

    async fn try_start(self: &Arc<Self>, request: TurnRequest) -> Result<Generation, Error> {
        // A drain does not wait for idle work.
        let is_idle = request.cache.aside.as_ref().is_some_and(Urgency::is_idle);
        let running = (!is_idle).then(|| self.running.token());
        // A stored session has accepted its turn already, and a drain is waiting for it.
        if request.cache.owned_session().is_none() || request.cache.aside.is_some() {
            self.check_open()?;
        }
        let permit = if is_idle { self.admit_idle()? } else { self.admit()? };
        let window_tokens = self.window_tokens().await?;

        let (this, (bytes, has_grammar)) = (Arc::clone(self), plan::cost(&request));
        let Plan { visit, work, tokens, reply } =
            blocking::compute_if_large(bytes, has_grammar, move || {
                Plan::new(&this, request, window_tokens)
            })
            .await?;

        let dispatch = Dispatch::new(Arc::clone(self), work, tokens);
        let (visit, trace) = (Arc::new(visit), dispatch.trace());
        let watchers = (Arc::clone(self), Arc::clone(&visit), trace.clone());
        let events = dispatch.start().await?.and_then(move |event| {
            let (this, visit, trace) = watchers.clone();
            async move { Ok(this.progress(&visit, &trace, event).await) }
        });
        let metrics = Arc::clone(&self.metrics);
        metrics.set_memory_bytes(self.memory.used_bytes());
        Ok(Generation::new(events, reply, visit, trace, metrics, (permit, running)))
    }

    async fn progress(&self, visit: &Visit, trace: &Trace, event: Event) -> Progress {
        match event {
            Event::Prompt(usage) => Progress::Started(match trace.placement() {
                // Boxed, so that the wait for each token is not the size of an inquiry.
                Some((route, blocks)) => {
                    Box::pin(visit.begin(&self.inquirer, usage, route, &blocks)).await
                }
                None => Start { usage, ..Start::default() },
            }),
            Event::Token(sampled) => Progress::Token(sampled),
            Event::Finish(reason) => Progress::Finished(reason.try_into().unwrap_or_default()),
        }
    }
}

fn not_remembered(name: &str) -> Error {
    Error::NotFound(format!("this gateway remembers no session or response {name:?}"))
}
