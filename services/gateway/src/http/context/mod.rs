//! Context management: what stands between an HTTP request's history and its turn.
//!
//! Most agents compact for themselves, so nothing is taken out of a prompt unless the request or the
//! tenant's config asks, and the response says what was. The client has the history. A `course` is
//! what this gateway remembers of its view, and a `handover` is a view that the client keeps.

mod course;
mod handover;
mod report;
mod stages;

use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use hearth_context::{Message, Role, compaction::Edit};
use hearth_kvstore::{Owner, TenantId};
use hearth_proto::v1;
use tokio::time::timeout;

use self::stages::Sequel;
pub use self::{course::Courses, handover::Handover, report::Report, stages::edited};
use crate::{
    Gateway,
    error::Error,
    turn::{
        Diagnosis, Generation, KEEP_ALIVE, Outcome, ResponseId, Start, Step, StopReason,
        TurnRequest,
    },
};

/// What a request asks to have done to its history.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Asked {
    pub edits: Vec<Edit>,
    pub summary: Option<Summary>,
    /// The oldest rounds are dropped from a prompt that is too long.
    pub truncates: bool,
}

/// A summary, which the client is handed.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    pub when: When,
    pub instructions: Option<String>,
    /// The response that holds it holds nothing else.
    pub pauses: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    Now,
    /// At this many tokens, or at the gateway's own threshold if that is earlier.
    At(usize),
    /// At Anthropic's trigger, whose default and minimum scale with the window.
    Triggered(Option<usize>),
}

/// The report comes before any step but a keep-alive.
pub enum Event {
    Report(Report),
    Step(Result<Step, Error>),
}

/// A turn whose history has not been looked at yet.
pub struct Managed {
    pub id: ResponseId,
    gateway: Gateway,
    request: TurnRequest,
    asked: Asked,
}

/// A turn whose prompt is settled.
struct Staged {
    id: ResponseId,
    gateway: Gateway,
    request: TurnRequest,
    report: Report,
    sequel: Option<Sequel>,
}

impl Summary {
    pub fn now(instructions: Option<String>) -> Self {
        Self { when: When::Now, instructions, pauses: true }
    }
}

impl Managed {
    pub fn new(gateway: &Gateway, mut request: TurnRequest, asked: Asked) -> Self {
        let id = *request.cache.id.insert(ResponseId::random());
        Self { id, gateway: gateway.clone(), request, asked }
    }

    pub async fn finish(self) -> Result<(Report, Outcome), Error> {
        let Staged { id, gateway, request, mut report, sequel } = self.stage().await?;
        let Some(generation) = start(&gateway, request, &mut report).await? else {
            return Ok((report, pause(id)));
        };
        let outcome = generation.finish().await?;
        sequel.into_iter().for_each(|sequel| sequel.follow(&outcome.message));
        Ok((report, outcome))
    }

    /// It fails if the turn does so soon, while a response can still get a proper status. A client
    /// that waits for a summary hears keep-alives.
    pub async fn stream(self) -> Result<BoxStream<'static, Event>, Error> {
        let mut staging = self.stage().boxed();
        if let Ok(staged) = timeout(KEEP_ALIVE, &mut staging).await {
            return staged?.events().await;
        }
        let events = async { staging.await?.events().await }.boxed();
        let keep_alive = || stream::iter([Event::Step(Ok(Step::KeepAlive))]).boxed();
        let later = stream::unfold(Some(events), move |waiting| async move {
            let mut events = waiting?;
            Some(match timeout(KEEP_ALIVE, &mut events).await {
                Ok(Ok(events)) => (events, None),
                Ok(Err(error)) => (stream::iter([Event::Step(Err(error))]).boxed(), None),
                Err(_) => (keep_alive(), Some(events)),
            })
        });
        Ok(keep_alive().chain(later.flatten()).boxed())
    }

    async fn stage(self) -> Result<Staged, Error> {
        let Self { id, gateway, request, asked } = self;
        if !stages::is_managed(&gateway, &request.tenant, &asked) {
            return Ok(Staged { id, gateway, request, report: Report::default(), sequel: None });
        }
        // Boxed, so that the many turns which ask for nothing stay small.
        let (request, report, sequel) = Box::pin(stages::run(&gateway, request, &asked)).await?;
        Ok(Staged { id, gateway, request, report, sequel })
    }
}

impl Staged {
    async fn events(self) -> Result<BoxStream<'static, Event>, Error> {
        let Self { id, gateway, request, mut report, mut sequel } = self;
        let generation = start(&gateway, request, &mut report).await?;
        let report = stream::iter([Event::Report(report)]);
        let Some(generation) = generation else {
            let steps = [Step::Started(Start::default()), Step::Ended(pause(id))];
            return Ok(report.chain(stream::iter(steps.map(Ok).map(Event::Step))).boxed());
        };
        let steps = generation.stream().await?.inspect(move |step| {
            if let Ok(Step::Ended(outcome)) = step
                && let Some(sequel) = sequel.take()
            {
                sequel.follow(&outcome.message);
            }
        });
        Ok(report.chain(steps.map(Event::Step)).boxed())
    }
}

/// `None` if the response pauses.
async fn start(
    gateway: &Gateway,
    request: TurnRequest,
    report: &mut Report,
) -> Result<Option<Generation>, Error> {
    if report.is_paused {
        gateway.pipeline.count_compactions(&report.facts.compactions);
        let TurnRequest { tenant, cache, .. } = request;
        let session = cache.session_or(cache.id.unwrap_or_else(ResponseId::random));
        let purges = &gateway.pipeline.purges;
        let (_, writer) = purges.epoch_and_writer(tenant.as_str(), &session);
        report.owner = Owner { tenant: TenantId::of(tenant.as_str()), writer };
        return Ok(None);
    }
    let generation = gateway.pipeline.start(request).await?;
    report.facts.window_tokens = generation.window_tokens();
    report.owner = generation.owner();
    Ok(Some(generation))
}

/// The end of a response for which the model wrote no reply.
fn pause(id: ResponseId) -> Outcome {
    Outcome {
        id,
        message: Message::with_parts(Role::Assistant, Vec::new()),
        stop: StopReason::EndTurn,
        usage: v1::PromptUsage::default(),
        diagnosis: Diagnosis::None,
        output_tokens: 0,
        thinking_tokens: 0,
        ttft_ms: 0.0,
        logprobs: Vec::new(),
    }
}
