//! Checked conversions between the wire's jobs and events and the engine's.

use std::sync::Arc;

use hearth_engine::{Engine, Finish, Refusal, Request, Sampled, Sampling, Usage};
use hearth_kvstore::Tier;
use hearth_proto::v1;
use tonic::Status;

use crate::{prefill::Prefiller, prompt::Prompt};

/// A job that this worker's engine can take.
pub struct Job {
    pub attempt_id: String,
    pub request: Request,
    pub holders: Vec<v1::Holder>,
}

impl Job {
    /// Refuses what the engine would, and block ids that are not the ones that it derives.
    pub async fn check(local: &Prefiller, job: &v1::Job) -> Result<Self, Status> {
        let Prefiller { engine, grammars, passages, .. } = local;
        let sent =
            job.prompt.as_ref().ok_or_else(|| Status::invalid_argument("the job has no prompt"))?;
        let prompt = Prompt::read(passages, engine.key_root(), sent)?;
        let reply_start = prompt.tokens.len().checked_sub(job.generated_tokens as usize);
        let reply_start = reply_start
            .ok_or_else(|| Status::invalid_argument("the job's reply is longer than its prompt"))?;
        let mut request = Request {
            prompt: prompt.tokens,
            scope: prompt.scope,
            ids: prompt.ids,
            sampling: sampling(job.sampling.unwrap_or_default())?,
            max_tokens: job.max_tokens as usize,
            stop_tokens: job.stop_tokens.clone(),
            continuing: job.continuing,
            idle: job.idle,
            splice: job.splice.as_ref().map(v1::Splice::read).transpose()?,
            generated_tokens: job.generated_tokens as usize,
            grammar: None,
        };
        engine.check(&request).map_err(refused)?;
        request.grammar = grammars.matcher(&job.grammar, &request.prompt[reply_start..]).await?;
        let (attempt_id, holders) = (job.attempt_id.clone(), job.holders.clone());
        Ok(Self { attempt_id, request, holders })
    }

    /// A copy of its prompt, for transfers that run beside the engine.
    pub fn prompt(&self, engine: &Engine) -> Arc<Prompt> {
        let Request { prompt, scope, ids, .. } = &self.request;
        let (root, scope) = (engine.key_root(), scope.clone());
        Arc::new(Prompt { root, scope, tokens: prompt.clone(), ids: Arc::clone(ids) })
    }
}

fn sampling(sampling: v1::Sampling) -> Result<Sampling, Status> {
    sampling.check().map_err(Status::invalid_argument)?;
    Ok(Sampling {
        temperature: sampling.temperature,
        top_p: sampling.top_p.unwrap_or(1.0),
        top_k: sampling.top_k as usize,
        seed: sampling.seed(),
        top_logprobs: sampling.top_logprobs.map(|count| count as usize),
    })
}

pub fn refused(refusal: Refusal) -> Status {
    let message = refusal.to_string();
    match refusal {
        Refusal::Invalid(_) => Status::invalid_argument(message),
        Refusal::TooLong { .. } => Status::out_of_range(message),
        Refusal::Busy => Status::resource_exhausted(message),
    }
}

pub fn dead_end(cause: &str) -> Status {
    // llguidance gives only its own name for this.
    let cause = cause.replace("NoExtensionBias", "no value fits it, or it refers only to itself");
    Status::invalid_argument(format!("the reply cannot be held to its schema: {cause}"))
}

/// The error for an engine's events that end before their last one.
pub fn engine_failed() -> Status {
    Status::internal("the engine failed; the worker's log has the cause")
}

/// The engine finds fetched blocks in DRAM. Up to `peer_tokens` of its hits there are put down to
/// peers.
pub fn usage(usage: Usage, peer_tokens: usize) -> v1::PromptUsage {
    let cached_tokens = usage.cached_tokens.values().sum::<usize>() as u32;
    let mut local = usage.cached_tokens;
    let in_dram = local.entry(Tier::Dram).or_default();
    let peer_tokens = peer_tokens.min(*in_dram);
    *in_dram -= peer_tokens;
    let by_tier = (local.into_iter().map(|(tier, tokens)| (tier.into(), tokens)))
        .chain([(v1::Tier::Peer, peer_tokens)])
        .filter(|(_, tokens)| *tokens > 0)
        .map(|(tier, tokens)| v1::TierTokens { tier: tier.into(), tokens: tokens as u32 });
    let prompt_tokens = usage.prompt_tokens as u32;
    let cached_by_tier = by_tier.collect();
    let carried_tokens = usage.carried_tokens as u32;
    v1::PromptUsage {
        prompt_tokens,
        cached_tokens,
        cached_by_tier,
        carried_tokens,
        ..Default::default()
    }
}

pub fn token(sampled: Sampled) -> v1::SampledToken {
    let top = sampled.top.into_iter().map(|(token, logprob)| v1::ScoredToken { token, logprob });
    v1::SampledToken { token: sampled.token, logprob: sampled.logprob, top: top.collect() }
}

pub fn finish(finish: Finish) -> v1::FinishReason {
    match finish {
        Finish::Stop => v1::FinishReason::Stop,
        Finish::Length => v1::FinishReason::Length,
    }
}
