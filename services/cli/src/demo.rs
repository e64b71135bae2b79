//! `hearth demo`: a short agent session, over gRPC, on a server that collides with nothing and leaves
//! nothing behind.

use std::net::SocketAddr;

use anyhow::Context;
use hearth_proto::v1::Role;

use crate::client::{ReplyOptions, Server, Session};
use crate::config_file::Credentials;
use crate::roles::{Running, up};
use crate::{model, output};

const SYSTEM_PROMPT: &str = "\
You are an on-call agent for a small web shop. You find the cause of an alert and propose a fix.

The shop runs on one host, with three services:
- web serves the pages, and writes its log to /var/log/shop/web.log.
- orders takes payments, and keeps its database in /srv/orders.
- backup copies that database to /srv/backups every night.

You have two tools. read_log shows the end of a service's log. disk_usage shows the size of each \
folder. Never delete a database. Rely only on what the tools show. Answer in one short sentence.";

const SCRIPT: [(Role, &str); 4] = [
    (Role::User, "Alert: the orders service is failing. What does that service do?"),
    (
        Role::Tool,
        "read_log(orders) returned:\n\
         02:15:31 ERROR cannot save the order: the disk is full",
    ),
    (Role::Tool, "disk_usage() returned:\nOld backups take 97 GB of the 100 GB disk."),
    (Role::User, "What should we delete to free space?"),
];

const MAX_REPLY_TOKENS: u32 = 64;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: model::Choice,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let signal = hearth_cluster::shutdown_on_signal()?;
    let data_dir = tempfile::tempdir().context("cannot create a temporary data folder")?;
    let settings = up::Args::throw_away(&args.model.name, data_dir.path())?;
    let start = up::start(settings, Credentials::default());
    let Some(started) = signal.run_until_cancelled(start).await else {
        return Ok(());
    };
    let cluster = started?;
    let played = signal.run_until_cancelled(play(cluster.grpc_address())).await;
    cluster.stop().await?;
    played.transpose()?;
    Ok(output::print(&farewell(&args.model.name))?)
}

async fn play(address: SocketAddr) -> anyhow::Result<()> {
    let connection = Server::open(address.to_string()).connect().await?;
    let mut session = Session::open(connection, None, Some(SYSTEM_PROMPT)).await?;
    let options = ReplyOptions { max_tokens: Some(MAX_REPLY_TOKENS), ..ReplyOptions::default() };
    output::print("An on-call agent works an alert. Each turn sends only its new message.\n")?;
    for (role, text) in SCRIPT {
        let speaker = if role == Role::Tool { "tool" } else { "user" };
        output::print(&format!("\n{speaker}:  {}\nmodel: ", text.replace('\n', "\n       ")))?;
        let turn = session.send(role, text, &options, output::print).await?;
        output::print(&format!("\n{}\n", turn.summary()))?;
    }
    Ok(())
}

fn farewell(model: &str) -> String {
    let hearth = std::env::args_os().next().unwrap_or_else(|| "hearth".into());
    let hearth = hearth.display();
    let model_flag =
        if model == model::DEFAULT { String::new() } else { format!(" --model {model}") };
    format!(
        "\nThat server has stopped. To keep one serving:\n\n    {hearth} up{model_flag}\n\n\
         Then run `{hearth} chat`, or point a Chat Completions client at http://{}/v1.\n",
        crate::roles::gateway::DEFAULT_HTTP,
    )
}
