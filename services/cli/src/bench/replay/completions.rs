//! One timed, streaming Chat Completions request. Token counts are the server's own.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use futures::TryStreamExt;
use reqwest::Url;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::transcript::Message;

const TIMEOUT: Duration = Duration::from_secs(600);

/// How much of a refusal's body an error quotes.
const QUOTED_CHARS: usize = 300;

pub struct Client {
    http: reqwest::Client,
    url: Url,
    model: Option<String>,
    api_key: Option<String>,
    max_tokens: u32,
}

pub struct Measurement {
    pub first_token: Duration,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

/// `url` is the server's root, with or without `/v1`.
pub fn completions_url(mut url: Url) -> anyhow::Result<Url> {
    if !matches!(url.scheme(), "http" | "https") {
        bail!("--url must start with http:// or https://");
    }
    let root = url.path().trim_end_matches('/').trim_end_matches("/chat/completions");
    url.set_path(&format!("{}/v1/chat/completions", root.trim_end_matches("/v1")));
    Ok(url)
}

impl Client {
    pub fn new(
        url: Url,
        model: Option<String>,
        api_key: Option<String>,
        max_tokens: u32,
    ) -> anyhow::Result<Self> {
        let url = completions_url(url)?;
        // Each request connects anew and directly, so that every server is timed alike.
        let http = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0);
        Ok(Self { http: http.timeout(TIMEOUT).build()?, url, model, api_key, max_tokens })
    }

    pub async fn measure(&self, messages: &[Message]) -> anyhow::Result<Measurement> {
        let mut body = json!({
            "messages": messages,
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        if let Some(model) = &self.model {
            body["model"] = json!(model);
        }
        let mut request = self.http.post(self.url.clone()).json(&body);
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let started = Instant::now();
        let response = request.send().await.map_err(|error| {
            anyhow!(
                "cannot reach a server at {}: {}\n\
                 Start one with `hearth up`, or name another with --url.",
                self.url,
                anyhow::Error::new(error).root_cause(),
            )
        })?;
        let status = response.status();
        if !status.is_success() {
            bail!("the server answered {status}: {:.QUOTED_CHARS$}", response.text().await?);
        }
        read_stream(response, started).await
    }
}

pub async fn read_stream(
    response: reqwest::Response,
    started: Instant,
) -> anyhow::Result<Measurement> {
    let body = response.bytes_stream().map_err(std::io::Error::other);
    let mut lines = StreamReader::new(Box::pin(body)).lines();
    let mut first_token = None;
    let mut usage = Value::Null;
    while let Some(line) = lines.next_line().await.context("the stream broke")? {
        let data = line.strip_prefix("data:").map(str::trim);
        let Some(data) = data.filter(|data| data.starts_with('{')) else { continue };
        let mut chunk: Value = serde_json::from_str(data).context("the stream is not JSON")?;
        if !chunk["error"].is_null() {
            bail!("the server failed in mid-stream: {}", chunk["error"]);
        }
        if first_token.is_none() && holds_token(&chunk["choices"][0]) {
            first_token = Some(started.elapsed());
        }
        if chunk["usage"].is_object() {
            usage = chunk["usage"].take();
        }
    }
    let count = |name: &str| usage[name].as_u64().context("the stream ended without usage");
    Ok(Measurement {
        first_token: first_token.context("the stream ended without a token")?,
        prompt_tokens: count("prompt_tokens")?,
        cached_tokens: usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0),
        output_tokens: count("completion_tokens")?,
    })
}

/// Servers open with an empty delta before they have computed anything, and that does not count.
fn holds_token(choice: &Value) -> bool {
    let said = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
    said(&choice["delta"]["content"]) || said(&choice["finish_reason"])
}
