//! The production scheduler, fed by simulated workers through the messages that real ones send.
//!
//! Every worker reports just before each placement, so reports are never late.

use std::time::{Duration, Instant};

use hearth_cluster::{Member, Role};
use hearth_proto::BlockFeed;
use hearth_scheduler::{Fleet, Placer, Policy, Refusal, Request, Stream};

use super::{Hardware, routing::Route, worker::Worker, workload::Prompt};

/// One turn's attempt is always reported before the next is placed.
const ATTEMPT: &str = "attempt";

pub struct Scheduled {
    fleet: Fleet,
    placer: Placer,
    /// Each worker's address. They are in the order of the workers, which is also sorted order.
    addresses: Vec<String>,
    streams: Vec<(BlockFeed, Stream)>,
    epoch: Instant,
}

impl Scheduled {
    pub fn new(hardware: &Hardware, policy: Policy) -> Self {
        let addresses: Vec<_> =
            (0..hardware.workers()).map(|index| format!("{index:05}")).collect();
        let members = addresses.iter().enumerate().map(|(index, address)| Member {
            address: address.clone(),
            role: match hardware.prefill_workers {
                0 => Role::Both,
                prefill_workers if index < prefill_workers => Role::Prefill,
                _ => Role::Decode,
            },
            transfer_address: Some(address.clone()),
            model: None,
            draining: false,
        });
        let (fleet, epoch) = (Fleet::default(), Instant::now());
        fleet.set_members(&members.collect::<Vec<_>>(), epoch);
        let streams = addresses.iter().filter_map(|address| fleet.connect(address));
        let streams = (1..).map(BlockFeed::new).zip(streams).collect();
        Self { fleet, placer: Placer::new(policy), addresses, streams, epoch }
    }

    /// An error is a refusal, and holds the seconds until the retry.
    pub fn route(
        &mut self,
        prompt: &Prompt,
        workers: &mut [Worker],
        now: f64,
    ) -> Result<Route, f64> {
        let uptime = Duration::from_secs_f64(now);
        let now = self.epoch + uptime;
        for ((feed, stream), worker) in self.streams.iter_mut().zip(workers) {
            let mut load = worker.load();
            load.accepted_attempts.push(ATTEMPT.into());
            for message in feed.messages(&worker.memory.drain(), load, uptime) {
                self.fleet.apply(stream, message, now).expect("a feed leaves no gap");
            }
        }
        let request = Request {
            block_tokens: prompt.block_tokens,
            attempt_id: ATTEMPT,
            continuing: prompt.continuing,
            ..Request::new(&prompt.blocks, prompt.tokens)
        };
        let placement = match self.placer.place(&self.fleet, &request, now) {
            Ok(placement) => placement,
            Err(Refusal::Overload(overload)) => return Err(overload.retry_after.as_secs_f64()),
            Err(Refusal::NoWorker) => unreachable!("a checked cluster has a worker that decodes"),
        };
        let index = |address: &String| self.addresses.partition_point(|known| known < address);
        Ok(Route {
            decoder: index(&placement.decoder),
            prefiller: placement.prefiller.as_ref().map(index),
            holders: placement.holders.iter().map(|one| index(&one.transfer_address)).collect(),
        })
    }
}
