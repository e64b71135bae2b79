//! Writes a reply as a Chat Completions object, or as its chunks.
//!
//! Only a stream that ended properly closes with `[DONE]`.

use std::sync::Arc;

use hearth_proto::v1;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    error::Error,
    http::{
        context::Report,
        error::ApiError,
        openai::{self, caching, logprobs::Logprobs},
        sse::Frames,
    },
    turn::{Outcome, ResponseId, Step, StopReason},
};

/// What the client asked its response to hold.
#[derive(Clone, Copy)]
pub struct Shape {
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
}

/// One response, from its first chunk to its last.
pub struct Completion {
    id: String,
    created_s: u64,
    model: Arc<str>,
    shape: Shape,
    has_begun: bool,
    ended_calls: usize,
    pub report: Report,
}

#[derive(Serialize)]
struct Object<'a, Choices> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Choices,
    /// A stream that will end with it has `null` until then.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_cache_diagnostics: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context_window: Option<Value>,
}

#[derive(Default, Serialize)]
struct Chunk {
    index: u32,
    delta: Value,
    logprobs: Option<Scores>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Choice {
    index: u32,
    message: Value,
    logprobs: Option<Scores>,
    finish_reason: &'static str,
}

#[derive(Serialize)]
struct Scores {
    content: Logprobs,
    refusal: (),
}

impl Completion {
    pub fn new(id: ResponseId, model: Arc<str>, shape: Shape) -> Self {
        let (id, created_s) = (format!("chatcmpl-{id}"), openai::unix_time_s());
        Self {
            id,
            created_s,
            model,
            shape,
            has_begun: false,
            ended_calls: 0,
            report: Report::default(),
        }
    }

    pub fn whole(&self, outcome: &Outcome) -> impl Serialize {
        let (text, thinking) = (outcome.message.text(), outcome.message.thinking());
        let calls = outcome.message.calls();
        let calls: Vec<_> =
            calls.map(|each| call(&each.id, &each.name, &each.arguments.to_string())).collect();
        let content = (calls.is_empty() || !text.is_empty()).then_some(text);
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !thinking.is_empty() {
            message["reasoning_content"] = thinking.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let choice = Choice {
            index: 0,
            message,
            logprobs: self.logprobs(outcome.logprobs.clone()),
            finish_reason: finish_reason(&outcome.stop),
        };
        Object {
            usage: Some(usage(outcome)),
            prompt_cache_diagnostics: caching::diagnostics(&outcome.diagnosis),
            context_window: Some(self.report.window_after(outcome)),
            ..self.object([choice])
        }
    }

    pub fn write(&mut self, step: Result<Step, Error>, frames: &mut Frames) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.write_delta(json!({ "role": "assistant", "content": "" }), frames);
        }
        match step {
            Ok(Step::KeepAlive) => frames.line(": keep-alive"),
            Ok(Step::Started(_)) => {}
            Ok(Step::Text(text)) => {
                let (delta, logprobs) =
                    (json!({ "content": text.text }), self.logprobs(text.logprobs));
                frames.data(&self.object([Chunk { delta, logprobs, ..Chunk::default() }]));
            }
            Ok(Step::Thinking(text)) => {
                self.write_delta(json!({ "reasoning_content": text }), frames);
            }
            Ok(Step::CallStarted { id, name }) => self.write_call(call(&id, &name, ""), frames),
            Ok(Step::CallArguments(fragment)) => {
                self.write_call(json!({ "function": { "arguments": fragment } }), frames);
            }
            Ok(Step::CallEnded) => self.ended_calls += 1,
            Ok(Step::Ended(outcome)) => self.write_end(&outcome, frames),
            Err(error) => frames.data(&ApiError::from(error).openai_body()),
        }
    }

    fn write_delta(&self, delta: Value, frames: &mut Frames) {
        frames.data(&self.object([Chunk { delta, ..Chunk::default() }]));
    }

    fn write_call(&self, mut call: Value, frames: &mut Frames) {
        call["index"] = self.ended_calls.into();
        self.write_delta(json!({ "tool_calls": [call] }), frames);
    }

    fn write_end(&self, outcome: &Outcome, frames: &mut Frames) {
        let finish_reason = Some(finish_reason(&outcome.stop));
        frames.data(&Object {
            prompt_cache_diagnostics: caching::diagnostics(&outcome.diagnosis),
            context_window: Some(self.report.window_after(outcome)),
            ..self.object([Chunk { delta: json!({}), finish_reason, ..Chunk::default() }])
        });
        if self.shape.include_usage {
            frames.data(&Object { usage: Some(usage(outcome)), ..self.object(json!([])) });
        }
        frames.line("data: [DONE]");
    }

    fn object<Choices>(&self, choices: Choices) -> Object<'_, Choices> {
        Object {
            id: &self.id,
            object: if self.shape.stream { "chat.completion.chunk" } else { "chat.completion" },
            created: self.created_s,
            model: &self.model,
            choices,
            usage: self.shape.include_usage.then_some(Value::Null),
            prompt_cache_diagnostics: None,
            context_window: None,
        }
    }

    fn logprobs(&self, tokens: Vec<v1::TokenLogprobs>) -> Option<Scores> {
        self.shape.logprobs.then_some(Scores { content: Logprobs(tokens), refusal: () })
    }
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn finish_reason(stop: &StopReason) -> &'static str {
    match stop {
        StopReason::EndTurn | StopReason::StopString(_) => "stop",
        StopReason::ToolUse => "tool_calls",
        StopReason::MaxTokens | StopReason::Window | StopReason::Cancelled => "length",
    }
}

fn usage(outcome: &Outcome) -> Value {
    json!({
        "prompt_tokens": outcome.usage.prompt_tokens,
        "completion_tokens": outcome.output_tokens,
        "total_tokens": outcome.usage.prompt_tokens + outcome.output_tokens,
        "prompt_tokens_details": caching::usage_details(&outcome.usage),
        "completion_tokens_details": { "reasoning_tokens": outcome.thinking_tokens },
    })
}
