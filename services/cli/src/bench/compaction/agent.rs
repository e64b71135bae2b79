//! An agent whose model reads a file on every turn, and whose user speaks now and then.

use std::time::Instant;

use anyhow::{Context, bail};
use hearth_proto::v1::{
    self, part::Kind, send_turn_response::Event, session_service_client::SessionServiceClient,
    tool_choice,
};
use serde_json::{Value, json};

use crate::bench::gateway::{agent::prose, server::Server};
use crate::client::{Connection, explain};

pub const SYSTEM_PROMPT: &str = "You review a program. Read its files, and note what is wrong.";
pub const TOOL: &str = "read";
pub const TOOL_DESCRIPTION: &str = "Reads a file.";
const USER_SPEAKS_EVERY: u32 = 8;
/// Far more than a call takes.
const REPLY_TOKENS: u32 = 128;

pub struct Agent {
    pub client: SessionServiceClient<Connection>,
    pub session_id: String,
    /// The call that awaits its result.
    pub call_id: Option<String>,
}

pub struct Answer {
    pub result: v1::TurnResult,
    pub usage: v1::PromptUsage,
    /// When the first token reached the gateway, and when the result reached the agent.
    pub first_token_ms: f64,
    pub total_ms: f64,
}

pub fn tool_schema() -> Value {
    let path = json!({ "enum": ["main.c", "list.c", "hash.c", "test.c"] });
    json!({ "type": "object", "properties": { "path": path }, "required": ["path"] })
}

pub fn user(text: String) -> v1::ChatMessage {
    v1::ChatMessage { role: v1::Role::User.into(), text, parts: Vec::new() }
}

/// Exactly `bytes` of text that follow from `seed`.
pub fn file(mut seed: u64, bytes: usize) -> String {
    let mut text = String::new();
    while text.len() < bytes {
        text += &prose(&mut seed, 64);
    }
    text.truncate(bytes);
    text
}

pub fn user_text(turn: u32) -> Option<String> {
    let text = format!("Step {turn}: go on with the review, and look for leaks of memory.");
    turn.is_multiple_of(USER_SPEAKS_EVERY).then_some(text)
}

pub fn call_id(result: &v1::TurnResult) -> Option<String> {
    result.parts.iter().find_map(|part| match &part.kind {
        Some(Kind::Call(call)) => Some(call.id.clone()),
        _ => None,
    })
}

impl Agent {
    pub async fn start(server: &Server, settings: v1::CompactionSettings) -> anyhow::Result<Self> {
        let client = SessionServiceClient::new(server.connect().await?);
        let mut agent = Self { client, session_id: String::new(), call_id: None };
        agent.start_again(settings).await?;
        Ok(agent)
    }

    pub async fn start_again(&mut self, settings: v1::CompactionSettings) -> anyhow::Result<()> {
        let tool = v1::Tool {
            name: TOOL.to_owned(),
            description: TOOL_DESCRIPTION.to_owned(),
            schema_json: tool_schema().to_string(),
            strict: true,
        };
        let request = v1::CreateSessionRequest {
            system_prompt: SYSTEM_PROMPT.to_owned(),
            tools: vec![tool],
            settings: Some(v1::SessionSettings {
                compaction: Some(settings),
                ..Default::default()
            }),
            ..Default::default()
        };
        let created = self.client.create_session(request).await.map_err(explain)?.into_inner();
        self.session_id = created.session.context("the server returned no session")?.session_id;
        Ok(())
    }

    /// The last call's result, if there was a call, and then what the user says.
    pub fn messages(&self, result: String, said: Option<String>) -> Vec<v1::ChatMessage> {
        let result = self.call_id.clone().map(|call_id| {
            let kind = Kind::Result(v1::ToolResult { call_id, text: result, is_error: false });
            let parts = vec![v1::Part { kind: Some(kind) }];
            v1::ChatMessage { role: v1::Role::Tool.into(), text: String::new(), parts }
        });
        result.into_iter().chain(said.map(user)).collect()
    }

    /// A turn that ends in a call.
    pub async fn step(&mut self, messages: Vec<v1::ChatMessage>) -> anyhow::Result<Answer> {
        let kind = Some(tool_choice::Kind::Name(TOOL.to_owned()));
        let request = v1::SendTurnRequest {
            session_id: self.session_id.clone(),
            messages,
            max_tokens: Some(REPLY_TOKENS),
            tool_choice: Some(v1::ToolChoice { kind, ..Default::default() }),
            ..Default::default()
        };
        let answer = self.send(request).await?;
        self.call_id = Some(call_id(&answer.result).context("the model made no call")?);
        Ok(answer)
    }

    pub async fn send(&mut self, request: v1::SendTurnRequest) -> anyhow::Result<Answer> {
        let request = v1::SendTurnRequest { turn_id: uuid::Uuid::new_v4().to_string(), ..request };
        let started = Instant::now();
        let mut events = self.client.send_turn(request).await.map_err(explain)?.into_inner();
        while let Some(response) = events.message().await.map_err(explain)? {
            if let Some(Event::Result(result)) = response.event {
                return Ok(Answer {
                    usage: result.usage.clone().unwrap_or_default(),
                    first_token_ms: result.ttft_ms,
                    total_ms: started.elapsed().as_secs_f64() * 1e3,
                    result,
                });
            }
        }
        bail!("the reply ended without a result")
    }
}

impl Answer {
    pub fn computed_tokens(&self) -> u64 {
        (self.usage.prompt_tokens - self.usage.cached_tokens).into()
    }

    /// The stages that changed the prefix.
    pub fn breaks(&self) -> impl Iterator<Item = &str> {
        let breaking = self.result.compactions.iter().filter(|step| step.breaks_prefix);
        breaking.map(|step| step.stage.as_str())
    }
}
