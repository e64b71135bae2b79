//! vLLM's HTTP port. Its failures are split by what the caller does: wait, give up or reject.

use std::{io, time::Duration};

use futures::{Stream, TryStreamExt, future};
use hearth_kvstore::Token;
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};
use tonic::Status;

use super::description::{Answer, Description};

/// A server that takes longer over `/health` is stuck.
const HEALTH_PATIENCE: Duration = Duration::from_secs(10);
/// Its first request may compile kernels.
const PROBE_PATIENCE: Duration = Duration::from_secs(300);
/// A stream's first line repeats the prompt's token ids.
const MOST_LINE_BYTES: usize = 64 << 20;
const QUOTED_CHARACTERS: usize = 500;

#[derive(Clone)]
pub struct Api {
    client: Client,
    url: Url,
}

pub enum ProbeError {
    /// It may be starting.
    Absent(String),
    Unfit(String),
}

/// A text, and the tokens that the gateway makes of it.
#[derive(Clone)]
pub struct Sample {
    pub text: &'static str,
    pub tokens: Vec<Token>,
}

#[derive(Deserialize)]
struct Probed {
    choices: [Echo; 1],
    #[serde(default)]
    kv_transfer_params: Value,
}

#[derive(Deserialize)]
struct Echo {
    prompt_token_ids: Vec<Token>,
}

impl Api {
    pub fn new(url: Url) -> reqwest::Result<Self> {
        // vLLM closes a connection that has been idle for five seconds.
        let client = Client::builder().no_proxy().pool_idle_timeout(Duration::from_secs(2));
        Ok(Self { client: client.build()?, url })
    }

    pub async fn health(&self) -> Result<(), Status> {
        send(self.client.get(self.at("health")).timeout(HEALTH_PATIENCE)).await.map(drop)
    }

    /// Asks for one token, because a connector can speak only at the end of a request.
    pub async fn describe(&self, sample: &Sample) -> Result<Description, ProbeError> {
        let body = json!({
            "prompt": sample.text,
            "add_special_tokens": false,
            "max_tokens": 1,
            "temperature": 0,
            "return_token_ids": true,
            "kv_transfer_params": { "hearth": { "describe": true } },
        });
        let response = send(self.post(&body).timeout(PROBE_PATIENCE)).await;
        let response = response.map_err(|status| match status.code() {
            tonic::Code::Unavailable => ProbeError::Absent(status.message().into()),
            _ => ProbeError::Unfit(status.message().into()),
        })?;
        let body = response.bytes().await.map_err(|error| ProbeError::Absent(error.to_string()))?;
        read_description(&body, sample).map_err(ProbeError::Unfit)
    }

    /// The data of each server-sent event. Dropping the stream aborts the request.
    pub async fn stream(
        &self,
        body: &Value,
    ) -> Result<impl Stream<Item = Result<String, Status>> + use<>, Status> {
        let bytes = send(self.post(body)).await?.bytes_stream().map_err(io::Error::other);
        let codec = LinesCodec::new_with_max_length(MOST_LINE_BYTES);
        let lines = FramedRead::new(StreamReader::new(bytes), codec)
            .map_err(|error| Status::unavailable(format!("vLLM's stream broke: {error}")));
        Ok(lines.try_filter_map(|line| future::ok(line.strip_prefix("data: ").map(str::to_owned))))
    }

    fn post(&self, body: &Value) -> RequestBuilder {
        self.client.post(self.at("v1/completions")).json(body)
    }

    fn at(&self, path: &str) -> String {
        format!("{}/{path}", self.url.as_str().trim_end_matches('/'))
    }
}

fn read_description(body: &[u8], sample: &Sample) -> Result<Description, String> {
    let Probed { choices: [echo], kv_transfer_params } = serde_json::from_slice(body)
        .map_err(|error| format!("it does not answer as vLLM does: {error}"))?;
    if echo.prompt_token_ids != sample.tokens {
        return Err("its tokenizer is not that of --model".into());
    }
    let answer = kv_transfer_params.get("hearth").ok_or(
        "it runs without hearthkv.vllm.HearthConnector: name that in its --kv-transfer-config",
    )?;
    let answer = Answer::deserialize(answer)
        .map_err(|error| format!("its hearthkv is of another version than this worker: {error}"))?;
    answer.check()
}

async fn send(request: RequestBuilder) -> Result<Response, Status> {
    let unreachable = |error| Status::unavailable(format!("cannot reach vLLM: {error}"));
    let response = request.send().await.map_err(unreachable)?;
    let code = response.status();
    if code.is_success() {
        return Ok(response);
    }
    Err(failure(code, &response.json().await.unwrap_or_default()))
}

/// From an HTTP status and vLLM's `{"error": {"message": ..}}`.
pub fn failure(code: StatusCode, body: &Value) -> Status {
    let cause = body["error"]["message"].as_str().unwrap_or("no cause given");
    let message = format!("vLLM answered {code}: {cause:.QUOTED_CHARACTERS$}");
    match code {
        StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => {
            Status::invalid_argument(message)
        }
        StatusCode::TOO_MANY_REQUESTS => Status::resource_exhausted(message),
        _ if code.is_server_error() => Status::unavailable(message),
        _ => Status::failed_precondition(message),
    }
}
