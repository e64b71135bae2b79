//! A gRPC session as a client sees it: send what is new, and read the reply as it streams.

use std::io;

use anyhow::{bail, ensure};
use hearth_proto::v1::send_turn_response::Event;
use hearth_proto::v1::session_service_client::SessionServiceClient;
use hearth_proto::v1::{self, ChatMessage, Role};
use tonic::Code;

use super::{Connection, compaction, explain};

pub struct Session {
    client: SessionServiceClient<Connection>,
    id: String,
}

/// How the model writes a reply.
#[derive(clap::Args, Default)]
pub struct ReplyOptions {
    /// The longest reply [default: the room left in the model's window]
    #[arg(long, env = "HEARTH_MAX_TOKENS", value_name = "N")]
    pub max_tokens: Option<u32>,
    /// 0 always picks the likeliest token
    #[arg(long, env = "HEARTH_TEMPERATURE", value_name = "T", default_value_t = 0.0)]
    pub temperature: f32,
    /// Sample from the likeliest tokens, up to this much probability
    #[arg(long, env = "HEARTH_TOP_P", value_name = "P")]
    pub top_p: Option<f32>,
    /// Sample from this many of the likeliest tokens
    #[arg(long, env = "HEARTH_TOP_K", value_name = "K")]
    pub top_k: Option<u32>,
    /// Makes sampling repeatable
    #[arg(long, env = "HEARTH_SEED", value_name = "N")]
    pub seed: Option<u64>,
    /// End the reply just before this text; may be repeated
    #[arg(long, env = "HEARTH_STOP", value_name = "TEXT")]
    pub stop: Vec<String>,
}

/// A finished turn.
pub struct Turn {
    pub text: String,
    pub finish_reason: v1::FinishReason,
    pub usage: v1::PromptUsage,
    pub output_tokens: u32,
    pub ttft_ms: f64,
    pub window: v1::WindowUse,
    pub compactions: Vec<v1::Compaction>,
}

impl Session {
    /// Resumes the session named `id`, or starts it. With no `id`, the server draws one.
    pub async fn open(
        connection: Connection,
        id: Option<&str>,
        system_prompt: Option<&str>,
    ) -> anyhow::Result<Self> {
        let mut client = SessionServiceClient::new(connection);
        let session_id = id.unwrap_or_default().to_owned();
        let request = v1::CreateSessionRequest {
            session_id: session_id.clone(),
            system_prompt: system_prompt.unwrap_or_default().to_owned(),
            ..Default::default()
        };
        let session = match client.create_session(request).await {
            Ok(created) => created.into_inner().session,
            Err(status) if status.code() == Code::AlreadyExists => {
                let request =
                    v1::GetSessionRequest { session_id, page_size: 1, ..Default::default() };
                client.get_session(request).await.map_err(explain)?.into_inner().session
            }
            Err(status) => return Err(explain(status)),
        };
        let Some(session) = session else { bail!("the server returned no session") };
        ensure!(
            system_prompt.is_none_or(|wanted| wanted == session.system_prompt),
            "session {:?} already has another system prompt",
            session.session_id,
        );
        Ok(Self { client, id: session.session_id })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// `None` if there is nothing to summarise.
    pub async fn compact(&mut self, instructions: &str) -> anyhow::Result<Option<v1::Compaction>> {
        let (session_id, instructions) = (self.id.clone(), instructions.to_owned());
        let request = v1::CompactSessionRequest { session_id, instructions, sections: Vec::new() };
        Ok(self.client.compact_session(request).await.map_err(explain)?.into_inner().compaction)
    }

    pub async fn clear(&mut self) -> anyhow::Result<Option<v1::Compaction>> {
        let request = v1::ClearSessionRequest { session_id: self.id.clone(), sections: Vec::new() };
        Ok(self.client.clear_session(request).await.map_err(explain)?.into_inner().compaction)
    }

    /// Runs one turn, and hands each piece of the reply to `on_text` as it arrives.
    pub async fn send(
        &mut self,
        role: Role,
        text: &str,
        options: &ReplyOptions,
        mut on_text: impl FnMut(&str) -> io::Result<()>,
    ) -> anyhow::Result<Turn> {
        let request = v1::SendTurnRequest {
            session_id: self.id.clone(),
            turn_id: uuid::Uuid::new_v4().to_string(),
            messages: vec![ChatMessage {
                role: role.into(),
                text: text.to_owned(),
                parts: Vec::new(),
            }],
            sampling: Some(v1::Sampling {
                temperature: options.temperature,
                top_p: options.top_p,
                top_k: options.top_k.unwrap_or(0),
                seed: options.seed,
                top_logprobs: None,
            }),
            max_tokens: options.max_tokens,
            stop: options.stop.clone(),
            ..Default::default()
        };
        let mut events = self.client.send_turn(request).await.map_err(explain)?.into_inner();
        let mut text = String::new();
        while let Some(response) = events.message().await.map_err(explain)? {
            match response.event {
                Some(Event::Delta(delta)) => {
                    on_text(&delta.text)?;
                    text += &delta.text;
                }
                Some(Event::Result(result)) => {
                    return Ok(Turn {
                        text,
                        finish_reason: result.finish_reason(),
                        usage: result.usage.unwrap_or_default(),
                        output_tokens: result.output_tokens,
                        ttft_ms: result.ttft_ms,
                        window: result.window.unwrap_or_default(),
                        compactions: result.compactions,
                    });
                }
                // Thinking, calls, or a kind of event that is newer than this client.
                _ => {}
            }
        }
        bail!("the reply ended without a result")
    }
}

impl Turn {
    /// The slowest tier that served part of the prompt, which is the one that the turn waited for.
    pub fn tier(&self) -> Option<String> {
        self.usage.cached_by_tier.last().map(|share| share.tier().name())
    }

    /// What the cache did for this turn, in one line.
    pub fn summary(&self) -> String {
        let v1::PromptUsage { cached_tokens, prompt_tokens, .. } = self.usage;
        let tier = self.tier().unwrap_or_else(|| "none".to_owned());
        let ending = match self.finish_reason {
            v1::FinishReason::Length => ", reply cut at the token limit",
            v1::FinishReason::Cancelled => ", reply cancelled",
            v1::FinishReason::Stop | v1::FinishReason::Unspecified => "",
        };
        format!(
            "[cached {cached_tokens} of {prompt_tokens} prompt tokens, tier {tier}, \
             TTFT {:.1} ms, window {}% full{ending}]",
            self.ttft_ms,
            compaction::percent_full(&self.window),
        )
    }
}
