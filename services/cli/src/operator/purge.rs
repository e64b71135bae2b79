//! `hearth purge`: says what would go, asks, and then removes it for good.

use std::io::{self, IsTerminal};

use anyhow::ensure;
use hearth_proto::v1::{Purge, PurgeDataRequest, PurgeDataResponse};
use serde_json::json;

use super::{connect, listing, print, unanswered_json};
use crate::client::{Server, explain};
use crate::table::one_line;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subject").args(["tenant", "session"]).required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// All of this tenant's, or with --session whose session it is. With no tenants, `default`
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    tenant: Option<String>,
    /// A gRPC session's id, the value of an HTTP session header, or the id of a response
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut admin = connect(&args.server).await?;
    let (tenant, session) = (args.tenant.unwrap_or_default(), args.session);
    let request = PurgeDataRequest { tenant, session, is_trial: true, unix_ms: 0 };
    let trial = admin.purge_data(request).await.map_err(explain)?.into_inner();
    let Purge { tenant, session, .. } = trial.purge.unwrap_or_default();
    let subject = one_line(&match &session {
        Some(session) => format!("session {session:?} of tenant {tenant:?}"),
        None => format!("tenant {tenant:?}"),
    });
    if !trial.is_known {
        eprintln!("warning: no gateway knows {subject}. Check the spelling.");
    }
    if !args.yes {
        confirm(&subject, trial.stored_sessions).await?;
    }

    let (tenant_name, session_name) = (tenant.clone(), session.clone());
    let request = PurgeDataRequest { tenant, session, is_trial: false, unix_ms: 0 };
    let purged = admin.purge_data(request).await.map_err(explain)?.into_inner();
    let PurgeDataResponse { finished, pending, .. } = purged;
    let json = json!({
        "tenant": tenant_name,
        "session": session_name,
        "stored_sessions": trial.stored_sessions,
        "finished": finished,
        "pending": unanswered_json(&pending),
    });
    let later = listing("These have not finished, and will as soon as they can:", &pending);
    print(args.json, &json, &format!("Purged {subject} on {finished} members.\n{later}"))
}

async fn confirm(subject: &str, stored_sessions: u64) -> anyhow::Result<()> {
    let plural = if stored_sessions == 1 { "" } else { "s" };
    eprintln!("This removes {subject} for good:");
    eprint!(
        "its blocks on every tier, what gateways remember of it, and {stored_sessions} stored \
         session{plural}.\nPurge? [y/N] "
    );
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose()).await??;
    if answer.is_none() || !io::stdin().is_terminal() {
        // No line feed was echoed.
        eprintln!();
    }
    let answer = answer.unwrap_or_default().trim().to_lowercase();
    ensure!(matches!(&*answer, "y" | "yes"), "nothing was purged. In a script, use --yes");
    Ok(())
}
