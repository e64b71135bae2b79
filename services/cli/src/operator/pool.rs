//! `hearth pool`: capacity, use, pins and hit rate, by tier, node and tenant.

use hearth_proto::v1::{self, GetPoolResponse, Hits, NodeUsage, TenantUsage, Tier, TierUsage};
use serde_json::{Value, json};

use super::units::{self, NONE, bytes, percent};
use super::{ReportOptions, print, silent_text, unanswered_json};
use crate::table::Table;

const TIER_HEADER: [&str; 7] = ["TIER", "CAPACITY", "USED", "USED%", "BUSY", "PINS", "HITS"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    report: ReportOptions,
    /// Which tables to print, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "tier,node,tenant")]
    by: Vec<Grouping>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Grouping {
    Tier,
    Node,
    Tenant,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let pool = args.report.pool().await?;
    let tables = args.by.iter().filter_map(|grouping| match grouping {
        Grouping::Tier => Some(by_tier(&pool)),
        // A tenant is shown no nodes.
        Grouping::Node => (!pool.nodes.is_empty()).then(|| by_node(&pool)),
        Grouping::Tenant => Some(by_tenant(&pool)),
    });
    let tables: Vec<_> = tables.map(|table| table.text()).collect();
    print(args.report.json, &to_json(&pool), &(tables.join("\n") + &silent_text(&pool)))
}

fn by_tier(pool: &GetPoolResponse) -> Table {
    let mut table = Table::new(1, TIER_HEADER);
    tier_rows(&pool.tiers, &Hits::of(&pool.tenants)).into_iter().for_each(|row| table.push(row));
    table
}

fn by_node(pool: &GetPoolResponse) -> Table {
    let mut table = Table::new(2, ["NODE"].into_iter().chain(TIER_HEADER));
    for node in &pool.nodes {
        push_group(
            &mut table,
            &node.address,
            tier_rows(&node.tiers, &node.hits.unwrap_or_default()),
        );
    }
    table
}

pub fn by_tenant(pool: &GetPoolResponse) -> Table {
    let mut table = Table::new(2, ["TENANT", "TIER", "USED", "QUOTA", "PINS", "PIN QUOTA", "HITS"]);
    let quota = |quota: Option<u64>| quota.map_or(NONE.to_owned(), bytes);
    for tenant in &pool.tenants {
        let rows = rows(&tenant_tiers(pool, tenant), &tenant.hits.unwrap_or_default(), |usage| {
            let is_slowest = pool.tiers.last().is_some_and(|last| last.tier == usage.tier);
            let (used, pins) = (bytes(usage.used_bytes), bytes(usage.leased_bytes));
            [used, quota(tenant.pool_bytes), pins, quota(tenant.pin_bytes.filter(|_| is_slowest))]
        });
        push_group(&mut table, &tenant.name, rows);
    }
    table
}

fn tier_rows(tiers: &[TierUsage], hits: &Hits) -> Vec<Vec<String>> {
    rows(tiers, hits, |usage| {
        let TierUsage { capacity_bytes, used_bytes, pinned_bytes, leased_bytes, .. } = *usage;
        let share = percent(used_bytes, capacity_bytes);
        [bytes(capacity_bytes), bytes(used_bytes), share, bytes(pinned_bytes), bytes(leased_bytes)]
    })
}

/// A row for each tier, ending with its hits. Then, for hits alone, rows for peers and for the sum.
fn rows<const CELLS: usize>(
    tiers: &[TierUsage],
    hits: &Hits,
    cells: impl Fn(&TierUsage) -> [String; CELLS],
) -> Vec<Vec<String>> {
    let row = |name: String, cells: [String; CELLS], tokens: u64| {
        [vec![name], cells.to_vec(), vec![percent(tokens, hits.prompt_tokens)]].concat()
    };
    let of_tier =
        |usage: &TierUsage| row(usage.tier().name(), cells(usage), tokens(hits, usage.tier()));
    let mut rows: Vec<_> = tiers.iter().map(of_tier).collect();
    if hits.peer_tokens > 0 {
        rows.push(row(Tier::Peer.name(), [const { String::new() }; CELLS], hits.peer_tokens));
    }
    if rows.len() > 1 && hits.prompt_tokens > 0 {
        rows.push(row("all".to_owned(), [const { String::new() }; CELLS], hits.cached_tokens()));
    }
    rows
}

fn push_group(table: &mut Table, name: &str, rows: Vec<Vec<String>>) {
    for (index, row) in rows.into_iter().enumerate() {
        table.push(
            [if index == 0 { name.to_owned() } else { String::new() }].into_iter().chain(row),
        );
    }
}

fn tokens(hits: &Hits, tier: Tier) -> u64 {
    hits.by_tier().into_iter().find(|(found, _)| *found == tier).map_or(0, |(_, tokens)| tokens)
}

/// The tenant's use of every tier, including those where it has nothing.
fn tenant_tiers(pool: &GetPoolResponse, tenant: &TenantUsage) -> Vec<TierUsage> {
    let empty = pool.tiers.iter().map(|usage| TierUsage { tier: usage.tier, ..Default::default() });
    hearth_proto::sum_rows(empty.chain(tenant.tiers.iter().copied()))
}

pub fn to_json(pool: &GetPoolResponse) -> Value {
    let tenants: Value = pool.tenants.iter().map(|tenant| tenant_json(pool, tenant)).collect();
    let mut json = usage_json(&pool.tiers, &Hits::of(&pool.tenants));
    json["nodes"] = pool.nodes.iter().map(node_json).collect();
    json["tenants"] = tenants;
    json["silent"] = unanswered_json(&pool.silent);
    json
}

fn node_json(node: &NodeUsage) -> Value {
    let mut json = usage_json(&node.tiers, &node.hits.unwrap_or_default());
    json["address"] = json!(node.address);
    json["roles"] = json!(node.roles);
    json
}

fn tenant_json(pool: &GetPoolResponse, tenant: &TenantUsage) -> Value {
    let mut json = usage_json(&tenant_tiers(pool, tenant), &tenant.hits.unwrap_or_default());
    json["tenant"] = json!(tenant.name);
    json["pool_bytes"] = json!(tenant.pool_bytes);
    json["pin_bytes"] = json!(tenant.pin_bytes);
    json
}

fn usage_json(tiers: &[v1::TierUsage], hits: &Hits) -> Value {
    let tier_json = |usage: &TierUsage| {
        let mut json = json!({
            "tier": usage.tier().name(),
            "used_bytes": usage.used_bytes,
            "leased_bytes": usage.leased_bytes,
            "hit_rate": units::share(tokens(hits, usage.tier()), hits.prompt_tokens),
        });
        // A tenant has no capacity of its own.
        if usage.capacity_bytes > 0 {
            json["capacity_bytes"] = json!(usage.capacity_bytes);
            json["pinned_bytes"] = json!(usage.pinned_bytes);
        }
        json
    };
    json!({
        "tiers": tiers.iter().map(tier_json).collect::<Value>(),
        "prompt_tokens": hits.prompt_tokens,
        "cached_tokens": hits.cached_tokens(),
        "peer_tokens": hits.peer_tokens,
        "hit_rate": units::share(hits.cached_tokens(), hits.prompt_tokens),
    })
}
