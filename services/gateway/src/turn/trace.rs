//! What a turn's dispatch and its generation tell each other: where it ran, and how it ended.

use std::{sync::Arc, time::Instant};

use hearth_proto::v1;
use parking_lot::Mutex;

use crate::{
    cache::{BlockIds, Leases, Route},
    lifecycle::Ending,
};

#[derive(Clone, Default)]
pub struct Trace(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    placement: Option<(Route, Arc<BlockIds>)>,
    ending: Ending,
}

impl Trace {
    /// The route and the block ids of the latest attempt.
    pub fn placement(&self) -> Option<(Route, Arc<BlockIds>)> {
        self.0.lock().placement.clone()
    }

    pub fn set_placement(&self, decoder: &str, request: &v1::DecodeRequest, blocks: Arc<BlockIds>) {
        let workers = [decoder, &request.prefill_address];
        let workers = workers.into_iter().filter(|address| !address.is_empty()).map(str::to_owned);
        let holders = request.job.iter().flat_map(|job| &job.holders);
        let offered_blocks = holders.map(|holder| holder.blocks).max().unwrap_or(0);
        self.0.lock().placement =
            Some((Route { workers: workers.collect(), offered_blocks }, blocks));
    }

    pub fn ending(&self) -> Ending {
        self.0.lock().ending
    }

    pub fn set_leases(&self, leases: Leases, since: Instant) {
        self.0.lock().ending.leases = Some((leases, since));
    }

    pub fn set_stop(&self, stop: v1::TurnStop) {
        self.0.lock().ending.stop = stop;
    }
}
