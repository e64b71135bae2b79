//! One event of vLLM's completion stream, as tokens.

use std::collections::HashMap;

use hearth_kvstore::Token;
use hearth_proto::v1::{FinishReason, SampledToken, ScoredToken};
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;

use super::api;

/// What the engine produced since the last event.
#[derive(Debug, Default, PartialEq)]
pub struct Chunk {
    pub tokens: Vec<SampledToken>,
    pub finish: Option<FinishReason>,
}

#[derive(Deserialize)]
struct Wire {
    #[serde(default)]
    choices: Vec<Choice>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Vec<Token>,
    logprobs: Option<Logprobs>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Logprobs {
    token_logprobs: Vec<Option<f32>>,
    /// The likeliest tokens, keyed by `token_id:N`. The sampled token is there even if it is not
    /// among them.
    top_logprobs: Vec<Option<HashMap<String, f32>>>,
}

impl Chunk {
    /// Keeps `alternatives` of the likeliest tokens at each position.
    pub fn read(data: &str, alternatives: usize) -> Result<Self, Status> {
        let Wire { choices, error } = serde_json::from_str(data).map_err(|error| {
            Status::unavailable(format!("vLLM's stream ended early or is unreadable: {error}"))
        })?;
        if let Some(error) = error {
            let code = StatusCode::from_bytes(error["code"].to_string().as_bytes());
            let code = code.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
            return Err(api::failure(code, &serde_json::json!({ "error": error })));
        }
        let Some(choice) = choices.into_iter().next() else { return Ok(Self::default()) };
        let finish = match choice.finish_reason.as_deref() {
            None => None,
            Some("stop") => Some(FinishReason::Stop),
            Some("length") => Some(FinishReason::Length),
            Some(other) => {
                return Err(Status::unavailable(format!("vLLM ended the reply with {other:.40}")));
            }
        };
        let scores = choice.logprobs.unwrap_or_default();
        let tokens = choice.token_ids.into_iter().enumerate().map(|(index, token)| SampledToken {
            token,
            logprob: scores.token_logprobs.get(index).copied().flatten(),
            top: scores.likeliest(index, alternatives),
        });
        Ok(Self { tokens: tokens.collect(), finish })
    }
}

impl Logprobs {
    fn likeliest(&self, index: usize, count: usize) -> Vec<ScoredToken> {
        let scores = self.top_logprobs.get(index).into_iter().flatten().flatten();
        let scored = scores.filter_map(|(name, &logprob)| {
            Some(ScoredToken { token: name.strip_prefix("token_id:")?.parse().ok()?, logprob })
        });
        let mut top: Vec<_> = scored.collect();
        top.sort_by(|one, other| {
            other.logprob.total_cmp(&one.logprob).then(one.token.cmp(&other.token))
        });
        top.truncate(count);
        top
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[test]
    fn an_unlikely_sample_is_not_among_its_alternatives() {
        let data = r#"{"choices": [{"token_ids": [9], "finish_reason": "length", "logprobs": {
            "token_logprobs": [-7.0],
            "top_logprobs": [{"token_id:9": -7.0, "token_id:4": -2.0, "token_id:5": -0.5}]}}]}"#;
        let top = [(5, -0.5), (4, -2.0)].map(|(token, logprob)| ScoredToken { token, logprob });
        let tokens = vec![SampledToken { token: 9, logprob: Some(-7.0), top: top.into() }];
        let finish = Some(FinishReason::Length);
        assert_eq!(Chunk::read(data, 2).unwrap(), Chunk { tokens, finish });
    }

    #[test]
    fn only_a_fault_of_the_request_is_not_tried_elsewhere() {
        for (data, code) in [
            (r#"{"error": {"message": "bad", "code": 400}}"#, Code::InvalidArgument),
            (r#"{"error": {"message": "dead", "code": 500}}"#, Code::Unavailable),
            (r#"{"choices": [{"token_ids": [], "finish_reason": "abort"}]}"#, Code::Unavailable),
            ("[DONE]", Code::Unavailable),
        ] {
            assert_eq!(Chunk::read(data, 0).unwrap_err().code(), code, "{data}");
        }
    }
}
