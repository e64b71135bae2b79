//! What OpenAI's two dialects, `chat` and `responses`, have in common.

pub mod caching;
pub mod history;
pub mod logprobs;
pub mod settings;
pub mod tools;

use std::time::UNIX_EPOCH;

use axum::http::StatusCode;

use super::{error::ApiError, models};
use crate::{Gateway, error::Error};

pub fn check_model(gateway: &Gateway, model: Option<&str>) -> Result<(), ApiError> {
    match model {
        Some(model) if model != &*gateway.model => Err(models::not_found(gateway)),
        _ => Ok(()),
    }
}

/// Some clients know an overflow by its code, some by Anthropic's words and some by OpenAI's.
pub fn refusal(error: Error) -> ApiError {
    match error {
        Error::Overflow { window_tokens, .. } => ApiError::new(
            StatusCode::BAD_REQUEST,
            "context_length_exceeded",
            format!("{error}. This model's maximum context length is {window_tokens} tokens."),
        ),
        other => other.into(),
    }
}

pub fn unix_time_s() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Refuses the first field that is in use, of those that Hearth does not implement.
pub fn refuse_unsupported(fields: &[(&str, bool)]) -> Result<(), Error> {
    match fields.iter().find(|(_, is_used)| *is_used) {
        Some((name, _)) => Err(Error::Invalid(format!(
            "`{name}` is not supported: leave it out, or at its default"
        ))),
        None => Ok(()),
    }
}
