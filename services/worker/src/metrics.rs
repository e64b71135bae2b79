//! What a worker reports to Prometheus. Labels come from fixed sets, except for the addresses of
//! other members.

use std::{fmt, sync::atomic::AtomicU64};

use hearth_cluster::AddMetric;
use hearth_kvstore::transfer::{Peers, Traffic};
use hearth_proto::v1::{Hits, WorkerRates};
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

pub struct Metrics {
    registry: Registry,
    peers: Option<Peers>,
    pushed_blocks: Family<[(&'static str, &'static str); 1], Counter>,
    /// From the end of a prefill elsewhere until its blocks are held here.
    pub hand_off_seconds: Histogram,
    pub failed_hand_offs: Counter,
}

impl Metrics {
    pub fn new(peers: Option<Peers>) -> Self {
        let mut registry = Registry::with_prefix("hearth");
        let metrics = Self {
            pushed_blocks: registry
                .add_new("pushed_blocks", "Blocks given to other pools, by reason"),
            hand_off_seconds: registry.add(
                "hand_off_seconds",
                "Time from the end of a prefill until the decoder holds its blocks",
                // From 0.25 ms to 8 s.
                Histogram::new(exponential_buckets(0.000_25, 2.0, 16)),
            ),
            failed_hand_offs: registry.add_new(
                "failed_hand_offs",
                "Prompts that the decoder computed because the prefill worker failed",
            ),
            registry,
            peers,
        };
        for reason in ["spill", "drain"] {
            metrics.count_pushed(reason, 0);
        }
        metrics
    }

    pub fn count_pushed(&self, reason: &'static str, blocks: usize) {
        self.pushed_blocks.get_or_create(&[("reason", reason)]).inc_by(blocks as u64);
    }

    pub fn encode(&self, rates: Option<WorkerRates>, hits: Hits) -> Result<String, fmt::Error> {
        let traffic = self.peers.as_ref().map(Peers::traffic).unwrap_or_default();
        let mut transfers = Registry::with_prefix("hearth_transfer");
        let mut add = |name: &str, help: &str, count_of: fn(&Traffic) -> u64| {
            let family = Family::<[(&str, String); 2], Counter>::default();
            for link in &traffic {
                let labels =
                    [("peer", link.peer.clone()), ("transport", link.transport.to_string())];
                family.get_or_create(&labels).inc_by(count_of(link));
            }
            transfers.register(name, help, family);
        };
        add("sent_bytes", "Bytes of blocks pushed to a peer", |link| link.sent_bytes);
        add("received_bytes", "Bytes of blocks pulled from a peer", |link| link.received_bytes);
        add("received_blocks", "Blocks pulled from a peer", |link| link.received_blocks);
        add("damaged_blocks", "Blocks that failed their checksum", |link| link.damaged_blocks);
        add("failures", "Calls that a peer failed or stalled", |link| link.failures);

        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry)?;
        prometheus_text::encode(&mut text, &transfers)?;
        if let Some(rates) = rates {
            prometheus_text::encode(&mut text, &rate_gauges(rates))?;
            prometheus_text::encode(&mut text, &hit_counters(hits))?;
        }
        Ok(text)
    }
}

fn hit_counters(hits: Hits) -> Registry {
    let (prompt_tokens, cached_tokens): (Counter, Family<_, Counter>) = Default::default();
    prompt_tokens.inc_by(hits.prompt_tokens);
    for (tier, tokens) in hits.by_tier() {
        cached_tokens.get_or_create(&[("tier", tier.name())]).inc_by(tokens);
    }
    let mut registry = Registry::with_prefix("hearth_worker");
    registry.register("prompt_tokens", "Prompt tokens that it looked up", prompt_tokens);
    registry.register("cached_tokens", "Those that it found, by tier", cached_tokens);
    registry
}

/// Named as `hearth simulate cluster --rates` takes them.
fn rate_gauges(rates: WorkerRates) -> Registry {
    let gauges = Family::<[(&str, &str); 1], Gauge<f64, AtomicU64>>::default();
    for (name, seconds) in [
        ("step", rates.step),
        ("token", rates.token),
        ("pair", rates.pair),
        ("context", rates.context),
        ("dram-token", rates.dram_token),
        ("nvme-token", rates.nvme_token),
        ("peer-token", rates.peer_token),
    ] {
        gauges.get_or_create(&[("rate", name)]).set(seconds);
    }
    let mut registry = Registry::with_prefix("hearth");
    registry.register("rate_seconds", "What each kind of work has been costing", gauges);
    registry
}
