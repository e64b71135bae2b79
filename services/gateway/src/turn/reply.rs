//! Turns a worker's tokens into steps, as a synchronous state machine.
//!
//! The steps, joined, are always the outcome's message.

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use hearth_context::{Message, Part, Renderer, ReplyParser, ReplyStep, Role};
use hearth_kvstore::Token;
use hearth_proto::v1::{self, FinishReason};

use super::{Options, Step, StopReason};

pub struct Reply {
    renderer: Arc<Renderer>,
    parser: ReplyParser,
    /// What the client asked for.
    asked_tokens: Option<u32>,
    received: Instant,
    /// The reply's tokens, without the stop token.
    tokens: Vec<Token>,
    /// The tokens do not spell the whole message.
    is_prefilled: bool,
    pub max_tokens: u32,
    pub output_tokens: u32,
    pub thinking_tokens: u32,
    /// `output_tokens` when the parser last gave a step.
    parsed_tokens: u32,
    pub ttft_ms: f64,
}

impl Reply {
    pub fn new(
        renderer: Arc<Renderer>,
        parser: ReplyParser,
        options: &Options,
        max_tokens: u32,
        received: Instant,
    ) -> Self {
        Self {
            renderer,
            parser,
            asked_tokens: options.max_tokens,
            received,
            tokens: Vec::new(),
            is_prefilled: options.prefill.is_some(),
            max_tokens,
            output_tokens: 0,
            thinking_tokens: 0,
            parsed_tokens: 0,
            ttft_ms: 0.0,
        }
    }

    /// Adds to `steps` what the client may now see.
    pub fn push(&mut self, sampled: &v1::SampledToken, now: Instant, steps: &mut VecDeque<Step>) {
        if self.output_tokens == 0 {
            self.ttft_ms = now.duration_since(self.received).as_secs_f64() * 1e3;
        }
        self.output_tokens += 1;

        let earlier_steps = steps.len();
        if !self.renderer.stop_tokens().contains(&sampled.token) {
            self.tokens.push(sampled.token);
            steps.extend(self.parser.push(sampled.token).into_iter().map(step));
        }
        if let Some(first) = steps.get(earlier_steps) {
            let held_since = mem::replace(&mut self.parsed_tokens, self.output_tokens);
            if matches!(first, Step::Thinking(_)) {
                self.thinking_tokens += self.output_tokens - held_since;
            }
        }
        let Some(logprobs) = self.logprobs(sampled) else { return };
        match steps.range_mut(earlier_steps..).next_back() {
            Some(Step::Text(delta)) => delta.logprobs.push(logprobs),
            _ => {
                let logprobs = vec![logprobs];
                steps.push_back(Step::Text(v1::TextDelta { text: String::new(), logprobs }));
            }
        }
    }

    pub fn has_met_stop_string(&self) -> bool {
        self.parser.stop_string().is_some()
    }

    /// Adds to `steps` what was held back.
    pub fn end(&mut self, why: FinishReason, steps: &mut VecDeque<Step>) -> (Message, StopReason) {
        steps.extend(self.parser.finish().into_iter().map(step));
        let parts = self.parser.take_parts();
        let has_call = parts.iter().any(|part| matches!(part, Part::Call(_)));
        let stop = match (self.parser.stop_string(), why) {
            (Some(text), _) => StopReason::StopString(text.to_owned()),
            (_, FinishReason::Stop) if has_call => StopReason::ToolUse,
            (_, FinishReason::Stop) => StopReason::EndTurn,
            (_, FinishReason::Length) if self.asked_tokens == Some(self.output_tokens) => {
                StopReason::MaxTokens
            }
            (_, FinishReason::Length) => StopReason::Window,
            (_, FinishReason::Cancelled | FinishReason::Unspecified) => StopReason::Cancelled,
        };
        let message = if self.is_prefilled || self.has_met_stop_string() {
            Message::with_parts(Role::Assistant, parts)
        } else {
            Message::reply(parts, mem::take(&mut self.tokens))
        };
        (message, stop)
    }

    fn logprobs(&self, sampled: &v1::SampledToken) -> Option<v1::TokenLogprobs> {
        let spell = |token, logprob| v1::TokenLogprob {
            token,
            piece: self.renderer.token_bytes(token).to_vec(),
            logprob,
        };
        Some(v1::TokenLogprobs {
            chosen: Some(spell(sampled.token, sampled.logprob?)),
            top: sampled.top.iter().map(|scored| spell(scored.token, scored.logprob)).collect(),
        })
    }
}

fn step(parsed: ReplyStep) -> Step {
    match parsed {
        ReplyStep::Text(text) => Step::Text(v1::TextDelta { text, logprobs: Vec::new() }),
        ReplyStep::Thinking(text) => Step::Thinking(text),
        ReplyStep::CallStarted { id, name } => Step::CallStarted { id, name },
        ReplyStep::CallArguments(fragment) => Step::CallArguments(fragment),
        ReplyStep::CallEnded => Step::CallEnded,
    }
}
