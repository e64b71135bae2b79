//! What the gateway reports to Prometheus. Labels come from fixed sets or from the config, never
//! from a client.

use std::{fmt, time::Instant};

use hearth_cluster::AddMetric;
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
use tracing::Span;

use crate::{auth::TenantName, error::Error, operator::PoolMetrics, turn::Start};

type Label = [(&'static str, String); 1];

#[derive(Debug)]
pub struct Metrics {
    registry: Registry,
    /// The families that name tenants.
    by_tenant: Registry,
    tenant_prompt_tokens: Family<Label, Counter>,
    tenant_cached_tokens: Family<Label, Counter>,
    rate_limited: Family<Label, Counter>,
    running_turns: Gauge,
    inter_token_seconds: Histogram,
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
        let mut registry = Registry::with_prefix("hearth");
        let mut by_tenant = Registry::with_prefix("hearth");
        let metrics = Self {
            turns: registry.add_new("turns", "Turns, by how they ended"),
            prompt_tokens: registry.add_new("prompt_tokens", "Prompt tokens, cached or not"),
            cached_tokens: registry.add_new(
                "cached_tokens",
                "Prompt tokens that were not computed, by the tier that held them",
            ),
            written_tokens: registry
                .add_new("cache_written_tokens", "Computed prompt tokens that were leased, by TTL"),
            breaks: registry.add_new("cache_breaks", "Cache breaks, by cause"),
            missed_tokens: registry.add_new(
                "cache_missed_tokens",
                "Tokens that cache breaks had to compute again, by cause",
            ),
            memory_bytes: registry
                .add_new("conversation_memory_bytes", "What the gateway remembers of recent turns"),
            output_tokens: registry.add_new("output_tokens", "Generated tokens"),
            ttft_seconds: registry.add(
                "ttft_seconds",
                "Time from a request's arrival to its first token",
                // From 5 ms to 82 s.
                Histogram::new(exponential_buckets(0.005, 2.0, 15)),
            ),
            placements: registry.add_new("placements", "Placements, by who made them"),
            failovers: registry
                .add_new("failovers", "Times that a running turn went on with another worker"),
            compactions: registry
                .add_new("compactions", "Steps of compaction, by stage and outcome"),
            compaction_tokens: registry.add_new(
                "compaction_tokens",
                "Tokens computed for summaries and prewarming, by kind",
            ),
            running_turns: registry.add_new("running_turns", "Turns in progress"),
            inter_token_seconds: registry.add(
                "inter_token_seconds",
                "Each reply's mean time between tokens",
                // From 1 ms to 4 s.
                Histogram::new(exponential_buckets(0.001, 2.0, 13)),
            ),
            tenant_prompt_tokens: by_tenant.add_new("tenant_prompt_tokens", "Prompt tokens"),
            tenant_cached_tokens: by_tenant
                .add_new("tenant_cached_tokens", "Prompt tokens that were not computed"),
            rate_limited: by_tenant
                .add_new("rate_limited_requests", "Requests refused for their tenant's rate"),
            registry,
            by_tenant,
        };
        metrics.start_at_zero();
        metrics
    }

    /// Prometheus misses the increase with which a series first appears.
    fn start_at_zero(&self) {
        let series: [(_, _, &[&str]); 3] = [
            (&self.turns, "outcome", &["stop", "length", "cancelled", "rejected", "failed"]),
            (&self.cached_tokens, "tier", &["hbm", "dram", "nvme", "peer"]),
            (&self.placements, "by", &["scheduler", "gateway"]),
        ];
        for (family, label, values) in series {
            for value in values {
                family.get_or_create(&[(label, (*value).to_owned())]).inc_by(0);
            }
        }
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

    pub fn count_rate_limited(&self, tenant: &TenantName) {
        self.rate_limited.get_or_create(&[("tenant", tenant.as_str().to_owned())]).inc();
    }

    pub fn count_failover(&self) {
        self.failovers.inc();
    }

    pub fn count_prompt(&self, tenant: &TenantName, Start { usage, diagnosis }: &Start) {
        let tenant = [("tenant", tenant.as_str().to_owned())];
        self.tenant_prompt_tokens.get_or_create(&tenant).inc_by(usage.prompt_tokens.into());
        self.tenant_cached_tokens.get_or_create(&tenant).inc_by(usage.cached_tokens.into());
        // The series starts at zero, so that Prometheus sees the first refusal as an increase.
        self.rate_limited.get_or_create(&tenant).inc_by(0);
        Span::current()
            .record("prompt_tokens", i64::from(usage.prompt_tokens))
            .record("cached_tokens", i64::from(usage.cached_tokens));
        self.prompt_tokens.inc_by(usage.prompt_tokens.into());
        for served in &usage.cached_by_tier {
            let tier = [("tier", served.tier().name())];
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
    pub fn count_reply(&self, output_tokens: u32, ttft_ms: f64, received: Instant) {
        if output_tokens > 0 {
            Span::current()
                .record("output_tokens", i64::from(output_tokens))
                .record("ttft_ms", ttft_ms);
            self.output_tokens.inc_by(output_tokens.into());
            self.ttft_seconds.observe(ttft_ms / 1e3);
        }
        if output_tokens > 1 {
            let writing_seconds = received.elapsed().as_secs_f64() - ttft_ms / 1e3;
            self.inter_token_seconds.observe(writing_seconds / f64::from(output_tokens - 1));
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
    pub fn encode(
        &self,
        mut pool: v1::GetPoolResponse,
        running_turns: usize,
        names_tenants: bool,
    ) -> Result<String, fmt::Error> {
        self.running_turns.set(running_turns as i64);
        let (mut gauges, mut text) = (Registry::with_prefix("hearth"), String::new());
        prometheus_text::encode(&mut text, &self.registry)?;
        if names_tenants {
            prometheus_text::encode(&mut text, &self.by_tenant)?;
        } else {
            pool.tenants.clear();
        }
        gauges.register_collector(Box::new(PoolMetrics(pool)));
        prometheus_text::encode(&mut text, &gauges)?;
        Ok(text)
    }
}
