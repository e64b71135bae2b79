//! What the gateway reports to Prometheus. Labels come from fixed sets, never from a client.

use std::fmt;

use hearth_proto::v1;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{error::Error, turn::Start};

type Label = [(&'static str, String); 1];

#[derive(Debug)]
pub struct Metrics {
    registry: Registry,
    turns: Family<Label, Counter>,
    prompt_tokens: Counter,
    cached_tokens: Family<Label, Counter>,
    written_tokens: Family<Label, Counter>,
    breaks: Family<Label, Counter>,
    missed_tokens: Family<Label, Counter>,
    memory_bytes: Gauge,
    output_tokens: Counter,
    ttft_seconds: Histogram,
    placements: Family<Label, Counter>,
    failovers: Counter,
    compactions: Family<[(&'static str, String); 2], Counter>,
    compaction_tokens: Family<Label, Counter>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("hearth"),
            turns: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Family::default(),
            written_tokens: Family::default(),
            breaks: Family::default(),
            missed_tokens: Family::default(),
            memory_bytes: Gauge::default(),
            output_tokens: Counter::default(),
            // From 5 ms to 82 s.
            ttft_seconds: Histogram::new(exponential_buckets(0.005, 2.0, 15)),
            placements: Family::default(),
            failovers: Counter::default(),
            compactions: Family::default(),
            compaction_tokens: Family::default(),
        };
        let registry = &mut metrics.registry;
        registry.register("turns", "Turns, by how they ended", metrics.turns.clone());
        registry.register(
            "prompt_tokens",
            "Prompt tokens, cached or not",
            metrics.prompt_tokens.clone(),
        );
        registry.register(
            "cached_tokens",
            "Prompt tokens that were not computed, by the tier that held them",
            metrics.cached_tokens.clone(),
        );
        registry.register(
            "cache_written_tokens",
            "Computed prompt tokens that were leased, by TTL",
            metrics.written_tokens.clone(),
        );
        registry.register("cache_breaks", "Cache breaks, by cause", metrics.breaks.clone());
        registry.register(
            "cache_missed_tokens",
            "Tokens that cache breaks had to compute again, by cause",
            metrics.missed_tokens.clone(),
        );
        registry.register(
            "conversation_memory_bytes",
            "What the gateway remembers of recent turns",
            metrics.memory_bytes.clone(),
        );
        registry.register("output_tokens", "Generated tokens", metrics.output_tokens.clone());
        registry.register(
            "ttft_seconds",
            "Time from a request's arrival to its first token",
            metrics.ttft_seconds.clone(),
        );
        registry.register("placements", "Placements, by who made them", metrics.placements.clone());
        registry.register(
            "failovers",
            "Times that a running turn went on with another worker",
            metrics.failovers.clone(),
        );
        registry.register(
            "compactions",
            "Steps of compaction, by stage and outcome",
            metrics.compactions.clone(),
        );
        registry.register(
            "compaction_tokens",
            "Tokens computed for summaries and prewarming, by kind",
            metrics.compaction_tokens.clone(),
        );
        metrics
    }

    pub fn count_placement(&self, by: &'static str) {
        self.placements.get_or_create(&[("by", by.to_owned())]).inc();
    }

    pub fn count_compactions(&self, compactions: &[v1::Compaction]) {
        for v1::Compaction { stage, failure, .. } in compactions {
            let outcome = if failure.is_empty() { "done" } else { "failed" };
            let labels = [("stage", stage.clone()), ("outcome", outcome.to_owned())];
            self.compactions.get_or_create(&labels).inc();
        }
    }

    /// Counts a request that the gateway made itself.
    pub fn count_aside(&self, usage: &v1::PromptUsage, output_tokens: u32) {
        let prompt_tokens = usage.prompt_tokens.saturating_sub(usage.cached_tokens);
        for (kind, tokens) in [("prompt", prompt_tokens), ("output", output_tokens)] {
            self.compaction_tokens
                .get_or_create(&[("kind", kind.to_owned())])
                .inc_by(tokens.into());
        }
    }

    pub fn count_failover(&self) {
        self.failovers.inc();
    }

    pub fn count_prompt(&self, Start { usage, diagnosis }: &Start) {
        self.prompt_tokens.inc_by(usage.prompt_tokens.into());
        for served in &usage.cached_by_tier {
            let tier = tier_label(served.tier());
            self.cached_tokens.get_or_create(&tier).inc_by(served.tokens.into());
        }
        for (ttl, tokens) in [("5m", usage.written_5m_tokens), ("1h", usage.written_1h_tokens)] {
            self.written_tokens.get_or_create(&[("ttl", ttl.to_owned())]).inc_by(tokens.into());
        }
        if let Some(miss) = diagnosis.miss().filter(|miss| miss.is_break) {
            let cause = [("cause", miss.cause().name())];
            self.breaks.get_or_create(&cause).inc();
            self.missed_tokens.get_or_create(&cause).inc_by(miss.missed_tokens.into());
        }
    }

    /// Counts what was generated, however the turn ended.
    pub fn count_reply(&self, output_tokens: u32, ttft_ms: f64) {
        if output_tokens > 0 {
            self.output_tokens.inc_by(output_tokens.into());
            self.ttft_seconds.observe(ttft_ms / 1e3);
        }
    }

    pub fn set_memory_bytes(&self, bytes: usize) {
        self.memory_bytes.set(bytes as i64);
    }

    /// Counts one turn.
    pub fn count_turn(&self, ending: Result<v1::FinishReason, &Error>) {
        let outcome = match ending {
            Ok(v1::FinishReason::Stop) => "stop",
            Ok(v1::FinishReason::Length) => "length",
            Ok(v1::FinishReason::Cancelled | v1::FinishReason::Unspecified) => "cancelled",
            Err(error) if error.is_rejection() => "rejected",
            Err(error) => {
                tracing::warn!(%error, "a turn failed");
                "failed"
            }
        };
        self.turns.get_or_create(&[("outcome", outcome.to_owned())]).inc();
    }

    /// Writes the counts so far, and `pool` as gauges, in Prometheus's text format.
    pub fn encode(&self, pool: &[v1::TierUsage]) -> Result<String, fmt::Error> {
        let mut gauges = Registry::with_prefix("hearth_pool");
        let mut add = |name: &str, help: &str, bytes_of: fn(&v1::TierUsage) -> u64| {
            let family = Family::<Label, Gauge>::default();
            for usage in pool {
                let bytes = i64::try_from(bytes_of(usage)).unwrap_or(i64::MAX);
                family.get_or_create(&tier_label(usage.tier())).set(bytes);
            }
            gauges.register(name, help, family);
        };
        add("capacity_bytes", "The size of the pool", |usage| usage.capacity_bytes);
        add("used_bytes", "Blocks that are cached or in use", |usage| usage.used_bytes);
        add("pinned_bytes", "Blocks that cannot be evicted now", |usage| usage.pinned_bytes);

        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry)?;
        prometheus_text::encode(&mut text, &gauges)?;
        Ok(text)
    }
}

fn tier_label(tier: v1::Tier) -> Label {
    [("tier", tier.name())]
}
