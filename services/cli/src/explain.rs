//! `hearth explain`: how the cache served each turn of a session, and what to change.

use std::fmt::Write;

use hearth_proto::v1::admin_service_client::AdminServiceClient;
use hearth_proto::v1::{
    ExplainRequest, ExplainResponse, ExplainedTurn, MissCause, PromptUsage, Tier,
};
use serde_json::{Map, Value, json};

use crate::client::{self, Server, compaction};
use crate::output;

const TIERS: [Tier; 4] = [Tier::Hbm, Tier::Dram, Tier::Nvme, Tier::Peer];

#[derive(clap::Args)]
pub struct Args {
    /// A gRPC session's id, the value of an HTTP session header, or the id of a response
    session: String,
    #[command(flatten)]
    server: Server,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut admin = AdminServiceClient::new(args.server.connect().await?);
    let request = ExplainRequest { session: args.session };
    let report = admin.explain(request).await.map_err(client::explain)?.into_inner();
    if args.json {
        output::print_json(&to_json(&report))?;
    } else {
        output::print(&to_text(&report)?)?;
    }
    Ok(())
}

/// Each turn with its number, from 1, and its usage.
fn turns(report: &ExplainResponse) -> impl Iterator<Item = (u64, &ExplainedTurn, PromptUsage)> {
    let numbered = (report.earlier_turns + 1..).zip(&report.turns);
    numbered.map(|(number, turn)| (number, turn, turn.usage.clone().unwrap_or_default()))
}

fn read_from(usage: &PromptUsage, tier: Tier) -> u32 {
    let served = usage.cached_by_tier.iter().find(|served| served.tier() == tier);
    served.map_or(0, |served| served.tokens)
}

/// What the prompts cost with the cache, and what they would cost without it.
fn costs(report: &ExplainResponse) -> (f64, u64) {
    let cost = report.turns.iter().map(|turn| turn.cost).sum();
    (cost, turns(report).map(|(_, _, usage)| u64::from(usage.prompt_tokens)).sum())
}

fn to_text(report: &ExplainResponse) -> Result<String, std::fmt::Error> {
    let header = [
        "TURN", "PROMPT", "FULL", "HIT", "HBM", "DRAM", "NVME", "PEER", "WRITTEN", "COST", "BREAK",
    ];
    let mut rows = vec![header.map(String::from)];
    let mut notes = String::new();
    for (number, turn, usage) in turns(report) {
        let [hbm, dram, nvme, peer] = TIERS.map(|tier| read_from(&usage, tier).to_string());
        let percent = 100 * u64::from(usage.cached_tokens) / u64::from(usage.prompt_tokens.max(1));
        let broken = turn.miss.as_ref().filter(|miss| miss.is_break);
        rows.push([
            number.to_string(),
            usage.prompt_tokens.to_string(),
            format!("{}%", compaction::percent_full(&turn.window.unwrap_or_default())),
            format!("{percent}%"),
            hbm,
            dram,
            nvme,
            peer,
            usage.written_tokens().to_string(),
            format!("{:.0}", turn.cost),
            broken.map_or("-".to_owned(), |miss| miss.cause().name()),
        ]);
        for step in &turn.compactions {
            writeln!(notes, "Turn {number} was {}.", compaction::describe(step))?;
        }
        if let Some(miss) = turn.miss.as_ref().filter(|miss| miss.cause() != MissCause::Compaction)
        {
            let (tokens, explanation) = (miss.missed_tokens, &miss.explanation);
            writeln!(notes, "Turn {number} missed {tokens} tokens: {explanation}.")?;
            if !miss.advice.is_empty() {
                writeln!(notes, "  {}", miss.advice)?;
            }
        }
    }
    for advice in &report.advice {
        writeln!(notes, "{advice}")?;
    }
    let (session, table, (cost, uncached)) = (&report.session, output::table(&rows), costs(report));
    Ok(format!(
        "Session {session:?}\n\n{table}\nThese prompts cost {cost:.0}, and would cost {uncached} \
         with no cache.\n{notes}"
    ))
}

fn to_json(report: &ExplainResponse) -> Value {
    let turns = turns(report).map(|(number, turn, usage)| {
        let tiers = TIERS.iter().map(|&tier| (tier.name(), read_from(&usage, tier).into()));
        let miss = turn.miss.as_ref().map(|miss| {
            json!({
                "cause": miss.cause().name(),
                "subject": miss.subject,
                "missed_tokens": miss.missed_tokens,
                "is_break": miss.is_break,
                "explanation": miss.explanation,
                "advice": miss.advice,
            })
        });
        json!({
            "turn": number,
            "response_id": turn.response_id,
            "unix_seconds": turn.unix_seconds,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "cached_by_tier": tiers.collect::<Map<_, _>>(),
            "written_5m_tokens": usage.written_5m_tokens,
            "written_1h_tokens": usage.written_1h_tokens,
            "cost": output::round(turn.cost, 2),
            "miss": miss,
            "window": compaction::window_json(&turn.window.unwrap_or_default()),
            "compactions": compaction::steps_json(&turn.compactions),
        })
    });
    let (cost, uncached_cost) = costs(report);
    json!({
        "session": report.session,
        "turns": turns.collect::<Value>(),
        "cost": output::round(cost, 2),
        "uncached_cost": uncached_cost,
        "advice": report.advice,
    })
}
