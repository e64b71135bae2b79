//! The table of nodes in `hearth top`. Silent ones come first, so that a long list does not hide them.

use hearth_proto::v1::{GetPoolResponse, NodeUsage};

use crate::operator::units::{self, NONE};
use crate::table::Table;

pub fn table(pool: &GetPoolResponse) -> Table {
    let tiers = pool.tiers.iter().map(|usage| usage.tier().name().to_uppercase());
    let header = ["NODE", "ROLE", "PREFILLS", "DECODES"].map(String::from).into_iter();
    let mut table = Table::new(2, header.chain(tiers).chain(["HITS".to_owned()]));
    for worker in &pool.silent {
        table.push([&worker.address, &worker.role, "silent"]);
    }
    for node in &pool.nodes {
        table.push(node_row(pool, node));
    }
    table
}

fn node_row(pool: &GetPoolResponse, node: &NodeUsage) -> Vec<String> {
    let role = if node.is_draining { "draining".to_owned() } else { node.roles.join("+") };
    let mut row = vec![node.address.clone(), role];
    let jobs =
        node.load.as_ref().map(|load| [load.prefills, load.decodes].map(|jobs| jobs.to_string()));
    row.extend(jobs.unwrap_or([NONE; 2].map(String::from)));
    row.extend(pool.tiers.iter().map(|total| {
        let usage = node.tiers.iter().find(|usage| usage.tier == total.tier);
        usage
            .map_or(NONE.to_owned(), |usage| units::percent(usage.used_bytes, usage.capacity_bytes))
    }));
    let hits = node.hits.unwrap_or_default();
    row.push(units::percent(hits.cached_tokens(), hits.prompt_tokens));
    row
}
