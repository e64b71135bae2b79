//! A worker's report on its pool and its load, as Prometheus metrics. Every series is there from the
//! start, and none names a tenant.

use std::fmt;

use hearth_proto::{sum_rows, v1};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType::{Counter, Gauge, Histogram},
    registry::Registry,
};

use crate::node::Node;

/// A metric's name, its help and where to read it.
type Figure<Row, Value> = (&'static str, &'static str, fn(&Row) -> Value);

const TIER_FIGURES: [Figure<v1::TierUsage, u64>; 4] = [
    ("tier_capacity_bytes", "The size of this node's tier", |tier| tier.capacity_bytes),
    ("tier_used_bytes", "Blocks that are cached or in use", |tier| tier.used_bytes),
    ("tier_pinned_bytes", "Blocks that running work holds", |tier| tier.pinned_bytes),
    ("tier_leased_bytes", "Blocks under a pin or a TTL", |tier| tier.leased_bytes),
];

const EVICTION_FIGURES: [Figure<v1::Evictions, u64>; 2] = [
    ("evicted_blocks", "Blocks that left a tier", |row| row.blocks),
    ("wanted_again_blocks", "Blocks that came back after they left", |row| row.wanted_again_blocks),
];

const LOAD_FIGURES: [Figure<v1::WorkerLoad, f64>; 4] = [
    ("worker_prefills", "Prompts that are waiting or being computed", |load| load.prefills.into()),
    ("worker_decodes", "Replies that are waiting or being written", |load| load.decodes.into()),
    ("worker_backlog_seconds", "How long its prompts will take", |load| load.backlog_seconds),
    ("worker_kv_utilization", "The share of its KV memory that turns hold or wait for", |load| {
        load.committed_tokens as f64 / load.capacity_tokens.max(1) as f64
    }),
];

#[derive(Debug)]
pub struct ReportMetrics {
    report: v1::GetReportResponse,
    failed_writes: u64,
    computed_tokens: u64,
}

impl ReportMetrics {
    pub fn of(node: &Node) -> Self {
        let failed_writes = node.pool.failed_writes();
        let computed_tokens = node.load.computed_tokens();
        Self { report: node.report(), failed_writes, computed_tokens }
    }

    pub fn text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::with_prefix("hearth"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

impl Collector for ReportMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let v1::GetReportResponse { tiers, evictions, load, .. } = &self.report;
        for (name, help, read) in TIER_FIGURES {
            let mut metric = encoder.encode_descriptor(name, help, None, Gauge)?;
            for usage in tiers {
                metric
                    .encode_family(&[("tier", usage.tier().name())])?
                    .encode_gauge(&read(usage))?;
            }
        }
        for (name, help, read) in EVICTION_FIGURES {
            let mut metric = encoder.encode_descriptor(name, help, None, Counter)?;
            for row in evictions {
                let labels = [("tier", row.tier().name()), ("reason", row.reason.clone())];
                let mut series = metric.encode_family(&labels)?;
                series.encode_counter::<NoLabelSet, _, u64>(&read(row), None)?;
            }
        }
        encode_ages(&mut encoder, evictions)?;
        let help = "Writes to the NVMe tier that failed";
        let mut metric = encoder.encode_descriptor("nvme_write_failures", help, None, Counter)?;
        metric.encode_counter::<NoLabelSet, _, u64>(&self.failed_writes, None)?;

        let Some(load) = load else { return Ok(()) };
        for (name, help, read) in LOAD_FIGURES {
            encoder.encode_descriptor(name, help, None, Gauge)?.encode_gauge(&read(load))?;
        }
        let help = "Tokens that the engine has computed, idle work included";
        let mut metric =
            encoder.encode_descriptor("engine_computed_tokens", help, None, Counter)?;
        metric.encode_counter::<NoLabelSet, _, u64>(&self.computed_tokens, None)
    }
}

/// Only lack of room tells how long a tier keeps its blocks.
fn encode_ages(encoder: &mut DescriptorEncoder, evictions: &[v1::Evictions]) -> fmt::Result {
    let help = "Time from a block's last use until it was evicted to make room";
    let mut metric = encoder.encode_descriptor("eviction_age_seconds", help, None, Histogram)?;
    let for_room = evictions.iter().filter(|row| matches!(&*row.reason, "capacity" | "unsaved"));
    for row in sum_rows(for_room.map(|row| v1::Evictions { reason: String::new(), ..row.clone() }))
    {
        // The encoder writes the largest finite number as `+Inf`.
        let ends = (0..).map(|range| v1::Evictions::range_end(range).min(f64::MAX));
        let buckets: Vec<_> = ends.zip(row.blocks_by_age.iter().copied()).collect();
        let labels = [("tier", row.tier().name())];
        let mut series = metric.encode_family(&labels)?;
        series.encode_histogram::<NoLabelSet>(row.age_seconds, row.blocks, &buckets, None)?;
    }
    Ok(())
}
