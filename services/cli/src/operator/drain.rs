//! `hearth drain`: takes a worker or a gateway out of service, and waits until it has handed on its
//! sessions.

use hearth_proto::v1::DrainWorkerRequest;
use serde_json::json;

use super::retire::{self, GatewayOptions};
use super::{connect, print};
use crate::client::{Server, explain};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// A worker's address as `hearth status` shows it, or its host or first DNS label
    #[arg(required_unless_present = "gateways", conflicts_with = "gateways")]
    worker: Option<String>,
    #[command(flatten)]
    gateways: GatewayOptions,
    /// Also if no other worker decodes its model
    #[arg(long, conflicts_with = "gateways")]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(choice) = args.gateways.choice() {
        return retire::run(&args.server, choice, args.json).await;
    }
    let request = DrainWorkerRequest { worker: args.worker.unwrap_or_default(), force: args.force };
    let drained = connect(&args.server).await?.drain_worker(request).await.map_err(explain)?;
    let address = drained.into_inner().address;
    let text = format!("{address} has drained. It takes no turns until it is restarted.\n");
    print(args.json, &json!({ "drained": address }), &text)
}
