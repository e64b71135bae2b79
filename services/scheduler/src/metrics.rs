//! What a scheduler reports to Prometheus. Every series is there from the start.

use std::{sync::Arc, time::Duration};

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{Placement, Refusal};

/// A scheduler's counts. Clones share them.
#[derive(Clone, Debug)]
pub struct Metrics {
    registry: Arc<Registry>,
    placements: Family<[(&'static str, &'static str); 1], Counter>,
    placement_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let placements = Family::default();
        for outcome in ["local", "disaggregated", "overloaded", "no_worker"] {
            drop(placements.get_or_create(&[("outcome", outcome)]));
        }
        // From 4 µs to 65 ms.
        let placement_seconds = Histogram::new(exponential_buckets(0.000_004, 4.0, 8));
        let mut registry = Registry::with_prefix("hearth_scheduler");
        registry.register("placements", "Prompts, by what became of them", placements.clone());
        registry.register("placement_seconds", "Time to place a prompt", placement_seconds.clone());
        Self { registry: Arc::new(registry), placements, placement_seconds }
    }
}

impl Metrics {
    /// The counts in Prometheus's text format.
    pub fn encode(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry)?;
        Ok(text)
    }

    pub(crate) fn count(&self, placed: &Result<Placement, Refusal>, took: Duration) {
        let outcome = match placed {
            Ok(Placement { prefiller: None, .. }) => "local",
            Ok(_) => "disaggregated",
            Err(Refusal::Overload(_)) => "overloaded",
            Err(_) => "no_worker",
        };
        self.placements.get_or_create(&[("outcome", outcome)]).inc();
        self.placement_seconds.observe(took.as_secs_f64());
    }
}
