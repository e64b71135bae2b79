//! `hearth status`: the members, and whether a turn would be served. It fails if none would.

use anyhow::ensure;
use hearth_proto::v1::{self, GetStatusResponse, Hits};
use serde_json::{Value, json};

use super::units::{self, NONE};
use super::{ReportOptions, connect, print, silent_text, unanswered_json};
use crate::client::explain;
use crate::table::{Table, one_line};

/// One row. Only a worker that answered has a `node`.
struct Member<'a> {
    address: &'a str,
    role: String,
    state: &'static str,
    node: Option<&'a v1::NodeUsage>,
}

pub async fn run(options: ReportOptions) -> anyhow::Result<()> {
    let request = v1::GetStatusRequest { wait_ms: options.wait_ms() };
    let status = connect(&options.server).await?.get_status(request).await.map_err(explain)?;
    let GetStatusResponse { model, problem, members: others, pool } = status.into_inner();
    let pool = pool.unwrap_or_default();
    let members = members(&others, &pool, &options.server.endpoint);
    let state = match members.iter().any(|member| member.state == "silent") {
        _ if !problem.is_empty() => "down",
        false if members.iter().any(|member| member.role == "scheduler") => "ready",
        _ => "degraded",
    };
    let json = json!({
        "model": model,
        "state": state,
        "problem": Some(&problem).filter(|problem| !problem.is_empty()),
        "members": members.iter().map(to_json).collect::<Value>(),
        "silent": unanswered_json(&pool.silent),
    });
    let (summary, table) = (summary(&pool), table(&members).text());
    let text = format!("{}: {state}\n{summary}\n{table}{}", one_line(&model), silent_text(&pool));
    print(options.json, &json, &text)?;
    ensure!(problem.is_empty(), "{problem}");
    Ok(())
}

fn members<'a>(
    others: &'a [v1::MemberStatus],
    pool: &'a v1::GetPoolResponse,
    endpoint: &'a str,
) -> Vec<Member<'a>> {
    let others = others.iter().map(|other| Member {
        address: if other.address.is_empty() { endpoint } else { &other.address },
        role: other.role.clone(),
        state: if other.answers { "ready" } else { "silent" },
        node: None,
    });
    let workers = pool.nodes.iter().map(|node| Member {
        address: &node.address,
        role: node.roles.join("+"),
        state: if node.is_draining { "draining" } else { "ready" },
        node: Some(node),
    });
    let silent = pool.silent.iter().map(|worker| Member {
        address: &worker.address,
        role: worker.role.clone(),
        state: "silent",
        node: None,
    });
    others.chain(workers).chain(silent).collect()
}

fn summary(pool: &v1::GetPoolResponse) -> String {
    let hits = Hits::of(&pool.tenants);
    let tiers = pool.tiers.iter().map(|usage| {
        let share = units::percent(usage.used_bytes, usage.capacity_bytes);
        format!("{} {share} of {}", usage.tier().name(), units::bytes(usage.capacity_bytes))
    });
    let tiers = Some(tiers.collect::<Vec<_>>().join(", ")).filter(|tiers| !tiers.is_empty());
    format!(
        "Pool: {}\nHits: {} of {} prompt tokens\n",
        tiers.as_deref().unwrap_or("none"),
        units::percent(hits.cached_tokens(), hits.prompt_tokens),
        units::count(hits.prompt_tokens),
    )
}

fn table(members: &[Member]) -> Table {
    let mut table = Table::new(3, ["MEMBER", "ROLE", "STATE", "PREFILLS", "DECODES", "UPTIME"]);
    for member in members {
        let load = member.node.and_then(|node| node.load.as_ref());
        let figures = [
            load.map(|load| load.prefills.to_string()),
            load.map(|load| load.decodes.to_string()),
            member.node.map(|node| units::time(node.uptime_ms as f64 / 1e3)),
        ];
        let figures = figures.iter().map(|figure| figure.as_deref().unwrap_or(NONE));
        table.push([member.address, &member.role, member.state].into_iter().chain(figures));
    }
    table
}

fn to_json(member: &Member) -> Value {
    let load = member.node.and_then(|node| node.load.as_ref());
    json!({
        "address": member.address,
        "role": member.role,
        "state": member.state,
        "model": member.node.map(|node| &node.model).filter(|model| !model.is_empty()),
        "version": member.node.map(|node| &node.version),
        "uptime_seconds": member.node.map(|node| node.uptime_ms / 1000),
        "prefills": load.map(|load| load.prefills),
        "decodes": load.map(|load| load.decodes),
    })
}
