//! Decides which stages run, from three layers: the `[compaction]` table, a tenant's table within
//! it, and a session's settings.
//!
//! Each layer overrides the one before, except that none can make a summary come later.

use std::collections::HashMap;

use hearth_context::compaction::Policy;
use hearth_proto::v1;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::auth::TenantName;

type Table = Map<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub policy: Policy,
    /// The next view is prepared between turns.
    pub prewarm: bool,
    /// The policy holds over HTTP too, where otherwise only the request may ask for a stage.
    pub http: bool,
}

/// The `[compaction]` table of a config file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Table")]
pub struct Policies {
    common: Rules,
    tenants: HashMap<String, Rules>,
}

impl Default for Rules {
    fn default() -> Self {
        Self { policy: Policy::default(), prewarm: true, http: false }
    }
}

impl Policies {
    pub(crate) fn of(&self, tenant: &TenantName) -> &Rules {
        self.tenants.get(tenant.as_str()).unwrap_or(&self.common)
    }
}

impl TryFrom<Table> for Policies {
    type Error = serde_json::Error;

    fn try_from(mut table: Table) -> Result<Self, Self::Error> {
        let tenants: HashMap<String, Table> = take(&mut table, "tenant")?.unwrap_or_default();
        let common = Rules::default().under(table)?;
        let tenants = tenants.into_iter().map(|(name, table)| Ok((name, common.under(table)?)));
        Ok(Self { tenants: tenants.collect::<Result<_, Self::Error>>()?, common })
    }
}

impl Rules {
    /// A session's own rules.
    pub fn with(&self, settings: Option<&v1::CompactionSettings>) -> Self {
        let Some(asked) = settings else { return self.clone() };
        let mut policy = self.switched(asked.enabled);
        for (stage, is_on) in [
            (&mut policy.budget, asked.budget),
            (&mut policy.snip, asked.snip),
            (&mut policy.cold, asked.cold),
            (&mut policy.warm, asked.warm),
            (&mut policy.chosen, asked.chosen),
            (&mut policy.edit_cache, asked.edit_cache),
            (&mut policy.auto, asked.auto),
            (&mut policy.reactive, asked.reactive),
        ] {
            *stage = is_on.unwrap_or(*stage);
        }
        let line_caps = asked.line_caps.iter();
        policy.line_caps.extend(line_caps.map(|(tool, &lines)| (tool.clone(), lines as usize)));
        policy.kept_tools.extend(asked.kept_tools.iter().cloned());
        policy.cold_after_seconds = asked.cold_after_seconds.unwrap_or(policy.cold_after_seconds);
        policy.auto_tokens = self.earliest(asked.auto_tokens.map(|tokens| tokens as usize));
        Self { policy, prewarm: asked.prewarm.unwrap_or(self.prewarm), http: self.http }
    }

    fn under(&self, table: Table) -> serde_json::Result<Self> {
        let mut table: Table =
            table.into_iter().map(|(key, value)| (key.replace('-', "_"), value)).collect();
        let prewarm = take(&mut table, "prewarm")?.unwrap_or(self.prewarm);
        let http = take(&mut table, "http")?.unwrap_or(self.http);
        let before = serde_json::to_value(self.switched(take(&mut table, "enabled")?))?;
        let mut fields: Table = serde_json::from_value(before)?;
        fields.extend(table);
        let mut policy: Policy = serde_json::from_value(fields.into())?;
        policy.auto_tokens = self.earliest(policy.auto_tokens);
        Ok(Self { policy, prewarm, http })
    }

    fn switched(&self, enabled: Option<bool>) -> Policy {
        match enabled {
            Some(false) => Policy::off(),
            Some(true) if self.policy == Policy::off() => Policy::default(),
            _ => self.policy.clone(),
        }
    }

    fn earliest(&self, auto_tokens: Option<usize>) -> Option<usize> {
        self.policy.auto_tokens.into_iter().chain(auto_tokens).min()
    }
}

fn take<T: serde::de::DeserializeOwned>(
    table: &mut Table,
    key: &str,
) -> serde_json::Result<Option<T>> {
    table.remove(key).map(serde_json::from_value).transpose()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_layer_overrides_the_last_and_none_makes_a_summary_later() {
        let policies: Policies = serde_json::from_value(json!({
            "auto-tokens": 5000,
            "snip": true,
            "tenant": {
                "red": { "auto_tokens": 9000, "prewarm": false },
                "blue": { "enabled": false, "budget": true },
            },
        }))
        .unwrap();
        let [red, blue, other] =
            ["red", "blue", "other"].map(|name| policies.of(&TenantName::unchecked(name)));
        assert_eq!(
            (red.policy.auto_tokens, red.policy.snip, red.prewarm),
            (Some(5000), true, false)
        );
        assert!(blue.policy.budget && !blue.policy.auto && other.policy.auto && other.prewarm);

        for (asked, granted) in [(4000, 4000), (6000, 5000)] {
            let (auto_tokens, snip) = (Some(asked), Some(false));
            let settings = v1::CompactionSettings { auto_tokens, snip, ..Default::default() };
            let policy = red.with(Some(&settings)).policy;
            assert_eq!((policy.auto_tokens, policy.snip), (Some(granted), false));
        }
        let misspelt = json!({ "tenant": { "red": { "snipp": true } } });
        let error = serde_json::from_value::<Policies>(misspelt).unwrap_err();
        assert!(error.to_string().contains("snipp"), "{error}");
    }
}
