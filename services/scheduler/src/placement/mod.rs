//! Chooses the workers for one prompt: a synchronous function of the fleet and the time.
//!
//! Each placement is counted against its workers before the next is made. Nothing is allocated for
//! a worker that is not chosen.

mod choice;
mod flights;
mod forecast;
mod holders;
mod request;

use std::time::{Duration, Instant};

use hearth_cluster::{Role, ServedModel};
pub use holders::Holder;
use parking_lot::Mutex;
pub use request::{Disaggregate, Placement, Policy, Refusal, Request};

use self::{
    choice::{Choice, Offer, Plan, Standing},
    flights::{Flights, Shared},
    forecast::Candidate,
};
use crate::{
    Fleet, Held, Matches, Rates, View, Worker,
    admission::{Admission, Applicant, Latency},
    load::{Attempt, Work},
};

/// A worker takes its full share once it is this old, or as old as the oldest.
const SLOW_START: Duration = Duration::from_secs(30);
/// How much dearer each request that it already has makes a worker that has only just started.
const COLD_HANDICAP: f64 = 4.0;
/// How much dearer the worker that was chosen last is for a new session. Sessions stay, so they
/// are dealt out even while every worker is idle, and one is a little faster than the rest.
const DEALING_HANDICAP: f64 = 0.25;
/// A pool that is this full evicts to take a session, and one that is at most this full is roomy.
const FULL: f32 = 0.9;
const ROOMY: f32 = 0.5;
/// Keeps the sum of a time and a prediction in range, whatever a worker reports.
const LONGEST_PREDICTION: Duration = Duration::from_secs(24 * 60 * 60);

/// Placement and admission.
pub struct Placer(Mutex<Memory>);

/// What is remembered between requests, besides each worker's load.
#[derive(Default)]
struct Memory {
    disaggregate: Disaggregate,
    admission: Admission,
    flights: Flights,
    placements: u64,
    /// For each worker in the view, what it is computing of the prompt at hand.
    in_flight: Vec<Shared>,
}

/// What the workers of one model have in common.
struct Survey {
    /// Stands in for a worker that has measured nothing.
    rates: Rates,
    oldest: Instant,
    /// One that decodes has no request and a roomy pool.
    has_idle_room: bool,
}

impl Placer {
    /// A placer that has placed nothing yet.
    pub fn new(policy: Policy) -> Self {
        let admission = Admission::new(policy.targets);
        Self(Mutex::new(Memory {
            disaggregate: policy.disaggregate,
            admission,
            ..Memory::default()
        }))
    }

    /// Chooses workers for `request` and counts it against them, or refuses it.
    pub fn place(
        &self,
        fleet: &Fleet,
        request: &Request,
        now: Instant,
    ) -> Result<Placement, Refusal> {
        let mut matches = Matches::default();
        // The match takes no lock, so callers overlap in it.
        let mut view = fleet.view(request.blocks, &mut matches);
        self.0.lock().place(&mut view, request, now)
    }
}

impl Memory {
    fn place(
        &mut self,
        view: &mut View,
        request: &Request,
        now: Instant,
    ) -> Result<Placement, Refusal> {
        let survey = survey(view, request, now);
        let best_copy = holders::best_copy(view, request, &survey.rates);
        self.find_flights(view, request, now);

        let mut choice = Choice::new(request, best_copy);
        for (position, worker) in view.workers().iter().enumerate() {
            let takes_turns = worker.member.role != Role::Store && !worker.member.draining;
            if takes_turns && request.is_for_model_of(worker) && !request.avoids(worker) {
                let offer = self.offer(view, position, request, &survey, best_copy, now);
                choice.consider(&offer, worker.load.last_chosen);
            }
        }
        let mode = if request.idle { Disaggregate::Never } else { self.disaggregate };
        let plan = choice.best(mode).ok_or(Refusal::NoWorker)?;

        let address = |offer: &Offer| view.workers()[offer.position].member.address.clone();
        let ttft = Duration::try_from_secs_f64(plan.ttft).unwrap_or(LONGEST_PREDICTION);
        let mut placement = Placement {
            decoder: address(&plan.decoder),
            prefiller: plan.prefiller.as_ref().map(address),
            matched_blocks: plan.first().candidate.held.blocks,
            holders: Vec::new(),
            ttft: ttft.min(LONGEST_PREDICTION),
        };
        if request.prompt_tokens == 0 {
            return Ok(placement);
        }
        let prefill = plan.first().prefill;
        if !request.idle {
            self.admission.admit(&applicant(view, request, &plan), now)?;
            self.placements += 1;
            self.count(view, request, &plan, now);
            let prefiller = placement.prefiller.as_ref().unwrap_or(&placement.decoder);
            self.flights.add(
                prefiller,
                request.blocks,
                prefill.reused_blocks,
                now + placement.ttft,
            );
        }
        if prefill.fetches {
            let own_blocks = placement.matched_blocks;
            placement.holders =
                holders::name(view, request, best_copy, own_blocks, self.placements);
        }
        Ok(placement)
    }

    fn find_flights(&mut self, view: &View, request: &Request, now: Instant) {
        let workers = view.workers();
        self.in_flight.clear();
        self.in_flight.resize(workers.len(), Shared::default());
        for (address, shared) in self.flights.sharing(request.blocks, now) {
            let found = workers.binary_search_by_key(&address, |worker| &worker.member.address);
            // A worker with no prompt left has finished that one, or has lost it.
            if let Ok(position) = found
                && workers[position].load.work().prefills > 0
                && shared.blocks > self.in_flight[position].blocks
            {
                self.in_flight[position] = shared;
            }
        }
    }

