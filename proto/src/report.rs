//! Converts a pool's report into messages, and sums those messages over pools.

use std::collections::BTreeMap;

use hearth_kvstore::{Evictions, TierReport};

use crate::v1;

/// A row of a report. Rows with the same key add up.
pub trait Row {
    /// What identifies a row. Rows are sorted by it too.
    type Key: Ord;

    /// What the row is about.
    fn key(&self) -> Self::Key;

    /// Adds the figures of a row with the same key.
    fn add(&mut self, other: Self);
}

/// One row for each key, in order.
pub fn sum_rows<Item: Row>(rows: impl IntoIterator<Item = Item>) -> Vec<Item> {
    let mut sums: BTreeMap<_, Item> = BTreeMap::new();
    for row in rows {
        match sums.get_mut(&row.key()) {
            Some(sum) => sum.add(row),
            None => drop(sums.insert(row.key(), row)),
        }
    }
    sums.into_values().collect()
}

fn add_to<const COUNT: usize>(pairs: [(&mut u64, u64); COUNT]) {
    for (sum, more) in pairs {
        *sum = sum.saturating_add(more);
    }
}

impl Row for v1::TierUsage {
    type Key = i32;

    fn key(&self) -> i32 {
        self.tier
    }

    fn add(&mut self, other: Self) {
        add_to([
            (&mut self.capacity_bytes, other.capacity_bytes),
            (&mut self.used_bytes, other.used_bytes),
            (&mut self.pinned_bytes, other.pinned_bytes),
            (&mut self.leased_bytes, other.leased_bytes),
        ]);
    }
}

impl Row for v1::TenantUsage {
    type Key = u64;

    fn key(&self) -> u64 {
        self.id
    }

    fn add(&mut self, other: Self) {
        self.tiers = sum_rows(self.tiers.drain(..).chain(other.tiers));
        self.hits.get_or_insert_default().add(other.hits.unwrap_or_default());
    }
}

impl Row for v1::Evictions {
    type Key = (i32, String);

    fn key(&self) -> Self::Key {
        (self.tier, self.reason.clone())
    }

    fn add(&mut self, other: Self) {
        add_to([
            (&mut self.blocks, other.blocks),
            (&mut self.bytes, other.bytes),
            (&mut self.wanted_again_blocks, other.wanted_again_blocks),
        ]);
        self.age_seconds += other.age_seconds;
        for (sum, more) in self.blocks_by_age.iter_mut().zip(other.blocks_by_age) {
            *sum = sum.saturating_add(more);
        }
    }
}

impl v1::Evictions {
    /// The age in seconds that this `share` of the blocks were under, rounded up to a power of two.
    pub fn age_bound(&self, share: f64) -> Option<f64> {
        let mut counted = 0.0;
        let range = self.blocks_by_age.iter().position(|&blocks| {
            counted += blocks as f64;
            counted > 0.0 && counted >= share * self.blocks as f64
        })?;
        Some(Self::range_end(range))
    }

    /// Where a range of `blocks_by_age` ends, in seconds.
    pub fn range_end(range: usize) -> f64 {
        if range + 1 < Evictions::AGE_RANGES { (range as f64).exp2() } else { f64::INFINITY }
    }
}

impl v1::TenantUsage {
    /// What it holds on one tier.
    pub fn used_bytes(&self, tier: v1::Tier) -> u64 {
        self.tiers.iter().find(|usage| usage.tier() == tier).map_or(0, |usage| usage.used_bytes)
    }

    /// What its leases cover.
    pub fn leased_bytes(&self) -> u64 {
        self.tiers.iter().map(|usage| usage.leased_bytes).sum()
    }
}

impl v1::Hits {
    /// Counts one prompt.
    pub fn count(&mut self, usage: &v1::PromptUsage) {
        self.prompt_tokens += u64::from(usage.prompt_tokens);
        for served in &usage.cached_by_tier {
            let tokens = match served.tier() {
                v1::Tier::Hbm => &mut self.hbm_tokens,
                v1::Tier::Dram | v1::Tier::Unspecified => &mut self.dram_tokens,
                v1::Tier::Nvme => &mut self.nvme_tokens,
                v1::Tier::Peer => &mut self.peer_tokens,
            };
            *tokens += u64::from(served.tokens);
        }
    }

    /// Adds the counts of another worker or tenant.
    pub fn add(&mut self, other: Self) {
        add_to([
            (&mut self.prompt_tokens, other.prompt_tokens),
            (&mut self.hbm_tokens, other.hbm_tokens),
            (&mut self.dram_tokens, other.dram_tokens),
            (&mut self.nvme_tokens, other.nvme_tokens),
            (&mut self.peer_tokens, other.peer_tokens),
        ]);
    }

    /// The sum over `tenants`.
    pub fn of(tenants: &[v1::TenantUsage]) -> Self {
        let mut sum = Self::default();
        tenants.iter().filter_map(|tenant| tenant.hits).for_each(|hits| sum.add(hits));
        sum
    }

    /// The tokens that each tier supplied.
    pub fn by_tier(&self) -> [(v1::Tier, u64); 4] {
        [
            (v1::Tier::Hbm, self.hbm_tokens),
            (v1::Tier::Dram, self.dram_tokens),
            (v1::Tier::Nvme, self.nvme_tokens),
            (v1::Tier::Peer, self.peer_tokens),
        ]
    }

    /// The tokens that were not computed.
    pub fn cached_tokens(&self) -> u64 {
        self.by_tier().iter().map(|(_, tokens)| tokens).sum()
    }
}

impl From<Vec<TierReport>> for v1::GetReportResponse {
    fn from(tiers: Vec<TierReport>) -> Self {
        let mut report = Self::default();
        for part in tiers {
            let usage = v1::TierUsage { leased_bytes: part.leased_bytes(), ..part.usage.into() };
            let tier = usage.tier;
            report.tiers.push(usage);
            report.tenants.extend(part.tenants.into_iter().map(|(id, holding)| {
                let (used_bytes, leased_bytes) = (holding.used_bytes, holding.leased_bytes);
                let usage = v1::TierUsage { tier, used_bytes, leased_bytes, ..Default::default() };
                v1::TenantUsage { id: id.0, tiers: vec![usage], ..Default::default() }
            }));
            report.evictions.extend(part.evictions.into_iter().map(|(why, counts)| {
                v1::Evictions {
                    tier,
                    reason: why.name().to_owned(),
                    blocks: counts.blocks,
                    bytes: counts.bytes,
                    wanted_again_blocks: counts.wanted_again,
                    blocks_by_age: counts.by_age.to_vec(),
                    age_seconds: counts.age_seconds,
                }
            }));
        }
        Self { tenants: sum_rows(report.tenants), ..report }
    }
}
