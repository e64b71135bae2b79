//! The operator's commands, which watch and steer a running cluster through any of its gateways.

mod drain;
mod evictions;
mod pin;
mod pool;
mod purge;
mod retire;
mod sessions;
mod status;
mod top;
mod units;

use std::time::Duration;

use anyhow::ensure;
use hearth_proto::v1::{self, admin_service_client::AdminServiceClient};
use serde_json::{Value, json};

pub use self::units::parse_time;
use crate::client::{Connection, Server, explain};
use crate::output;
use crate::table::one_line;

type Admin = AdminServiceClient<Connection>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the members, and whether a turn would be served
    Status(ReportOptions),
    /// Show capacity, use, pins and hit rate by tier, node and tenant
    Pool(pool::Args),
    /// Show what has left each tier, why, at what age, and how much was wanted again
    Evictions(ReportOptions),
    /// List the gRPC sessions
    Sessions(sessions::Args),
    /// Watch the pool live
    Top(top::Args),
    /// Take a worker or a gateway out of service, and hand its sessions to the others
    Drain(drain::Args),
    /// Keep a session's latest prompt in the pool for a time
    Pin(pin::Args),
    /// Remove all that a tenant or a session has stored, for good
    Purge(purge::Args),
}

/// What every report on the workers takes.
#[derive(clap::Args)]
#[group(skip)]
pub struct ReportOptions {
    #[command(flatten)]
    server: Server,
    /// How long to wait for each worker [default: 150ms, or more while most are slow]
    #[arg(long, env = "HEARTH_WAIT", value_name = "TIME", value_parser = units::parse_time)]
    wait: Option<Duration>,
    /// Print JSON, one object a line
    #[arg(long)]
    json: bool,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Status(options) => status::run(options).await,
        Command::Pool(args) => pool::run(args).await,
        Command::Evictions(options) => evictions::run(options).await,
        Command::Sessions(args) => sessions::run(args).await,
        Command::Top(args) => top::run(args).await,
        Command::Drain(args) => drain::run(args).await,
        Command::Pin(args) => pin::run(args).await,
        Command::Purge(args) => purge::run(args).await,
    }
}

impl ReportOptions {
    fn wait_ms(&self) -> u32 {
        self.wait.map_or(0, |wait| wait.as_millis().clamp(1, u32::MAX.into()) as u32)
    }

    /// Fails rather than pass off silence as an empty pool.
    async fn pool(&self) -> anyhow::Result<v1::GetPoolResponse> {
        let request = v1::GetPoolRequest { wait_ms: self.wait_ms() };
        let pool = connect(&self.server).await?.get_pool(request).await.map_err(explain)?;
        let pool = pool.into_inner();
        ensure!(
            !pool.tiers.is_empty() || pool.silent.is_empty(),
            "no worker replied{}",
            listing("", &pool.silent).trim_end()
        );
        Ok(pool)
    }
}

async fn connect(server: &Server) -> anyhow::Result<Admin> {
    Ok(Admin::new(server.connect().await?).max_decoding_message_size(usize::MAX))
}

fn print(as_json: bool, json: &Value, text: &str) -> anyhow::Result<()> {
    Ok(if as_json { output::print_json(json) } else { output::print(text) }?)
}

/// Nothing, if there are no `members`.
fn listing(title: &str, members: &[v1::Unanswered]) -> String {
    if members.is_empty() {
        return String::new();
    }
    let lines = members.iter().map(|v1::Unanswered { address, role, cause }| {
        format!("  {}\n", one_line(format!("{role} {address}").trim()) + ": " + &one_line(cause))
    });
    format!("{title}\n{}", lines.collect::<String>())
}

fn silent_text(pool: &v1::GetPoolResponse) -> String {
    listing("\nLeft out, as they did not reply:", &pool.silent)
}

fn unanswered_json(members: &[v1::Unanswered]) -> Value {
    let to_json = |member: &v1::Unanswered| json!({ "address": member.address, "role": member.role, "cause": member.cause });
    members.iter().map(to_json).collect()
}
