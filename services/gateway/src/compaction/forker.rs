//! The requests that the gateway makes for a session, on that session's own cache.
//!
//! They go straight to the pipeline, so none is ever compacted, and none leaves a trace in its session.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Instant,
};

use hearth_context::{
    Conversation, Message, OutputFormat, Role,
    compaction::{ChoiceRequest, Compactor, Failure, Policy, Prepared, SummaryRequest},
};
use hearth_proto::v1;
use parking_lot::Mutex;

use super::Rules;
use crate::{
    auth::TenantName,
    blocking,
    error::Error,
    turn::{
        CacheScope, Caching, Options, Outcome, Pipeline, Step, ToolChoice, TurnRequest, Urgency,
    },
};

/// The last reply's blocks, or a partial one, may be missing from a prefix that is still of use.
const HELD_SHARE: f64 = 0.75;

/// Forks one session's cached prefix, to have a summary written or a view prewarmed.
#[derive(Clone)]
pub struct Forker {
    pipeline: Arc<Pipeline>,
    tenant: TenantName,
    caching: Caching,
    pub rules: Arc<Rules>,
    pub spent: Spent,
    window_tokens: usize,
}

/// The usage and the output tokens of the last summary that the model wrote to its end.
pub type Spent = Arc<Mutex<Option<(v1::PromptUsage, u32)>>>;

/// How a summary went, and what it cost.
pub struct Attempt {
    pub prepared: Result<Prepared, Failure>,
    pub usage: v1::PromptUsage,
    pub output_tokens: u32,
}

impl Forker {
    /// A forker for the session of the turn that has `caching`.
    pub fn new(
        pipeline: &Arc<Pipeline>,
        tenant: TenantName,
        caching: &Caching,
        rules: Rules,
        window_tokens: usize,
    ) -> Self {
        let caching = Caching {
            scope: caching.scope,
            session: caching.session.clone(),
            ..Caching::default()
        };
        let (pipeline, rules) = (Arc::clone(pipeline), Arc::new(rules));
        Self { pipeline, tenant, caching, rules, spent: Spent::default(), window_tokens }
    }

    /// For a conversation that its client has not named.
    pub fn set_earlier_session(&mut self, session: Arc<str>) {
        self.caching.earlier_session = Some(session);
    }

