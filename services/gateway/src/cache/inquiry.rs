//! Asks workers what became of a block that a turn should have hit. Only a miss pays for it.

use std::time::Duration;

use futures::future::join_all;
use hearth_cluster::{ClusterView, Peers};
use hearth_kvstore::BlockId;
use hearth_proto::v1::{self, pool_service_client::PoolServiceClient};

use super::{Ttl, cause::Cause};

/// The turn's first token waits for the answers.
const DEADLINE: Duration = Duration::from_millis(500);

/// Where a turn ran.
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// The worker that decoded, and the one that prefilled if that is another.
    pub workers: Vec<String>,
    /// How many leading blocks it was told to fetch from peers.
    pub offered_blocks: u32,
}

/// A block that was not read.
pub struct Loss<'a> {
    pub id: BlockId,
    pub index: usize,
    pub before: &'a Route,
    pub now: &'a Route,
    /// The time since the earlier turn arrived.
    pub gap: Duration,
    pub lease: Option<Ttl>,
}

#[derive(Debug)]
enum Answer {
    Left,
    Silent,
    Given(v1::TraceBlockResponse),
}

#[derive(Clone)]
pub struct Inquirer {
    pub peers: Peers,
    pub view: ClusterView,
}

impl Inquirer {
    pub(super) async fn cause(&self, loss: Loss<'_>) -> Cause {
        let ask_all = |route: &Route| {
            join_all(route.workers.iter().map(|address| self.ask(address.clone(), loss.id)))
        };
        let (before, now) = tokio::join!(ask_all(loss.before), ask_all(loss.now));
        loss.judge(&before, &now)
    }

    async fn ask(&self, address: String, id: BlockId) -> Answer {
        if !self.view.workers.borrow().iter().any(|member| member.address == address) {
            return Answer::Left;
        }
        let request = v1::TraceBlockRequest { block_id: id.as_bytes().to_vec() };
        let call = async {
            PoolServiceClient::new(self.peers.channel(&address)?).trace_block(request).await
        };
        match tokio::time::timeout(DEADLINE, call).await {
            Ok(Ok(response)) => Answer::Given(response.into_inner()),
            Ok(Err(status)) if crate::error::is_broken_connection(&status) => Answer::Left,
            _ => Answer::Silent,
        }
    }
}

impl Loss<'_> {
    /// The workers of this turn have computed the block by now, so that they hold it says nothing.
    fn judge(&self, before: &[Answer], now: &[Answer]) -> Cause {
        let is_elsewhere = |trace: &v1::TraceBlockResponse| {
            given(now).count() == now.len()
                && given(now).all(|ours| ours.incarnation != trace.incarnation)
        };
        if given(before).any(|trace| trace.is_held && is_elsewhere(trace)) {
            let was_offered = self.index < self.now.offered_blocks as usize;
            return if was_offered { Cause::FetchFailed } else { Cause::Routed };
        }
        let departures = given(before).filter_map(|trace| trace.departure);
        if let Some(departure) = departures.max_by_key(|departure| departure.is_damaged) {
            return match self.lease {
                _ if departure.is_damaged => Cause::Damaged(departure.tier()),
                Some(ttl) if self.gap > ttl.duration() => Cause::Expired(ttl),
                lease => Cause::Evicted { tier: departure.tier(), was_leased: lease.is_some() },
            };
        }
        let is_lost = |answer: &Answer| match answer {
            Answer::Left => true,
            Answer::Silent => false,
            Answer::Given(trace) => Duration::from_millis(trace.uptime_ms + 1) < self.gap,
        };
        if before.iter().any(is_lost) { Cause::WorkerLost } else { Cause::Unknown }
    }
}

fn given(answers: &[Answer]) -> impl Iterator<Item = &v1::TraceBlockResponse> {
    answers.iter().filter_map(|answer| match answer {
        Answer::Given(trace) => Some(trace),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAM: v1::Tier = v1::Tier::Dram;

    /// Of a pool that has been up for a day.
    fn trace(incarnation: u64, is_held: bool, is_damaged: Option<bool>) -> v1::TraceBlockResponse {
        let departure =
            is_damaged.map(|is_damaged| v1::Departure { tier: DRAM.into(), is_damaged });
        v1::TraceBlockResponse { incarnation, uptime_ms: 86_400_000, is_held, departure }
    }

    #[test]
    fn the_cause_is_what_the_workers_know_and_otherwise_unknown() {
        let (five, hour) = (Some(Ttl::FiveMinutes), Some(Ttl::OneHour));
        let evicted = || Answer::Given(trace(1, true, Some(false)));
        let elsewhere = || Answer::Given(trace(2, true, None));
        let restarted = v1::TraceBlockResponse { uptime_ms: 1000, ..trace(1, true, None) };
        let cases = [
            (evicted(), None, 0, Cause::Evicted { tier: DRAM, was_leased: false }),
            (evicted(), hour, 0, Cause::Evicted { tier: DRAM, was_leased: true }),
            (evicted(), five, 0, Cause::Expired(Ttl::FiveMinutes)),
            (Answer::Given(trace(1, true, Some(true))), five, 0, Cause::Damaged(DRAM)),
            (elsewhere(), five, 3, Cause::Routed),
            (elsewhere(), five, 4, Cause::FetchFailed),
            (Answer::Left, five, 0, Cause::WorkerLost),
            (Answer::Given(restarted), five, 0, Cause::WorkerLost),
            (Answer::Given(trace(1, true, None)), five, 0, Cause::Unknown),
            (Answer::Silent, five, 0, Cause::Unknown),
        ];
        for (before, lease, offered_blocks, cause) in cases {
            let route = Route { workers: Vec::new(), offered_blocks };
            let (id, gap) = (BlockId::from_bytes([0; 32]), Duration::from_mins(10));
            let loss = Loss { id, index: 3, before: &route, now: &route, gap, lease };
            assert_eq!(loss.judge(&[before], &[Answer::Given(trace(1, true, None))]), cause);
        }
    }
}
