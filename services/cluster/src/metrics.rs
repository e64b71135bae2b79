//! Lets each role name, describe and create a Prometheus metric in one place.

use prometheus_client::registry::{Metric, Registry};

/// A way to fill a registry.
pub trait AddMetric {
    /// Registers `metric`, and returns the handle through which it is updated.
    fn add<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M;

    /// As [`add`](Self::add), for a counter, a gauge or a family, which start empty.
    fn add_new<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        self.add(name, help, M::default())
    }
}

impl AddMetric for Registry {
    fn add<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.register(name, help, metric.clone());
        metric
    }
}
