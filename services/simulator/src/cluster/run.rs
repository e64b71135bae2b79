//! The event loop: takes each turn from its arrival to its last token, in virtual seconds.
//!
//! A refused turn counts as a miss and is sent again, so no policy gains by shedding work.

use std::{collections::BTreeMap, rc::Rc};

use super::{
    Cluster, ClusterError, LAST_SECOND, Outcome,
    memory::Memory,
    outcome::Tally,
    routing::{BaselineRouter, Route, Router, Routing},
    scheduled::Scheduled,
    worker::{Progress, Sequence, Stage, Worker},
    workload::{Prompt, Workload, spread},
};

enum Event {
    Arrived {
        turn: usize,
        refusals: u32,
    },
    /// The worker has fetched this many leading blocks of the turn's prompt.
    Fetched {
        worker: usize,
        turn: usize,
        blocks: usize,
    },
    Restored {
        worker: usize,
        turn: usize,
    },
    HandedOver {
        turn: usize,
        prefiller: usize,
    },
    Stepped {
        worker: usize,
    },
}

/// A turn that has been placed.
struct Job {
    prompt: Rc<Prompt>,
    decoder: usize,
    prefiller: Option<usize>,
    refused: bool,
    arrived: f64,
    /// When the decoder's pull would end if it never had to wait for the prefill.
    pulled: f64,
    first_token: f64,
}

pub struct Run<'a> {
    cluster: &'a Cluster,
    workload: &'a Workload,
    router: Router,
    workers: Vec<Worker>,
    jobs: BTreeMap<usize, Job>,
    /// By time, whose bits sort as it does, and then in the order of scheduling.
    events: BTreeMap<(u64, u64), Event>,
    scheduled: u64,
    now: f64,
    tally: Tally,
}

impl<'a> Run<'a> {
    pub fn new(cluster: &'a Cluster, workload: &'a Workload) -> Self {
        let hardware = &cluster.hardware;
        let router = match cluster.routing {
            Routing::Hearth(policy) => Router::Hearth(Box::new(Scheduled::new(hardware, policy))),
            Routing::Local(baseline) => Router::Baseline(BaselineRouter::new(baseline, false)),
            Routing::Fetching(baseline) => Router::Baseline(BaselineRouter::new(baseline, true)),
        };
        let worker =
            |_| Worker::new(Memory::new(cluster, workload.block_tokens), hardware.worker_rates());
        let workers = (0..hardware.workers()).map(worker).collect();
        let (jobs, events, scheduled, now, tally) = Default::default();
        let mut run =
            Self { cluster, workload, router, workers, jobs, events, scheduled, now, tally };
        for (turn, time) in workload.openings(cluster.load) {
            run.schedule(time, Event::Arrived { turn, refusals: 0 });
        }
        run
    }

    /// Takes the next event. `false` if none is left.
    pub fn advance(&mut self) -> Result<bool, ClusterError> {
        let Some(((time, _), event)) = self.events.pop_first() else { return Ok(false) };
        self.now = f64::from_bits(time);
        if self.now > LAST_SECOND {
            return Err(ClusterError::Endless);
        }
        match event {
            Event::Arrived { turn, refusals } => self.arrive(turn, refusals),
            Event::Fetched { worker, turn, blocks } => self.enqueue(worker, turn, blocks),
            Event::Restored { worker, turn } => self.restored(worker, turn),
            Event::HandedOver { turn, prefiller } => self.handed_over(turn, prefiller),
            Event::Stepped { worker } => self.stepped(worker),
        }
        Ok(true)
    }

    pub fn late(&self) -> usize {
        self.tally.late()
    }

    pub fn outcome(self) -> Outcome {
        assert!(self.jobs.is_empty(), "a simulated turn never ended");
        self.tally.outcome(self.workers.iter().map(|worker| worker.prefilled_tokens).sum())
    }

    fn schedule(&mut self, time: f64, event: Event) {
        self.scheduled += 1;
        self.events.insert((time.to_bits(), self.scheduled), event);
    }

    fn arrive(&mut self, turn: usize, refusals: u32) {
        let prompt = self.workload.prompt(turn);
        if prompt.tokens + prompt.output_tokens > self.workers[0].memory.capacity_tokens() {
            self.tally.too_long();
            return self.follow(turn);
        }
        let route = match &mut self.router {
            Router::Hearth(scheduler) => scheduler.route(&prompt, &mut self.workers, self.now),
            Router::Baseline(router) => Ok(router.route(&prompt, &self.workers, self.now)),
        };
        let Route { decoder, prefiller, holders } = match route {
            Ok(route) => route,
            Err(retry_after) => return self.back_off(turn, refusals, retry_after),
        };
        let (prompt, worker) = (Rc::new(prompt), prefiller.unwrap_or(decoder));
        let (blocks, fetched) = self.fetch(worker, &prompt, &holders);
        let stage = if prefiller.is_some() { Stage::Prefill } else { Stage::Whole };
        let cached = prompt.cached_tokens(blocks);
        self.workers[worker].accept(Sequence::new(turn, stage, prompt.clone(), cached), self.now);
        if prefiller.is_some() {
            let sequence = Sequence::new(turn, Stage::Decode, prompt.clone(), prompt.tokens);
            self.workers[decoder].accept(sequence, self.now);
        }
        let [arrived, pulled, first_token] = [self.now; 3];
        let refused = refusals > 0;
        let job = Job { prompt, decoder, prefiller, refused, arrived, pulled, first_token };
        self.jobs.insert(turn, job);
        self.schedule(fetched, Event::Fetched { worker, turn, blocks });
    }