    pub fn compactor(&self) -> Compactor<'_> {
        self.compactor_under(&self.rules.policy)
    }

    pub(super) fn compactor_under<'a>(&'a self, policy: &'a Policy) -> Compactor<'a> {
        Compactor::new(&self.pipeline.renderer, policy, self.window_tokens)
    }

    pub(super) fn is_bound_by_pool(&self) -> bool {
        self.pipeline.known_window_tokens().is_some_and(|window| self.window_tokens < window)
    }

    /// Runs stages, which tokenize, on a blocking thread.
    pub async fn stages<T: Send + 'static>(
        &self,
        run: impl FnOnce(Compactor) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let this = self.clone();
        blocking::compute(move || run(this.compactor())).await
    }

    /// An error means that the cluster had no place for the request, which is no failed summary.
    pub async fn summarize(
        &self,
        request: SummaryRequest,
        urgency: &Urgency,
    ) -> Result<Attempt, Error> {
        self.summarize_counting(request, urgency, &AtomicU32::default()).await
    }

    pub(super) async fn summarize_counting(
        &self,
        mut request: SummaryRequest,
        urgency: &Urgency,
        written_tokens: &AtomicU32,
    ) -> Result<Attempt, Error> {
        loop {
            let gap_tokens = match self.write(&request, urgency, written_tokens).await {
                Ok(Outcome { message, usage, output_tokens, .. }) => {
                    *self.spent.lock() = Some((usage.clone(), output_tokens));
                    let read =
                        move |compactor: Compactor| Ok(compactor.read_summary(&request, &message));
                    return Ok(Attempt {
                        prepared: self.stages(read).await?,
                        usage,
                        output_tokens,
                    });
                }
                Err(Error::Overflow { prompt_tokens, window_tokens }) => {
                    Some(prompt_tokens + 1 - window_tokens)
                }
                Err(Error::TooLong(_)) => None,
                Err(error @ Error::Exhausted(_)) => return Err(error),
                // No worker got through the prompt, so an outage does not trip the breaker.
                Err(error @ Error::Unavailable(_))
                    if written_tokens.load(Ordering::Relaxed) == 0 =>
                {
                    return Err(error);
                }
                Err(error) => {
                    self.pipeline.check_open()?;
                    return Ok(failed(Failure::Request(error.to_string())));
                }
            };
            match self.stages(move |compactor| Ok(compactor.shorten(&request, gap_tokens))).await? {
                Some(shorter) => request = shorter,
                None => return Ok(failed(Failure::TooLong)),
            }
        }
    }

    /// Asks the model, at idle priority, what to clear. Any failure leaves the results alone.
    pub(super) async fn choose(&self, request: ChoiceRequest) -> Option<Prepared> {
        let options = held_to(&request.output, request.max_tokens);
        let turn = self.request(request.conversation.clone(), options, Urgency::idle());
        let outcome = async { self.pipeline.start(turn).await?.finish().await }.await;
        let outcome = outcome.inspect_err(|error| tracing::debug!(%error, "nothing was chosen"));
        request.read(&outcome.ok()?.message)
    }

    /// Computes the KV of a conversation that a turn is expected to continue, at idle priority.
    pub async fn prewarm(&self, conversation: Conversation) -> Result<(), Error> {
        if self.caching.scope == CacheScope::None {
            return Ok(());
        }
        self.pipeline.start(self.warming(conversation)).await?.finish().await.map(drop)
    }

    /// Where nobody can tell, it counts as held, so that nothing is cleared on a guess.
    pub async fn is_cached(&self, conversation: Conversation) -> bool {
        let share = self.pipeline.held_share(self.warming(conversation)).await;
        share.ok().flatten().is_none_or(|share| share >= HELD_SHARE)
    }

    async fn write(
        &self,
        request: &SummaryRequest,
        urgency: &Urgency,
        written_tokens: &AtomicU32,
    ) -> Result<Outcome, Error> {
        let options = held_to(&request.output, request.max_tokens);
        let turn = self.request(request.conversation.clone(), options, urgency.clone());
        let mut generation = self.pipeline.start(turn).await?;
        loop {
            match generation.next().await? {
                Step::Ended(outcome) => return Ok(outcome),
                _ => written_tokens.fetch_add(1, Ordering::Relaxed),
            };
        }
    }

    /// A template writes its last message in a way of its own, so another follows.
    fn warming(&self, mut conversation: Conversation) -> TurnRequest {
        conversation.messages.push(Message::new(Role::User, "."));
        let (max_tokens, tools) = (Some(0), Some(Arc::default()));
        let options = Options { max_tokens, tools, ..Options::default() };
        self.request(conversation, options, Urgency::idle())
    }

    fn request(&self, mut input: Conversation, options: Options, urgency: Urgency) -> TurnRequest {
        // Thinking could use up the room that the answer needs. The switch changes only the cue.
        if options.output != OutputFormat::Text {
            input.latches.thinking = Some(false);
        }
        TurnRequest {
            tenant: self.tenant.clone(),
            input: input.into(),
            options,
            cache: Caching { aside: Some(urgency), ..self.caching.clone() },
            received: Instant::now(),
        }
    }
}

fn held_to(output: &OutputFormat, max_tokens: u32) -> Options {
    let (max_tokens, output) = (Some(max_tokens), output.clone());
    Options { max_tokens, tool_choice: ToolChoice::None, output, ..Options::default() }
}

fn failed(failure: Failure) -> Attempt {
    Attempt { prepared: Err(failure), usage: v1::PromptUsage::default(), output_tokens: 0 }
}
