//! `hearth evictions`: what has left each tier since its worker started.

use anyhow::ensure;
use hearth_proto::v1::Evictions;
use serde_json::{Value, json};

use super::units::{self, NONE};
use super::{ReportOptions, print, silent_text, unanswered_json};
use crate::output;
use crate::table::Table;

pub async fn run(options: ReportOptions) -> anyhow::Result<()> {
    let pool = options.pool().await?;
    ensure!(
        pool.tiers.is_empty() || !pool.nodes.is_empty(),
        "evictions are not shown to tenants: give --operator-key or HEARTH_OPERATOR_KEY"
    );
    let json = json!({
        "evictions": pool.evictions.iter().map(to_json).collect::<Value>(),
        "silent": unanswered_json(&pool.silent),
    });
    let text = match pool.evictions.is_empty() {
        true => "No block has left any tier.\n".to_owned(),
        false => table(&pool.evictions).text(),
    };
    print(options.json, &json, &(text + &silent_text(&pool)))
}

pub fn table(evictions: &[Evictions]) -> Table {
    let header = ["TIER", "REASON", "BLOCKS", "SIZE", "AGE P50", "AGE P90", "WANTED AGAIN"];
    let mut table = Table::new(2, header);
    for row in evictions {
        let wanted = row.wanted_again_blocks;
        table.push([
            row.tier().name(),
            row.reason.clone(),
            units::count(row.blocks),
            units::bytes(row.bytes),
            age(row.age_bound(0.5)),
            age(row.age_bound(0.9)),
            format!("{} {:>6}", units::count(wanted), units::percent(wanted, row.blocks)),
        ]);
    }
    table
}

fn age(bound: Option<f64>) -> String {
    match bound {
        Some(f64::INFINITY) => "> 3 d".to_owned(),
        Some(seconds) => format!("< {}", units::time(seconds)),
        None => NONE.to_owned(),
    }
}

fn to_json(row: &Evictions) -> Value {
    json!({
        "tier": row.tier().name(),
        "reason": row.reason,
        "blocks": row.blocks,
        "bytes": row.bytes,
        "wanted_again_blocks": row.wanted_again_blocks,
        "age_seconds_mean": output::round(row.age_seconds / row.blocks as f64, 1),
        "age_seconds_p50": row.age_bound(0.5),
        "age_seconds_p90": row.age_bound(0.9),
    })
}
