//! A request's key and body, and the one way in which a body is read as JSON.
//!
//! No byte of a body is read before its key is checked, and a body that is fine is parsed once.

use std::time::{Duration, Instant};

use axum::{
    body::{Bytes, HttpBody},
    extract::{FromRequest, Request},
    http::{HeaderMap, StatusCode, header::CONTENT_ENCODING},
};
use serde::de::DeserializeOwned;

use super::error::ApiError;
use crate::{
    Gateway,
    auth::TenantName,
    blocking,
    error::Error,
    intake::discard,
    turn::limits::{MAX_VALUES, count_values},
};

/// Room for a prompt of a million tokens, several times over.
pub const MAX_BODY_BYTES: usize = 32 << 20;
/// JSON is read about this many times as fast as text is tokenized.
const PARSED_PER_TOKENIZED: usize = 24;
/// A body that stalls would otherwise keep its memory for as long as its connection lives.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(120);
const TOO_DEEP: &str = "arrays and objects are nested too deep";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A request with a body, from a known tenant.
pub struct Call {
    pub tenant: TenantName,
    pub received: Instant,
    pub headers: HeaderMap,
    body: Bytes,
}

impl FromRequest<Gateway> for Call {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, gateway: &Gateway) -> Result<Self, ApiError> {
        let headers = std::mem::take(request.headers_mut());
        let tenant = TenantName::authenticate(&gateway.tenants, &headers)?;
        if let Err(refusal) = gateway.admit(&tenant) {
            discard(request.into_body());
            return Err(refusal.into());
        }
        if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Error::Invalid("a compressed body is not supported".to_owned()).into());
        }
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            discard(request.into_body());
            return Err(too_large());
        }
        let body = tokio::time::timeout(ARRIVAL_LIMIT, Bytes::from_request(request, gateway));
        let body =
            body.await.map_err(|_| too_slow())?.map_err(|rejection| match rejection.status() {
                StatusCode::PAYLOAD_TOO_LARGE => too_large(),
                _ => Error::Invalid(rejection.body_text()).into(),
            })?;
        Ok(Self { tenant, received: Instant::now(), headers, body })
    }
}

impl Call {
    /// Hands the body to `parse`, and frees it.
    pub async fn parse<T: Send + 'static>(
        &mut self,
        parse: impl FnOnce(&[u8]) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let body = std::mem::take(&mut self.body);
        blocking::compute_if_large(body.len() / PARSED_PER_TOKENIZED, false, move || parse(&body))
            .await
    }
}

fn too_large() -> ApiError {
    let message = format!("the body is over {} MiB", MAX_BODY_BYTES >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

fn too_slow() -> ApiError {
    let message = format!("the body did not arrive within {} s", ARRIVAL_LIMIT.as_secs());
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
}

pub fn read_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let json = json.strip_prefix(BYTE_ORDER_MARK).unwrap_or(json);
    if json.len() > 2 * MAX_VALUES && count_values(json) > MAX_VALUES {
        return Err(Error::Invalid(format!("the body has more than {MAX_VALUES} JSON values")));
    }
    serde_json::from_slice(json).or_else(|_| read_with_care(&mend_surrogates(json)))
}

/// Tracks the path to each field, which costs an allocation for each.
fn read_with_care<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let invalid = |cause: String| Error::Invalid(format!("the request is not valid: {cause}"));
    let mut reader = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let cause = error.inner().to_string().replace("recursion limit exceeded", TOO_DEEP);
        invalid(match error.path().iter().next() {
            Some(_) => format!("{:.160}: {cause:.320}", error.path().to_string()),
            None => format!("{cause:.320}"),
        })
    })?;
    reader.end().map_err(|error| invalid(error.to_string()))?;
    Ok(value)
}

/// Writes U+FFFD for each half of a surrogate pair that stands alone. JavaScript agents send these
/// when they cut a tool's output within an emoji, and would then be refused on every later turn.
fn mend_surrogates(json: &[u8]) -> Vec<u8> {
    const ESCAPE_BYTES: usize = 6;
    let unit_at = |at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (json.to_vec(), 0);
    while let Some(skipped) = json.iter().skip(at).position(|&byte| byte == b'\\') {
        at += skipped;
        at += match (unit_at(at), unit_at(at + ESCAPE_BYTES)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => 2 * ESCAPE_BYTES,
            (Some(0xD800..0xE000), _) => {
                mended[at..at + ESCAPE_BYTES].copy_from_slice(b"\\ufffd");
                ESCAPE_BYTES
            }
            _ => 2,
        };
    }
    mended
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn refusal(json: &str) -> String {
        read_json::<Value>(json.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn half_an_emoji_is_replaced_and_nothing_else_is() {
        let json = br#"["\ud83d", "\ude00\ud83d\ude00\ud83d\n", "\\ud83d"]"#;
        let read: Vec<String> = read_json(json).unwrap();
        assert_eq!(read, ["\u{fffd}", "\u{fffd}\u{1f600}\u{fffd}\n", "\\ud83d"]);
        assert!(refusal("\"\\").contains("EOF"));
    }

    #[test]
    fn deep_and_crowded_bodies_are_refused_briefly() {
        let deep = refusal(&"[".repeat(1 << 20));
        assert!(deep.contains(TOO_DEEP) && deep.len() < 400, "{deep}");
        assert!(refusal(&format!("[{}0]", "0,".repeat(MAX_VALUES))).contains("JSON values"));
        let commas = format!(r#""\"{}""#, ",".repeat(2 * MAX_VALUES));
        assert!(read_json::<String>(commas.as_bytes()).is_ok());
    }
}
