//! Steps to a response and its events, as a synchronous state machine.
//!
//! One item is open at a time, and each run of text or of thinking is an item of its own. So the
//! output has the order in which the model wrote it.

use std::{mem, sync::Arc};

use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    compaction,
    events::Events,
    item::{Item, Kind, Listed, Status},
    request::Echo,
    store::Items,
};
use crate::{
    error::Error,
    http::{
        context::Report,
        openai::{self, caching, logprobs::Logprobs, tools::Origins},
        sse::Frames,
    },
    store::to_json,
    turn::{KEEP_ALIVE, Outcome, ResponseId, Step, StopReason},
};

pub struct Writer {
    id: ResponseId,
    model: Arc<str>,
    origins: Origins,
    echo: Echo,
    progress: Progress,
    open: Option<Item>,
    /// The log-probabilities of tokens whose text is still held back.
    early_logprobs: Logprobs,
    last_sent: Instant,
    sent_events: u64,
    pub report: Report,
}

#[derive(Serialize)]
struct Progress {
    status: Status,
    created_at: u64,
    completed_at: Option<u64>,
    output: Vec<Listed>,
    usage: Option<Value>,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_cache_diagnostics: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context_window: Option<Value>,
}

#[derive(Serialize)]
struct Snapshot<'a> {
    id: String,
    object: &'static str,
    model: &'a str,
    #[serde(flatten)]
    progress: &'a Progress,
    #[serde(flatten)]
    echo: &'a Echo,
}

#[derive(Serialize)]
struct Announcement<Response> {
    response: Response,
}

impl Writer {
    pub fn new(id: ResponseId, model: Arc<str>, origins: Origins, echo: Echo) -> Self {
        let progress = Progress {
            status: Status::InProgress,
            created_at: openai::unix_time_s(),
            completed_at: None,
            output: Vec::new(),
            usage: None,
            error: None,
            incomplete_details: None,
            prompt_cache_diagnostics: None,
            context_window: None,
        };
        let (early_logprobs, report) = (Logprobs::default(), Report::default());
        Self {
            id,
            model,
            origins,
            echo,
            progress,
            open: None,
            early_logprobs,
            last_sent: Instant::now(),
            sent_events: 0,
            report,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.progress.status != Status::InProgress
    }

    pub fn response(&self) -> impl Serialize {
        let (id, Self { model, progress, echo, .. }) = (format!("resp_{}", self.id), self);
        Snapshot { id, object: "response", model, progress, echo }
    }

    /// The id and the JSON of each finished item.
    pub fn items(&self) -> Items {
        let id = |item: &Listed| item.fields["id"].as_str().unwrap_or_default().to_owned();
        self.progress.output.iter().map(|item| (id(item), to_json(item))).collect()
    }

    pub fn write(&mut self, step: Result<Step, Error>, frames: Option<&mut Frames>) {
        let events = &mut Events { frames, next_number: self.sent_events };
        if self.sent_events == 0 {
            self.announce("response.created", events);
        }
        match step {
            // Codex does not count an SSE comment as a sign of life.
            Ok(Step::KeepAlive) => self.announce("response.in_progress", events),
            Ok(Step::Started(_)) => {
                self.announce("response.in_progress", events);
                self.hand_over(events);
            }
            Ok(Step::Text(delta)) => {
                self.early_logprobs.0.extend(delta.logprobs);
                if !delta.text.is_empty() {
                    let logprobs = mem::take(&mut self.early_logprobs);
                    self.run_of(Kind::Message, events).push(&delta.text, logprobs, events);
                }
            }
            Ok(Step::Thinking(text)) => {
                self.run_of(Kind::Reasoning, events).push(&text, Logprobs::default(), events);
            }
            Ok(Step::CallStarted { id, name }) => {
                self.run_of(Kind::Call { call_id: id, origin: self.origins.restore(name) }, events);
            }
            Ok(Step::CallArguments(fragment)) => {
                if let Some(call) = &mut self.open {
                    call.push(&fragment, Logprobs::default(), events);
                }
            }
            Ok(Step::CallEnded) => self.close_item(Status::Completed, events),
            Ok(Step::Ended(outcome)) => self.end(&outcome, events),
            Err(error) => self.fail(&error, events),
        }
        // Some steps send nothing, such as those of a custom tool's input.
        let now = Instant::now();
        if events.next_number == self.sent_events && now - self.last_sent >= KEEP_ALIVE {
            self.announce("response.in_progress", events);
        }
        if mem::replace(&mut self.sent_events, events.next_number) != events.next_number {
            self.last_sent = now;
        }
    }

    /// A compaction is the first item, and comes whole.
    fn hand_over(&mut self, events: &mut Events) {
        let Some(handover) = self.report.handover.take() else { return };
        let item = compaction::item(self.id, &handover);
        for name in ["response.output_item.added", "response.output_item.done"] {
            events.send(name, || json!({ "output_index": 0, "item": item }));
        }
        self.progress.output.push(Listed { fields: item, content: None });
    }

    /// The open item if it is of this kind, and otherwise a new one.
    fn run_of(&mut self, kind: Kind, events: &mut Events) -> &mut Item {
        let open_kind = self.open.as_ref().map(|item| mem::discriminant(&item.kind));
        if open_kind != Some(mem::discriminant(&kind)) {
            self.close_item(Status::Completed, events);
        }
        let index = self.progress.output.len();
        self.open.get_or_insert_with(|| Item::open(kind, self.id, index, events))
    }

    fn close_item(&mut self, status: Status, events: &mut Events) {
        // These tokens became no text.
        self.early_logprobs.0.clear();
        if let Some(item) = self.open.take() {
            self.progress.output.push(item.close(status, events));
        }
    }

    fn end(&mut self, outcome: &Outcome, events: &mut Events) {
        let is_cut = matches!(
            outcome.stop,
            StopReason::MaxTokens | StopReason::Window | StopReason::Cancelled
        );
        // A request that only warms the cache has lost nothing.
        let (status, name) = if is_cut && outcome.output_tokens > 0 {
            self.progress.incomplete_details = Some(json!({ "reason": "max_output_tokens" }));
            (Status::Incomplete, "response.incomplete")
        } else {
            self.progress.completed_at = Some(openai::unix_time_s());
            (Status::Completed, "response.completed")
        };
        self.close_item(status, events);
        self.progress.status = status;
        self.progress.prompt_cache_diagnostics = caching::diagnostics(&outcome.diagnosis);
        self.progress.context_window = Some(self.report.window_after(outcome));
        // Clients judge their window by this, so a summary counts only where it is all there is.
        self.progress.usage = Some(match &self.report.spent {
            Some((usage, output_tokens)) if self.report.is_paused => {
                caching::response_usage(usage, *output_tokens, 0)
            }
            _ => caching::response_usage(
                &outcome.usage,
                outcome.output_tokens,
                outcome.thinking_tokens,
            ),
        });
        self.announce(name, events);
    }

    /// An open item stays open, since a client acts on each one that is done.
    fn fail(&mut self, error: &Error, events: &mut Events) {
        let code = match error {
            Error::Overflow { .. } | Error::TooLong(_) => "context_length_exceeded",
            Error::Exhausted(_) => "rate_limit_exceeded",
            Error::Invalid(_) => "invalid_prompt",
            _ => "server_error",
        };
        self.progress.status = Status::Failed;
        self.progress.error = Some(json!({ "code": code, "message": error.to_string() }));
        self.announce("response.failed", events);
    }

    fn announce(&self, name: &'static str, events: &mut Events) {
        events.send(name, || Announcement { response: self.response() });
    }
}
