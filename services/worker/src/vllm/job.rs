//! A job that vLLM can take, and the request that asks it to.
//!
//! Every sampling setting is sent, because vLLM fills those that are left out from the model's
//! `generation_config.json`.

use std::sync::Arc;

use hearth_engine::{Guide, Refusal};
use hearth_kvstore::Scope;
use hearth_proto::{Passages, v1};
use serde_json::{Value, json};
use tonic::Status;

use super::Description;
use crate::{grammars::Grammars, job::refused, prompt::Prompt};

/// vLLM refuses a `top_p` of 0. This keeps only the likeliest token too.
const LEAST_TOP_P: f32 = 1e-6;
/// vLLM pins llguidance 1.7, which refuses this option of the gateway's grammars. Without it a model
/// writes characters as they are, and not as `\u` escapes.
const NEWER_OPTION: &str = r#""json_allow_general_unicode_escapes":true,"#;

pub struct Job {
    pub prompt: Arc<Prompt>,
    pub message: v1::Job,
}

impl Job {
    pub fn check(
        server: &Description,
        passages: &Passages,
        mut message: v1::Job,
    ) -> Result<Self, Status> {
        let sent = message.prompt.as_ref();
        let sent = sent.ok_or_else(|| Status::invalid_argument("the job has no prompt"))?;
        let prompt = Prompt::read(passages, server.key_root, sent)?;
        let (tokens, most) = (prompt.tokens.len(), server.window_tokens.saturating_sub(1));
        if tokens == 0 {
            return Err(Status::invalid_argument("the prompt is empty"));
        }
        if tokens > most {
            return Err(refused(Refusal::TooLong { tokens, most, bound: "vLLM's window" }));
        }
        message.max_tokens = message.max_tokens.min((server.window_tokens - tokens) as u32);
        message.sampling.unwrap_or_default().check().map_err(Status::invalid_argument)?;

        if message.splice.is_some() || !prompt.scope.edits.is_empty() {
            return Err(Status::unimplemented("vLLM cannot edit its cache"));
        }
        let has_grammar = !message.grammar.is_empty();
        if has_grammar && !server.has_guidance {
            return Err(Status::invalid_argument(
                "this server cannot take tools or a schema: \
                 its vLLM lacks --structured-outputs-config.backend guidance",
            ));
        }
        if has_grammar && message.generated_tokens > 0 && message.may_stay {
            return Err(Status::unimplemented("vLLM starts a grammar only at a reply's start"));
        }
        Ok(Self { prompt: Arc::new(prompt), message })
    }

    /// vLLM starts a grammar only at a reply's start. So a reply that is taken over goes on without
    /// one, and the guide that this returns checks each of its tokens.
    pub async fn take_guide(&mut self, grammars: &Grammars) -> Result<Option<Guide>, Status> {
        let (tokens, generated) = (&self.prompt.tokens, self.message.generated_tokens as usize);
        if generated == 0 {
            return Ok(None);
        }
        let reply = &tokens[tokens.len().saturating_sub(generated)..];
        let grammar = std::mem::take(&mut self.message.grammar);
        Ok(grammars.matcher(&grammar, reply).await?.map(Guide::new))
    }

    /// The same prompt, for its KV alone.
    pub fn without_reply(self) -> Self {
        let v1::Job { attempt_id, holders, continuing, idle, .. } = self.message;
        let message = v1::Job { attempt_id, holders, continuing, idle, ..Default::default() };
        Self { message, ..self }
    }

    /// The body of `/v1/completions`. The connector reports its counts under `name`.
    pub fn request(&self, server: &Description, name: &str, salt: &str) -> Value {
        let Self { prompt, message } = self;
        let sampling = message.sampling.unwrap_or_default();
        let Scope { tenant, purge_epoch, global_blocks, writer, .. } = &prompt.scope;
        let grammar =
            Some(message.grammar.replace(NEWER_OPTION, "")).filter(|grammar| !grammar.is_empty());
        json!({
            "request_id": name,
            "prompt": prompt.tokens,
            "cache_salt": salt,
            "kv_transfer_params": { "hearth": {
                "attempt": name,
                "tenant": tenant,
                "purge_epoch": purge_epoch,
                "global_blocks": global_blocks,
                "session": writer.session,
                "purge_stamp": writer.purge_stamp,
            }},
            "priority": if server.has_priorities { self.priority() } else { 0 },
            "max_tokens": message.max_tokens.max(1),
            "ignore_eos": true,
            "stop_token_ids": message.stop_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p.unwrap_or(1.0).max(LEAST_TOP_P),
            "top_k": sampling.top_k.min(i32::MAX as u32),
            "min_p": 0,
            "repetition_penalty": 1,
            "seed": sampling.seed().cast_signed(),
            "structured_outputs": grammar.map(|grammar| json!({ "grammar": grammar })),
            "logprobs": sampling.top_logprobs,
            "stream": true,
            "return_token_ids": true,
            "return_tokens_as_token_ids": true,
        })
    }

    /// Lower goes first, and is preempted last. vLLM ages no priority, so later turns get none over
    /// new sessions, which would starve.
    fn priority(&self) -> u8 {
        self.message.idle.into()
    }
}
