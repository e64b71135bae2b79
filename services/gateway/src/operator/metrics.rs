//! The whole cluster's pool as Prometheus gauges, which every gateway reports alike.

use std::fmt;

use hearth_proto::v1;
use prometheus_client::{
    collector::Collector, encoding::DescriptorEncoder, metrics::MetricType::Gauge,
};

type Labels = Vec<(&'static str, String)>;

/// It names the tenants that it is given.
#[derive(Debug)]
pub struct PoolMetrics(pub v1::GetPoolResponse);

impl Collector for PoolMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let v1::GetPoolResponse { tiers, tenants, silent, .. } = &self.0;
        let help = "Workers that did not answer for this scrape";
        encoder
            .encode_descriptor("silent_workers", help, None, Gauge)?
            .encode_gauge(&silent.len())?;

        let mut add = |name: &str, help: &str, series: Vec<(Labels, u64)>| {
            if series.is_empty() {
                return Ok(());
            }
            let mut metric = encoder.encode_descriptor(name, help, None, Gauge)?;
            series
                .iter()
                .try_for_each(|(labels, bytes)| metric.encode_family(labels)?.encode_gauge(bytes))
        };
        let by_tier = |read: fn(&v1::TierUsage) -> u64| {
            tiers.iter().map(|usage| (vec![("tier", usage.tier().name())], read(usage))).collect()
        };
        add("pool_capacity_bytes", "The size of the pool", by_tier(|tier| tier.capacity_bytes))?;
        add(
            "pool_used_bytes",
            "Blocks that are cached or in use",
            by_tier(|tier| tier.used_bytes),
        )?;
        add(
            "pool_pinned_bytes",
            "Blocks that running work holds",
            by_tier(|tier| tier.pinned_bytes),
        )?;

        let (mut used, mut leased, mut quotas) = (Vec::new(), Vec::new(), Vec::new());
        for tenant in tenants {
            let name = || ("tenant", tenant.name.clone());
            for tier in tiers.iter().map(v1::TierUsage::tier) {
                used.push((vec![name(), ("tier", tier.name())], tenant.used_bytes(tier)));
            }
            leased.push((vec![name()], tenant.leased_bytes()));
            for (quota, bytes) in [("pool", tenant.pool_bytes), ("pin", tenant.pin_bytes)] {
                quotas
                    .extend(bytes.map(|bytes| (vec![name(), ("quota", quota.to_owned())], bytes)));
            }
        }
        add("tenant_used_bytes", "A tenant's blocks", used)?;
        add("tenant_leased_bytes", "A tenant's blocks under a pin or a TTL", leased)?;
        add("tenant_quota_bytes", "A tenant's pool_bytes or pin_bytes", quotas)
    }
}
