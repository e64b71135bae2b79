//! What every interface gets back from the pipeline.

use hearth_context::Message;
use hearth_proto::v1;

use crate::cache::{Diagnosis, ResponseId};

/// `Started` comes first and `Ended` last. Nothing comes between a call's start and its end but its
/// arguments.
#[derive(Debug)]
pub enum Step {
    /// Nothing has happened for a while. Only streams give it, also before `Started`.
    KeepAlive,
    Started(Start),
    /// Its text is empty if it only carries log-probabilities.
    Text(v1::TextDelta),
    Thinking(String),
    CallStarted {
        id: String,
        name: String,
    },
    /// The next fragment of a JSON object.
    CallArguments(String),
    CallEnded,
    Ended(Outcome),
}

/// What is known once the prompt has been computed.
#[derive(Clone, Debug, Default)]
pub struct Start {
    pub usage: v1::PromptUsage,
    pub diagnosis: Diagnosis,
}

/// A reply that has ended.
#[derive(Debug)]
pub struct Outcome {
    pub id: ResponseId,
    /// With the ids that the model wrote, if they spell exactly this.
    pub message: Message,
    pub stop: StopReason,
    pub usage: v1::PromptUsage,
    pub diagnosis: Diagnosis,
    /// The token that ends the model's turn included.
    pub output_tokens: u32,
    /// How many output tokens became thinking, including the ones that opened it.
    pub thinking_tokens: u32,
    /// 0 if there was no token.
    pub ttft_ms: f64,
    /// Empty unless the steps were skipped, since they carry these.
    pub logprobs: Vec<v1::TokenLogprobs>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopReason {
    EndTurn,
    ToolUse,
    StopString(String),
    MaxTokens,
    /// The reply filled the model's window or the pool, short of the limit that was asked for.
    Window,
    Cancelled,
}

impl StopReason {
    pub fn finish_reason(&self) -> v1::FinishReason {
        match self {
            Self::EndTurn | Self::ToolUse | Self::StopString(_) => v1::FinishReason::Stop,
            Self::MaxTokens | Self::Window => v1::FinishReason::Length,
            Self::Cancelled => v1::FinishReason::Cancelled,
        }
    }
}

impl Outcome {
    pub fn result(&self) -> v1::TurnResult {
        v1::TurnResult {
            finish_reason: self.stop.finish_reason().into(),
            usage: Some(self.usage.clone()),
            output_tokens: self.output_tokens,
            ttft_ms: self.ttft_ms,
            cache_miss: self.diagnosis.miss().cloned(),
            response_id: self.id.to_string(),
            ..v1::TurnResult::default()
        }
    }
}
