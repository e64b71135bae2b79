//! `hearth drain --gateway`: moves a gateway's sessions to the others, before it goes for good.

use hearth_proto::v1::retire_gateways_request::Choice;
use hearth_proto::v1::retirement_service_client::RetirementServiceClient;
use hearth_proto::v1::{RetireGatewaysRequest, RetiredGateway};
use serde_json::json;

use super::print;
use crate::client::{Server, explain};

#[derive(clap::Args)]
#[group(id = "gateways", multiple = false)]
pub struct GatewayOptions {
    /// Move this gateway's sessions to the others: its address, host, pod name or id
    #[arg(long, value_name = "NAME")]
    gateway: Option<String>,
    /// Do so for every gateway whose pod name ends in -N or a higher number
    #[arg(long, value_name = "N")]
    keep_gateways: Option<u32>,
}

impl GatewayOptions {
    /// `None` if no gateway is meant.
    pub fn choice(&self) -> Option<Choice> {
        self.gateway.clone().map(Choice::Name).or(self.keep_gateways.map(Choice::Keep))
    }
}

pub async fn run(server: &Server, choice: Choice, json: bool) -> anyhow::Result<()> {
    let mut client = RetirementServiceClient::new(server.connect().await?);
    let request = RetireGatewaysRequest { choice: Some(choice) };
    let gateways = client.retire_gateways(request).await.map_err(explain)?.into_inner().gateways;
    let (mut rows, mut text) = (Vec::new(), String::new());
    for RetiredGateway { id, address, moved_sessions } in gateways {
        text += &format!("{address} can be stopped. Sessions moved: {moved_sessions}\n");
        rows.push(json!({ "id": id, "address": address, "moved_sessions": moved_sessions }));
    }
    let text = if rows.is_empty() { "No gateway has to leave.\n" } else { &text };
    print(json, &json!({ "gateways": rows }), text)
}
