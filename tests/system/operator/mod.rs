//! The operator's commands, run as an operator would on simulated workers.

mod purge;
mod reports;
mod steering;
mod stores;

use std::fs;

use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    grpc::STORY,
    http::{body_of, completion},
    server::{Server, Site, hearth, output_of},
};

/// A name that is hard on labels and on columns.
const ODD: &str = "日本 \"x\"\\";

/// Tenants `red` and [`ODD`], whose keys are `red-key` and `odd-key`. `more` is for `red`.
fn write_config(site: &Site, more: &str) -> String {
    let text = format!(
        "operator_keys = ['operator-key']\n\
         [[tenant]]\nname = '{ODD}'\napi_keys = ['odd-key']\n\
         [[tenant]]\nname = 'red'\napi_keys = ['red-key']\n{more}"
    );
    fs::write(site.path("config.toml"), text).unwrap();
    site.path("config.toml").to_str().unwrap().to_owned()
}

fn command(gateway: &Server, arguments: &[&str]) -> Command {
    let mut command = hearth(arguments);
    command.envs([("HEARTH_ENDPOINT", &*gateway.grpc), ("HEARTH_OPERATOR_KEY", "operator-key")]);
    command
}

async fn ask(gateway: &Server, arguments: &[&str]) -> Value {
    let mut command = command(gateway, arguments);
    command.arg("--json");
    serde_json::from_str(&output_of(command, "").await).unwrap()
}

/// The row of `rows` whose `field` is `name`.
fn row<'a>(rows: &'a Value, field: &str, name: &str) -> &'a Value {
    let found = rows.as_array().unwrap().iter().find(|row| row[field] == name);
    found.unwrap_or_else(|| panic!("no {name} in {rows}"))
}

/// One figure of a tenant's on one tier.
async fn held(gateway: &Server, tenant: &str, tier: &str, figure: &str) -> u64 {
    let pool = ask(gateway, &["pool"]).await;
    row(&row(&pool["tenants"], "tenant", tenant)["tiers"], "tier", tier)[figure].as_u64().unwrap()
}

/// About 14 blocks, which share none with another topic's.
fn essay(topic: &str) -> String {
    format!("{topic}: {}", STORY.repeat(45))
}

/// Sends the essay in a named HTTP session, and returns how many whole blocks of it hit.
async fn hits(gateway: &Server, key: &str, session: &str, topic: &str) -> u64 {
    let request = completion(gateway, &essay(topic), json!({ "max_tokens": 1 }));
    let reply = body_of(request.bearer_auth(key).header("x-session-id", session), 200).await;
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() / 32
}
