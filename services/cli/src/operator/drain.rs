//! `hearth drain`: takes a worker out of service, and waits until it has handed on its sessions.

use hearth_proto::v1::DrainWorkerRequest;
use serde_json::json;

use super::{connect, print};
use crate::client::{Server, explain};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// Its address as `hearth status` shows it, or its host or first DNS label
    worker: String,
    /// Also if no other worker decodes its model
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let request = DrainWorkerRequest { worker: args.worker, force: args.force };
    let drained = connect(&args.server).await?.drain_worker(request).await.map_err(explain)?;
    let address = drained.into_inner().address;
    let text = format!("{address} has drained. It takes no turns until it is restarted.\n");
    print(args.json, &json!({ "drained": address }), &text)
}