    /// The wait doubles without limit, so a turn is sent only a few times however long the overload
    /// lasts. Its jitter parts the turns that were refused together.
    fn back_off(&mut self, turn: usize, refusals: u32, retry_after: f64) {
        if refusals == 0 {
            self.tally.refused();
        }
        let wait = retry_after.max(f64::from(refusals).exp2() * (1.0 + spread(turn)));
        self.schedule(self.now + wait, Event::Arrived { turn, refusals: refusals + 1 });
    }

    /// Books the links for what `holders` have beyond the worker's own blocks, dealt out evenly.
    /// Returns how many blocks it will have, and when.
    fn fetch(&mut self, worker: usize, prompt: &Prompt, holders: &[usize]) -> (usize, f64) {
        let mut blocks = self.workers[worker].memory.held(prompt).blocks;
        let holders = holders.iter().map(|&one| (one, self.workers[one].memory.held(prompt)));
        let mut holders: Vec<_> = holders.collect();
        holders.sort_by_key(|(_, held)| held.blocks);
        let (longest, mut done) = (holders.last().map_or(0, |(_, held)| held.blocks), self.now);
        for (left, (holder, held)) in (1..=holders.len()).rev().zip(&holders) {
            let end = held.blocks.min(blocks + longest.saturating_sub(blocks).div_ceil(left));
            let on_disk = end.saturating_sub(blocks.max(held.blocks - held.on_disk));
            let seconds = prompt.tokens_in(on_disk) as f64 * self.cluster.hardware.rates.nvme_token;
            let read = self.workers[*holder].nvme.carry(self.now, seconds);
            let sent = self.send(*holder, worker, prompt.tokens_in(end.saturating_sub(blocks)));
            blocks = blocks.max(end);
            done = done.max(read).max(sent);
        }
        (blocks, done)
    }

    fn send(&mut self, from: usize, to: usize, tokens: u64) -> f64 {
        self.tally.fetched_tokens += tokens;
        let seconds = tokens as f64 * self.cluster.hardware.rates.peer_token;
        let sent = self.workers[from].sending.carry(self.now, seconds);
        sent.max(self.workers[to].receiving.carry(self.now, seconds))
    }

    fn enqueue(&mut self, worker: usize, turn: usize, blocks: usize) {
        self.workers[worker].memory.receive(&self.jobs[&turn].prompt, blocks, self.now);
        self.workers[worker].enqueue(turn, self.now);
        self.admit(worker);
    }

    fn admit(&mut self, worker: usize) {
        while let Some((turn, restored)) = self.workers[worker].admit(self.now) {
            self.schedule(restored, Event::Restored { worker, turn });
        }
    }

    fn restored(&mut self, worker: usize, turn: usize) {
        let Job { ref prompt, decoder, prefiller, .. } = self.jobs[&turn];
        if prefiller == Some(worker) {
            let held = self.workers[decoder].memory.held(prompt);
            let pulled = self.send(worker, decoder, prompt.tokens - prompt.tokens_in(held.blocks));
            self.jobs.entry(turn).and_modify(|job| job.pulled = pulled);
        } else if prefiller.is_some() {
            // The token was sampled earlier, but the reply cannot go on before now.
            self.jobs.entry(turn).and_modify(|job| job.first_token = self.now);
        }
        self.workers[worker].run(turn);
        self.step(worker);
    }

    fn handed_over(&mut self, turn: usize, prefiller: usize) {
        self.workers[prefiller].release(turn);
        self.admit(prefiller);
        let job = &self.jobs[&turn];
        self.enqueue(job.decoder, turn, job.prompt.blocks.len());
    }

    fn step(&mut self, worker: usize) {
        if let Some(seconds) = self.workers[worker].begin_step() {
            self.schedule(self.now + seconds, Event::Stepped { worker });
        }
    }

    fn stepped(&mut self, worker: usize) {
        for progress in self.workers[worker].end_step(self.now) {
            match progress {
                Progress::Prefilled(turn, Stage::Prefill) => {
                    let (job, rates) = (&self.jobs[&turn], self.cluster.hardware.rates);
                    let last_chunk = job.prompt.tokens.min(rates.chunk_tokens) as f64;
                    let pulled = job.pulled.max(self.now + last_chunk * rates.peer_token);
                    self.schedule(pulled, Event::HandedOver { turn, prefiller: worker });
                }
                Progress::Prefilled(turn, _) => {
                    self.jobs.entry(turn).and_modify(|job| job.first_token = self.now);
                }
                Progress::Replied(turn) => self.replied(worker, turn),
            }
        }
        self.step(worker);
    }

    fn replied(&mut self, worker: usize, turn: usize) {
        if let Some(Job { prompt, prefiller, refused, arrived, first_token, .. }) =
            self.jobs.remove(&turn)
        {
            let ttft = (!refused).then_some(first_token - arrived);
            self.tally.replied(&prompt, ttft, self.now - first_token, prefiller.is_some());
            for told in prefiller.into_iter().chain([worker]) {
                self.workers[told].memory.end_turn(turn, &prompt, self.now);
            }
        }
        self.workers[worker].release(turn);
        self.admit(worker);
        self.follow(turn);
    }

    fn follow(&mut self, ended: usize) {
        for (turn, pause) in self.workload.followers(ended) {
            self.schedule(self.now + pause, Event::Arrived { turn, refusals: 0 });
        }
    }
}