    fn offer(
        &self,
        view: &View,
        position: usize,
        request: &Request,
        survey: &Survey,
        best_copy: Held,
        now: Instant,
    ) -> Offer {
        let worker = &view.workers()[position];
        let candidate = Candidate {
            role: worker.member.role,
            held: view.held(worker),
            in_flight: self.in_flight[position],
            work: worker.load.work(),
            capacity_tokens: worker.load.capacity_tokens,
            rates: worker.load.rates.completed(&survey.rates),
        };
        let prefill = candidate.prefill(request, best_copy);
        let mut decode = candidate.decode(request);
        // Otherwise the first worker to hold a common system prompt would draw every session of a
        // quiet cluster, and evict them while other pools stay empty.
        let is_at_home = request.continuing && 2 * candidate.held.blocks >= request.blocks.len();
        if survey.has_idle_room && worker.load.pool_fill >= FULL && !is_at_home {
            decode.charge += candidate.rates.prefill(0, request.prompt_tokens);
        }
        let inter_token = Latency { loaded: decode.inter_token, alone: decode.inter_token_alone };
        let longest_tokens = worker.member.model.as_ref().map(ServedModel::longest_tokens);
        let is_too_small = (1..request.prompt_tokens).contains(&candidate.capacity_tokens)
            || longest_tokens.is_some_and(|tokens| tokens as u64 <= request.prompt_tokens);
        let standing = if is_too_small {
            Standing::TooSmall
        } else if worker.unreachable() {
            Standing::Unreachable
        } else if self.admission.is_crowded(inter_token) {
            Standing::Crowded
        } else {
            Standing::Good
        };

        let mut handicap = 1.0;
        let requests = candidate.work.requests();
        // A fork belongs with the worker that is computing its prefix, however new that is.
        let is_fork = 2 * candidate.in_flight.blocks > request.blocks.len();
        if requests > 0 && worker.joined() > survey.oldest && !is_fork {
            handicap += COLD_HANDICAP * coldness(worker, survey, now) * requests as f64;
        }
        if let Some(last_chosen) = worker.load.last_chosen
            && !request.continuing
        {
            handicap += DEALING_HANDICAP / (self.placements.saturating_sub(last_chosen) + 1) as f64;
        }
        Offer { position, pool: worker.pool(), standing, candidate, prefill, decode, handicap }
    }

    fn count(&self, view: &mut View, request: &Request, plan: &Plan, now: Instant) {
        let attempt = Attempt::new(request.attempt_id);
        let mut count = |offer: &Offer, work| {
            let load = &mut view.workers_mut()[offer.position].load;
            load.place(attempt, work, now);
            load.last_chosen = Some(self.placements);
        };
        let (tokens, backlog_seconds) = (request.prompt_tokens, plan.first().prefill.compute);
        let held = Work { committed_tokens: tokens, ..Work::default() };
        count(plan.first(), Work { prefills: 1, backlog_seconds, ..held });
        if plan.prefiller.is_some() {
            count(&plan.decoder, Work { decodes: 1, decode_context_tokens: tokens, ..held });
        }
    }
}

/// Surveys the workers of the request's model, and drops the placements that they will never
/// report.
fn survey(view: &mut View, request: &Request, now: Instant) -> Survey {
    let (mut measured, mut oldest, mut has_idle_room) = (None, now, false);
    for worker in view.workers_mut().iter_mut().filter(|worker| request.is_for_model_of(worker)) {
        worker.load.expire(now);
        oldest = oldest.min(worker.joined());
        has_idle_room |= worker.load.pool_fill <= ROOMY
            && worker.load.work().requests() == 0
            && worker.member.role.decodes()
            && !(worker.member.draining || worker.unreachable());
        if measured.is_none() && worker.load.rates.is_measured() {
            measured = Some(worker.load.rates);
        }
    }
    Survey { rates: measured.unwrap_or_default().completed(&Rates::GUESS), oldest, has_idle_room }
}

/// From 1 for a worker that has just joined a running cluster, down to 0.
fn coldness(worker: &Worker, survey: &Survey, now: Instant) -> f64 {
    let age = |joined| now.saturating_duration_since(joined).min(SLOW_START);
    age(survey.oldest).saturating_sub(age(worker.joined())).div_duration_f64(SLOW_START)
}

fn applicant<'a>(view: &View, request: &Request<'a>, plan: &Plan) -> Applicant<'a> {
    let (first, decoder) = (plan.first(), &plan.decoder);
    let is_measured = |offer: &Offer| view.workers()[offer.position].load.rates.is_measured();
    let decode = decoder.decode;
    Applicant {
        tenant: request.tenant,
        continuing: request.continuing,
        refusable: !request.resuming && (is_measured(first) || is_measured(decoder)),
        ttft: Latency { loaded: plan.ttft, alone: plan.ttft_alone },
        inter_token: Latency { loaded: decode.inter_token, alone: decode.inter_token_alone },
        requests_ahead: first.candidate.work.requests().max(decoder.candidate.work.requests()),
        lacks_room: plan.lacks_room,
        lost_its_prefix: first.prefill.reused_blocks < request.blocks.len() / 4,
        work_seconds: first.prefill.compute + decoder.candidate.reply_work(request),
    }
}

#[cfg(test)]
mod tests;
