//! `hearth pin`: a lease on a session's latest prompt.

use std::time::Duration;

use hearth_proto::v1::{PinSessionRequest, PinSessionResponse};
use serde_json::json;

use super::{connect, print, units};
use crate::client::{Server, explain};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// A gRPC session's id, the value of an HTTP session header, or the id of a response
    session: String,
    /// Whose it is, if there are several tenants
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// How long, up to 24h
    #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = units::parse_time)]
    time: Duration,
    /// End the prompt's pins and TTLs instead
    #[arg(long, conflicts_with = "time")]
    release: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let seconds = if args.release { 0 } else { args.time.as_secs_f64().ceil() as u32 };
    let tenant = args.tenant.unwrap_or_default();
    let request = PinSessionRequest { tenant, session: args.session, seconds };
    let pinned = connect(&args.server).await?.pin_session(request).await.map_err(explain)?;
    let PinSessionResponse { address, tokens, bytes } = pinned.into_inner();
    let what = format!("{tokens} tokens ({}) on {address}", units::bytes(bytes));
    let text = match seconds {
        0 => format!("Released {what}.\n"),
        _ => format!("Pinned {what} for {}.\n", units::time(seconds.into())),
    };
    let json = json!({ "node": address, "tokens": tokens, "bytes": bytes, "seconds": seconds });
    print(args.json, &json, &text)
}
