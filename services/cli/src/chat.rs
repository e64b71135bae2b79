//! `hearth chat`: one user message for each line of standard input. Only replies go to standard output.
//!
//! `/compact` and `/clear` are commands only at a terminal. Piped text is always the user's own.

use std::io::{self, IsTerminal};

use anyhow::Context;
use hearth_proto::v1::{Compaction, Role};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::client::{ReplyOptions, Server, Session, Turn, compaction};
use crate::{output, text_file};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// Resume this session, or start it [default: a new one]
    #[arg(long, env = "HEARTH_SESSION", value_name = "ID")]
    session: Option<String>,
    /// The system prompt of a new session
    #[arg(long, env = "HEARTH_SYSTEM", value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    reply: ReplyOptions,
    /// Print one JSON line for each turn
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let connection = args.server.connect().await?;
    let mut session =
        Session::open(connection, args.session.as_deref(), args.system.as_deref()).await?;
    let interactive = io::stdin().is_terminal() && !args.json;
    if !args.json {
        eprintln!("Session {}. End with Ctrl-D, and resume with --session.", session.id());
    }
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        if interactive {
            eprint!("\n> ");
        }
        let Some(line) = lines.next_line().await.context("cannot read standard input")? else {
            return Ok(());
        };
        let message = text_file::without_mark(&line);
        if message.trim().is_empty() {
            continue;
        }
        let done = match message.trim().split_once(' ').unwrap_or((message.trim(), "")) {
            ("/compact", wishes) if interactive => session.compact(wishes).await.map(report),
            ("/clear", "") if interactive => session.clear().await.map(report),
            _ => take_turn(&mut session, message, &args).await,
        };
        match done {
            // A failed turn leaves the session as it was, so a person can try again.
            Err(error) if interactive => crate::report(&error),
            result => result?,
        }
    }
}

fn report(step: Option<Compaction>) {
    let words = step.as_ref().map_or("nothing to summarise".to_owned(), compaction::describe);
    eprintln!("[{}]", output::printable(&words));
}

async fn take_turn(session: &mut Session, message: &str, args: &Args) -> anyhow::Result<()> {
    if args.json {
        let turn = session.send(Role::User, message, &args.reply, |_| Ok(())).await?;
        output::print_json(&to_json(session.id(), &turn))?;
    } else {
        let turn = session.send(Role::User, message, &args.reply, output::print).await?;
        output::print("\n")?;
        eprintln!("{}", turn.summary());
        turn.compactions.into_iter().map(Some).for_each(report);
    }
    Ok(())
}

fn to_json(session_id: &str, turn: &Turn) -> serde_json::Value {
    let cached_by_tier: serde_json::Map<_, _> = (turn.usage.cached_by_tier.iter())
        .map(|share| (share.tier().name(), share.tokens.into()))
        .collect();
    let finish_reason = turn.finish_reason.as_str_name().trim_start_matches("FINISH_REASON_");
    json!({
        "session_id": session_id,
        "text": turn.text,
        "prompt_tokens": turn.usage.prompt_tokens,
        "cached_tokens": turn.usage.cached_tokens,
        "approximate": turn.usage.approximate,
        "tier": turn.tier(),
        "cached_by_tier": cached_by_tier,
        "output_tokens": turn.output_tokens,
        "finish_reason": finish_reason.to_lowercase(),
        "ttft_ms": output::round(turn.ttft_ms, 3),
        "window": compaction::window_json(&turn.window),
        "compactions": compaction::steps_json(&turn.compactions),
    })
}
