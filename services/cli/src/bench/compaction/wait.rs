//! One session, run three times on an empty pool. A wait is from a turn's arrival to its first token.

use std::time::{Duration, Instant};

use anyhow::Context;
use hearth_context::{Conversation, Message, Renderer, Role};
use hearth_proto::v1;

use super::{
    Args,
    agent::{self, Agent},
    client_style::{self, ClientStyle},
};
use crate::bench::{
    gateway::server::Server,
    report::{Row, percentile, row},
};
use crate::{model, output::round};

const TURNS: u32 = 44;
/// An engine that has computed nothing for this long has nothing left to prepare.
const SETTLED: Duration = Duration::from_millis(300);
const ENGINE_TOKENS: &str = "hearth_engine_computed_tokens_total";
const SUMMARY_PROMPT_TOKENS: &str = "hearth_compaction_tokens_total{kind=\"prompt\"}";

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Client,
    /// Each tool runs for as long as the gateway has work to do.
    GatewayWithTime,
    /// Each result is sent at once.
    GatewayWithoutTime,
}

#[derive(Default)]
struct Tally {
    ordinary_ms: Vec<f64>,
    compacting_ms: Vec<f64>,
    stages: Vec<String>,
    own_tokens: u64,
    awaited_tokens: u64,
    longest_idle: Duration,
}

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let folder = model::locate_without_weights(&args.model.name).await?;
    let renderer = model::load_renderer(&folder)?;
    let mut rows = Vec::new();
    for (name, way) in [
        ("client", Way::Client),
        ("gateway, no idle time", Way::GatewayWithoutTime),
        ("gateway, idle time", Way::GatewayWithTime),
    ] {
        let server = args.server().await?;
        let mut tally = play(&server, &renderer, way, args).await?;
        let waits: Vec<_> = tally.compacting_ms.iter().map(|&wait| round(wait, 0)).collect();
        rows.push(row([
            ("compacted_by", name.into()),
            ("stages", tally.stages.into()),
            ("compacting_waits_ms", waits.into()),
            ("ordinary_wait_ms", percentile(&mut tally.ordinary_ms, 50).into()),
            ("own_tokens", tally.own_tokens.into()),
            ("awaited_prompt_tokens", tally.awaited_tokens.into()),
            ("computed_tokens", counter(&server, ENGINE_TOKENS).await?.into()),
            ("longest_idle_s", round(tally.longest_idle.as_secs_f64(), 1).into()),
        ]));
    }
    Ok(rows)
}

async fn play(
    server: &Server,
    renderer: &Renderer,
    way: Way,
    args: &Args,
) -> anyhow::Result<Tally> {
    let mut client = (way == Way::Client).then(|| ClientStyle::new(renderer));
    let settings = client.as_ref().map(|_| client_style::settings()).unwrap_or_default();
    let (mut agent, mut tally) = (Agent::start(server, settings).await?, Tally::default());
    for turn in 0..args.turns.unwrap_or(TURNS) {
        // A stride near the golden ratio spreads the sizes over their range.
        let bytes = args.result_bytes as usize * (50 + turn as usize * 61 % 100) / 100;
        let messages = agent.messages(agent::file(turn.into(), bytes), agent::user_text(turn));
        let own_tokens = added_tokens(renderer, &messages)?;
        let summary_tokens = counter(server, SUMMARY_PROMPT_TOKENS).await?;
        let (answer, summary) = match &mut client {
            Some(client) => client.step(&mut agent, messages).await?,
            None => (agent.step(messages).await?, None),
        };

        let mut stages: Vec<_> = answer.breaks().collect();
        tally.own_tokens += if turn == 0 { answer.usage.prompt_tokens.into() } else { own_tokens };
        tally.awaited_tokens += answer.computed_tokens();
        if answer.result.compactions.iter().any(|step| step.stage != "budget") && way != Way::Client
        {
            tally.awaited_tokens += counter(server, SUMMARY_PROMPT_TOKENS).await? - summary_tokens;
        }
        let mut wait_ms = answer.first_token_ms;
        if let Some(summary) = summary {
            stages.push("summary");
            tally.awaited_tokens += summary.computed_tokens;
            wait_ms += summary.wait_ms;
        }
        if stages.is_empty() {
            tally.ordinary_ms.push(wait_ms);
        } else {
            tally.compacting_ms.push(wait_ms);
            tally.stages.push(stages.join("+"));
        }
        if way == Way::GatewayWithTime {
            tally.longest_idle = tally.longest_idle.max(settle(server).await?);
        }
    }
    Ok(tally)
}

/// What `messages` add to a prompt that ends with a reply, as the model's template writes them.
fn added_tokens(renderer: &Renderer, messages: &[v1::ChatMessage]) -> anyhow::Result<u64> {
    let mut conversation = Conversation::from(vec![Message::new(Role::User, "Begin.")]);
    let before = renderer.render(&conversation)?.tokens.len();
    conversation.messages.push(Message::reply(Vec::new(), Vec::new()));
    conversation.messages.extend(messages.iter().map(client_style::read));
    Ok((renderer.render(&conversation)?.tokens.len() - before) as u64)
}

/// Waits until the engine has nothing to do, and returns how long it worked.
pub(super) async fn settle(server: &Server) -> anyhow::Result<Duration> {
    let (started, mut worked) = (Instant::now(), Duration::ZERO);
    let mut tokens = counter(server, ENGINE_TOKENS).await?;
    while started.elapsed() < worked + SETTLED {
        tokio::time::sleep(SETTLED / 3).await;
        if std::mem::replace(&mut tokens, counter(server, ENGINE_TOKENS).await?) != tokens {
            worked = started.elapsed();
        }
    }
    Ok(worked)
}

/// A series with labels is absent until its first event.
async fn counter(server: &Server, series: &str) -> anyhow::Result<u64> {
    let text = server.metrics().await?;
    match text.lines().find_map(|line| line.strip_prefix(series)) {
        Some(value) => Ok(value.trim().parse()?),
        None => series.ends_with('}').then_some(0).with_context(|| format!("no metric {series}")),
    }
}
