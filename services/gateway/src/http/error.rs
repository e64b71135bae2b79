//! Errors in each vendor's shape, with the statuses, words and headers that its clients act on.
//!
//! A handler only says what went wrong. [`finish`] knows who asked, and writes the response.

use std::time::Duration;

use axum::{
    Json,
    extract::Request,
    http::{
        HeaderValue, StatusCode,
        header::{RETRY_AFTER, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::error::{Error, RETRY_AFTER_MS};

/// Anthropic's status for a server that is too busy. Its 429 blames the caller's quota.
const OVERLOADED: u16 = 529;
const OVER_RATE: &str = "rate_limit_exceeded";
/// The one code that Anthropic's clients are given. They answer it with their whole history.
pub const THREAD_NOT_FOUND: &str = "thread_not_found";
const OVERFLOW: &str = "context_length_exceeded";
/// Anthropic's clients know an overflow by these words alone.
const OVERFLOW_WORDS: &str = "prompt is too long";

#[derive(Clone)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    retry_after: Option<Duration>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), retry_after: None }
    }

    /// The body of a response, or the last event of a stream that has already begun.
    pub fn openai_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({
            "error": { "message": self.message, "type": kind, "param": null, "code": self.code },
        })
    }

    /// The error's body in Anthropic's form.
    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::CONFLICT => "conflict_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS if self.code == OVER_RATE => "rate_limit_error",
            StatusCode::TOO_MANY_REQUESTS => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({ "type": kind, "message": self.message });
        match self.code {
            OVERFLOW if !self.message.starts_with(OVERFLOW_WORDS) => {
                error["message"] = format!("{OVERFLOW_WORDS}: {}", self.message).into();
            }
            THREAD_NOT_FOUND => error["details"] = json!({ "error_code": self.code }),
            _ => {}
        }
        json!({ "type": "error", "error": error })
    }

    fn write(self, response: &mut Response, is_anthropic: bool, request_id: &str) {
        let mut body = if is_anthropic { self.anthropic_body() } else { self.openai_body() };
        let mut status = self.status;
        if is_anthropic {
            body["request_id"] = request_id.into();
            if status == StatusCode::TOO_MANY_REQUESTS && self.code != OVER_RATE {
                status = StatusCode::from_u16(OVERLOADED).unwrap_or(status);
            }
        }
        *response = (status, Json(body)).into_response();

        let headers = response.headers_mut();
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        // Both SDKs would otherwise repeat a request that got a 500.
        let should_retry = if self.retry_after.is_some() { "true" } else { "false" };
        headers.insert("x-should-retry", HeaderValue::from_static(should_retry));
        if let Some(wait) = self.retry_after {
            let milliseconds = wait.as_millis() as u64;
            headers.insert(RETRY_AFTER, milliseconds.div_ceil(1000).into());
            headers.insert(RETRY_AFTER_MS, milliseconds.into());
        }
        if status.is_server_error() && self.retry_after.is_none() {
            tracing::error!(request_id, cause = ?self.message, "a request failed");
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Unauthenticated => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Error::NotOperator => (StatusCode::FORBIDDEN, "permission_denied"),
            Error::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Error::Overflow { .. } | Error::TooLong(_) => {
                (StatusCode::BAD_REQUEST, "context_length_exceeded")
            }
            Error::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            Error::AlreadyExists(_) | Error::Closed | Error::Busy(_) => {
                (StatusCode::CONFLICT, "conflict")
            }
            Error::OverRate(_) => (StatusCode::TOO_MANY_REQUESTS, OVER_RATE),
            Error::Exhausted(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Error::Damaged(_) | Error::Internal(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "internal_error")
            }
        };
        Self { retry_after: error.retry_after(), ..Self::new(status, code, error.message()) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}

/// Gives every response an id, and every error its body.
pub async fn finish(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_anthropic = path.starts_with("/v1/messages")
        || request.headers().contains_key("anthropic-version")
            && !["/v1/chat", "/v1/responses"].iter().any(|openai| path.starts_with(openai));
    let request_id = format!("req_{:032x}", rand::random::<u128>());

    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        error.write(&mut response, is_anthropic, &request_id);
    }
    if let Ok(request_id) = HeaderValue::try_from(request_id) {
        response.headers_mut().insert("request-id", request_id.clone());
        response.headers_mut().insert("x-request-id", request_id);
    }
    response
}
