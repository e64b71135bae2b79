//! OpenAI's `prompt_cache_*` fields in the terms of the cache contract, and back.
//!
//! Its TTLs are minimums, of 30 minutes or more. Each gets the longest lease that there is.

use axum::http::HeaderMap;
use hearth_context::Place;
use hearth_proto::v1::{self, MissCause};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    http::hints,
    turn::{Breakpoint, Caching, Diagnosis, ResponseId, SessionName, Ttl},
};

/// OpenAI writes the latest that fit, where Anthropic would refuse the request.
const WRITTEN_BREAKPOINTS: usize = 4;

#[derive(Default)]
pub struct CacheRequest {
    pub key: Option<String>,
    pub options: Option<CacheOptions>,
    pub retention: Option<Retention>,
}

#[derive(Deserialize)]
pub struct CacheOptions {
    mode: Option<Mode>,
    comparison_response_id: Option<String>,
    pub prewarm: Option<bool>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Implicit,
    Explicit,
}

#[derive(Deserialize)]
pub enum Retention {
    #[serde(rename = "in_memory", alias = "in-memory")]
    InMemory,
    #[serde(rename = "24h")]
    Day,
}

impl CacheRequest {
    pub fn resolve(self, marked: &[Place], headers: &HeaderMap) -> Caching {
        let automatic = match (&self.options, self.retention) {
            (Some(options), _) if options.mode == Some(Mode::Explicit) => None,
            (Some(_), _) | (None, Some(Retention::Day)) => Some(Ttl::OneHour),
            (None, _) if !marked.is_empty() => Some(Ttl::OneHour),
            (None, retention) => retention.map(|_| Ttl::FiveMinutes),
        };
        let room = WRITTEN_BREAKPOINTS - usize::from(automatic.is_some());
        let latest = marked[marked.len().saturating_sub(room)..].iter();
        let compared = self.options.and_then(|options| options.comparison_response_id);
        let key = self.key.filter(|key| hints::is_fit(key)).map(SessionName::Hint);
        let hinted = hints::caching(headers);
        Caching {
            breakpoints: latest.map(|&after| Breakpoint::new(after, Ttl::OneHour)).collect(),
            automatic,
            // A header names one session, and a key may name many.
            session: hinted.session.or(key),
            diagnose: compared.is_some(),
            compare_with: compared.as_deref().map(ResponseId::parse),
            ..hinted
        }
    }
}

/// Unlike Anthropic's, these counts are parts of the prompt's total.
pub fn usage_details(usage: &v1::PromptUsage) -> Value {
    let tiers = usage.cached_by_tier.iter().map(|read| (read.tier().name(), read.tokens));
    json!({
        "cached_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.written_tokens(),
        "cached_by_tier": tiers.collect::<Value>(),
    })
}

/// The usage in the form of the Responses API.
pub fn response_usage(usage: &v1::PromptUsage, output_tokens: u32, thinking_tokens: u32) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": usage_details(usage),
        "output_tokens": output_tokens,
        "output_tokens_details": { "reasoning_tokens": thinking_tokens },
        "total_tokens": usage.prompt_tokens + output_tokens,
    })
}

/// OpenAI's reasons all blame the request. A miss that the server caused is `unavailable` to its
/// clients, and `cause` says what happened.
pub fn diagnostics(diagnosis: &Diagnosis) -> Option<Value> {
    let miss = match diagnosis {
        Diagnosis::None => return None,
        Diagnosis::NotFound => return Some(json!({ "type": "comparison_response_not_found" })),
        Diagnosis::Hit => return Some(json!({ "type": "cache_hit" })),
        Diagnosis::Miss(miss) => miss,
    };
    let reason = match miss.cause() {
        MissCause::Model => Some("model_changed"),
        MissCause::Tools => Some("tools_changed"),
        MissCause::Compaction => Some("context_compacted"),
        MissCause::Setting if miss.subject == "thinking" => Some("reasoning_effort_changed"),
        MissCause::System | MissCause::Message | MissCause::Setting => Some("input_changed"),
        _ => None,
    };
    let mut diagnostics = json!({
        "type": if reason.is_some() { "cache_miss" } else { "unavailable" },
        "cache_missed_tokens": miss.missed_tokens,
        "cause": miss.cause().name(),
        "subject": miss.subject,
        "explanation": miss.explanation,
        "advice": miss.advice,
    });
    if let Some(reason) = reason {
        diagnostics["reason"] = reason.into();
    }
    Some(diagnostics)
}
