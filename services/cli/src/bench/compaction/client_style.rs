//! Compaction as clients do it: at the threshold a summary request, and then a new session.
//!
//! It has every advantage that a client can have. The threshold and the summary request are the
//! gateway's own, that request reads the cached prefix, and the system prompt stays cached.

use std::time::Instant;

use anyhow::Context;
use hearth_context::{
    Conversation, Message, OutputFormat, Part, Renderer, Role, Section, Tool, ToolCall, ToolResult,
    compaction::{Compactor, Occasion, Policy, SummaryRequest, View},
};
use hearth_proto::v1::{self, part::Kind, tool_choice};

use super::agent::{self, Agent, Answer};
use crate::client::explain;

pub struct ClientStyle<'a> {
    renderer: &'a Renderer,
    policy: Policy,
    /// Known after the first turn.
    window_tokens: usize,
    view: View,
    /// A fork from before the last turn, and that turn's messages: the history less its last reply.
    before_reply: (String, Vec<v1::ChatMessage>),
}

/// What a turn waited for before its own request.
pub struct Summary {
    pub wait_ms: f64,
    pub computed_tokens: u64,
}

pub fn settings() -> v1::CompactionSettings {
    v1::CompactionSettings { enabled: Some(false), ..Default::default() }
}

impl<'a> ClientStyle<'a> {
    pub fn new(renderer: &'a Renderer) -> Self {
        let section = Section { text: agent::SYSTEM_PROMPT.to_owned(), ..Section::default() };
        let (name, description) = (agent::TOOL.to_owned(), agent::TOOL_DESCRIPTION.to_owned());
        let tool = Tool { name, description, schema: agent::tool_schema(), strict: true };
        let opening =
            Conversation { system: vec![section], tools: vec![tool], ..Default::default() };
        Self {
            renderer,
            policy: Policy::default(),
            window_tokens: 0,
            view: View::new(opening),
            before_reply: Default::default(),
        }
    }

    pub async fn step(
        &mut self,
        agent: &mut Agent,
        mut messages: Vec<v1::ChatMessage>,
    ) -> anyhow::Result<(Answer, Option<Summary>)> {
        let started = Instant::now();
        messages.iter().for_each(|message| self.view.push(read(message)));
        let compactor = Compactor::new(self.renderer, &self.policy, self.window_tokens);
        let is_known = self.window_tokens > 0;
        let due = is_known.then(|| compactor.summary_request(&self.view, Occasion::Auto)).flatten();
        let mut summary = None;
        if let Some(request) = due {
            let answer = summarize(agent, &request, std::mem::take(&mut self.before_reply)).await?;
            let prepared = compactor.read_summary(&request, &reply(&answer))?;
            compactor.conclude(&mut self.view, Ok(prepared));
            agent.start_again(settings()).await?;
            messages = self.view.conversation().messages.into_iter().map(write).collect();
            let wait_ms = started.elapsed().as_secs_f64() * 1e3;
            summary = Some(Summary { wait_ms, computed_tokens: answer.computed_tokens() });
        }
        let fork =
            v1::ForkSessionRequest { parent_id: agent.session_id.clone(), ..Default::default() };
        let fork = agent.client.fork_session(fork).await.map_err(explain)?.into_inner().session;
        self.before_reply = (fork.unwrap_or_default().session_id, messages.clone());
        let answer = agent.step(messages).await?;
        self.window_tokens = answer.result.window.unwrap_or_default().window_tokens as usize;
        self.view.push(reply(&answer));
        Ok((answer, summary))
    }
}

async fn summarize(
    agent: &mut Agent,
    request: &SummaryRequest,
    (session_id, mut messages): (String, Vec<v1::ChatMessage>),
) -> anyhow::Result<Answer> {
    let instruction = request.conversation.messages.last().context("no instruction")?;
    messages.push(agent::user(instruction.text().into_owned()));
    let kind = Some(tool_choice::Kind::Mode(tool_choice::Mode::None.into()));
    let request = v1::SendTurnRequest {
        session_id,
        messages,
        max_tokens: Some(request.max_tokens),
        tool_choice: Some(v1::ToolChoice { kind, ..Default::default() }),
        json_output: match &request.output {
            OutputFormat::Schema(schema) => {
                Some(v1::JsonOutput { schema_json: schema.to_string() })
            }
            OutputFormat::Text | OutputFormat::Json => None,
        },
        ..Default::default()
    };
    agent.send(request).await
}

fn reply(answer: &Answer) -> Message {
    Message::with_parts(Role::Assistant, parts(&answer.result.parts))
}

/// One of the agent's own messages.
pub fn read(message: &v1::ChatMessage) -> Message {
    match message.role() {
        v1::Role::Tool => Message::with_parts(Role::Tool, parts(&message.parts)),
        _ => Message::new(Role::User, message.text.as_str()),
    }
}

fn parts(parts: &[v1::Part]) -> Vec<Part> {
    let convert = |kind| match kind {
        Kind::Text(text) => Part::Text(text),
        Kind::Thinking(text) => Part::Thinking(text),
        Kind::Call(v1::ToolCall { id, name, arguments_json }) => {
            let arguments = arguments_json.parse().unwrap_or_default();
            Part::Call(ToolCall { id, name, arguments })
        }
        Kind::Result(v1::ToolResult { call_id, text, is_error }) => {
            Part::Result(ToolResult { call_id, text, is_error })
        }
    };
    parts.iter().filter_map(|part| part.kind.clone()).map(convert).collect()
}

fn write(message: Message) -> v1::ChatMessage {
    let role = match message.role {
        Role::Assistant => v1::Role::Assistant,
        Role::Tool => v1::Role::Tool,
        Role::System | Role::User => v1::Role::User,
    };
    let convert = |part| match part {
        Part::Text(text) => Kind::Text(text),
        Part::Thinking(text) => Kind::Thinking(text),
        Part::Call(ToolCall { id, name, arguments }) => {
            Kind::Call(v1::ToolCall { id, name, arguments_json: arguments.to_string() })
        }
        Part::Result(ToolResult { call_id, text, is_error }) => {
            Kind::Result(v1::ToolResult { call_id, text, is_error })
        }
    };
    let parts = message.parts.into_iter().map(|part| v1::Part { kind: Some(convert(part)) });
    v1::ChatMessage { role: role.into(), text: String::new(), parts: parts.collect() }
}
