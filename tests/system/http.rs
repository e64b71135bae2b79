//! A client of the HTTP port.

use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::{
    grpc::SYSTEM_PROMPT,
    server::{MODEL, PATIENCE, Server},
};

pub fn request(server: &Server, method: Method, path: &str) -> RequestBuilder {
    let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
    client.request(method, format!("http://{}{path}", server.http))
}

pub async fn get(server: &Server, path: &str) -> Response {
    request(server, Method::GET, path).send().await.unwrap()
}

/// A short greedy completion of one user message, with `fields` added or replacing those.
pub fn completion(server: &Server, text: &str, fields: Value) -> RequestBuilder {
    let mut body = json!({
        "model": MODEL,
        "messages": [
            { "role": "system", "content": SYSTEM_PROMPT },
            { "role": "user", "content": text },
        ],
        "temperature": 0,
        "max_tokens": 12,
    });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request(server, Method::POST, "/v1/chat/completions").json(&body)
}

/// The body of a response that must have `status`.
pub async fn body_of(request: RequestBuilder, status: u16) -> Value {
    let response = request.send().await.unwrap();
    let actual = response.status();
    let body = response.json().await.unwrap();
    assert_eq!(actual, status, "{body}");
    body
}

/// The chunks of a stream that must end properly.
pub async fn chunks_of(request: RequestBuilder) -> Vec<Value> {
    let response = request.send().await.unwrap();
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let text = response.text().await.unwrap();
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    events
        .map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
        .collect()
}

/// The value of one series on `/metrics`.
pub async fn metric(server: &Server, series: &str) -> u64 {
    let text = get(server, "/metrics").await.text().await.unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

/// The sum of the series that begin with `prefix`.
pub async fn total(server: &Server, prefix: &str) -> u64 {
    let text = get(server, "/metrics").await.text().await.unwrap();
    let series = text.lines().filter(|line| line.starts_with(prefix));
    series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap() as u64).sum()
}
