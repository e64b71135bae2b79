//! Holds tenants to `pool_bytes` and `pin_bytes`, which count over all nodes.
//!
//! A tenant that is over gives up the same share on every node. Each node is told how much to keep,
//! not how much to drop, so several gateways that act on one excess remove it once.

use std::{collections::HashMap, time::Duration};

use futures::future::join_all;
use hearth_cluster::Quota;
use hearth_kvstore::TenantId;
use hearth_proto::{sum_rows, v1};

use super::{Client, Nodes};

const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);

impl Nodes {
    pub async fn keep_quotas(self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let quotas = self.tenants.quotas().into_iter();
            let quotas = quotas.filter(|(_, quota)| quota.pool_bytes.or(quota.pin_bytes).is_some());
            let quotas: HashMap<_, _> =
                quotas.map(|(name, quota)| (TenantId::of(&name).0, quota)).collect();
            if !quotas.is_empty() {
                self.enforce(&quotas).await;
            }
        }
    }

    async fn enforce(&self, quotas: &HashMap<u64, Quota>) {
        let pools = self.survey(Some(INTERVAL)).await.pools;
        let totals = sum_rows(pools.iter().flat_map(|(_, report)| report.tenants.clone()));
        let totals: HashMap<_, _> = totals.into_iter().map(|total| (total.id, total)).collect();
        let mut calls = Vec::new();
        for (workers, report) in &pools {
            for part in &report.tenants {
                let quota = quotas.get(&part.id);
                if let Some(limit) = quota.and_then(|quota| limit(quota, &totals[&part.id], part)) {
                    let call = |mut client: Client| async move { client.limit_tenant(limit).await };
                    calls.push(self.call(&workers[0], PATIENCE, call));
                }
            }
        }
        for status in join_all(calls).await.into_iter().filter_map(Result::err) {
            tracing::warn!(cause = status.message(), "a worker did not apply a quota");
        }
    }
}

/// What one node may keep of its `part` of a tenant's `total`. `None` if it may keep it all.
fn limit(
    quota: &Quota,
    total: &v1::TenantUsage,
    part: &v1::TenantUsage,
) -> Option<v1::LimitTenantRequest> {
    let share = |quota: Option<u64>, total: u64, part: u64| {
        let quota = quota.filter(|&quota| total > quota && part > 0)?;
        Some((u128::from(part) * u128::from(quota) / u128::from(total)) as u64)
    };
    let tiers = part.tiers.iter().filter_map(|usage| {
        let used_bytes = share(quota.pool_bytes, total.used_bytes(usage.tier()), usage.used_bytes)?;
        Some(v1::TierUsage { tier: usage.tier, used_bytes, ..Default::default() })
    });
    let limit = v1::LimitTenantRequest {
        tenant_id: part.id,
        tiers: tiers.collect(),
        leased_bytes: share(quota.pin_bytes, total.leased_bytes(), part.leased_bytes()),
    };
    (!limit.tiers.is_empty() || limit.leased_bytes.is_some()).then_some(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(dram_bytes: u64, nvme_bytes: u64, leased_bytes: u64) -> v1::TenantUsage {
        let usage = |tier: v1::Tier, used_bytes, leased_bytes| v1::TierUsage {
            tier: tier.into(),
            used_bytes,
            leased_bytes,
            ..Default::default()
        };
        let tiers = vec![
            usage(v1::Tier::Dram, dram_bytes, 0),
            usage(v1::Tier::Nvme, nvme_bytes, leased_bytes),
        ];
        v1::TenantUsage { tiers, ..Default::default() }
    }

    #[test]
    fn each_node_gives_up_the_same_share_on_the_tier_that_is_over() {
        let quota = Quota { pool_bytes: Some(100), pin_bytes: Some(10) };
        let limit_of = |total, part| limit(&quota, &total, &part);
        assert_eq!(limit_of(holding(100, 100, 10), holding(100, 100, 10)), None);

        let over = limit_of(holding(80, 200, 40), holding(80, 150, 8)).unwrap();
        let tiers: Vec<_> = over.tiers.iter().map(|tier| (tier.tier(), tier.used_bytes)).collect();
        assert_eq!((tiers, over.leased_bytes), (vec![(v1::Tier::Nvme, 75)], Some(2)));
    }
}
