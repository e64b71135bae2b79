//! Admission, progress, load and failed steps, with the test deciding when and how each step ends.

use std::{
    sync::mpsc::{Receiver, Sender, channel},
    thread,
    time::{Duration, Instant},
};

use hearth_kvstore::{Chain, Pool};

use super::{
    random_tokens,
    requests::{B, Reply, assert_nothing_stays_pinned, eventually, request, run},
    sim,
};
use crate::{
    Engine, Event, Lease, Refusal, Request, Sampled, Spec, Stage, StepError,
    admission::{Admission, HEAD_START, Lane},
    batch::{Carry, Span},
    load::{Census, StepCost},
    runner::{Draw, Runner},
    sequence::Sequence,
    sim::Sim,
};

/// Tells the test each step's token counts, and waits for its verdict. It runs freely once the test
/// has let go.
struct Gated {
    sim: Sim,
    steps: Sender<Vec<usize>>,
    verdicts: Receiver<Result<(), StepError>>,
}

struct Gate {
    steps: Receiver<Vec<usize>>,
    verdicts: Sender<Result<(), StepError>>,
}

impl Runner for Gated {
    fn spec(&self) -> Spec {
        self.sim.spec()
    }

    fn expected_cost(&self) -> StepCost {
        self.sim.expected_cost()
    }

    fn step(&mut self, spans: &mut [Span], draws: &[Draw]) -> Result<Vec<Sampled>, StepError> {
        let _ = self.steps.send(spans.iter().map(|span| span.tokens.len()).collect());
        let sampled = self.sim.step(spans, draws);
        self.verdicts.recv().unwrap_or(Ok(())).and(sampled)
    }

    fn carry(&mut self, carry: &mut Carry) -> Result<(), StepError> {
        self.sim.carry(carry)
    }
}

impl Gate {
    fn next_step(&self) -> Vec<usize> {
        self.steps.recv_timeout(Duration::from_secs(60)).unwrap()
    }

    fn end_step(&self, verdict: Result<(), StepError>) {
        self.verdicts.send(verdict).unwrap();
    }

    fn pass(&self, counts: &[usize]) {
        assert_eq!(self.next_step(), counts);
        self.end_step(Ok(()));
    }
}

fn gated(settings: &str, blocks: usize) -> (Engine, Gate) {
    let ((to_test, steps), (verdicts, from_test)) = (channel(), channel());
    let runner = Gated { sim: sim::runner(settings), steps: to_test, verdicts: from_test };
    (Engine::run(runner, sim::pool(4096, blocks)).unwrap(), Gate { steps, verdicts })
}

#[test]
fn a_prefill_reports_readable_blocks_as_it_goes_and_the_decode_computes_one_row() {
    let (engine, gate) = gated("chunk=64", 16);
    let request = request(&random_tokens(6 * B - 2, 1), 2);
    let warming = engine.submit(self::request(&request.prompt[..2 * B], 0), Stage::Whole).unwrap();
    gate.pass(&[2 * B]);
    Reply::read(warming);

    let keys = Chain::new(engine.key_root(), request.scope.clone()).keys(&request.prompt);
    let ids: Vec<_> = keys.iter().map(|key| key.id()).collect();
    let mut events = engine.submit(request.clone(), Stage::Prefill).unwrap();
    for readable in [2, 3] {
        assert!(
            matches!(events.blocking_recv(), Some(Event::Progress(count)) if count == readable)
        );
        assert_eq!(engine.hold(&ids).ids(), &ids[..readable]);
        gate.pass(&[63]);
    }
    let Reply { progress, lease, tokens, .. } = Reply::read(events);
    assert_eq!((progress, lease.ids()), (vec![5], &ids[..]));
    drop(std::iter::from_fn(|| engine.pool().allocate().ok()).collect::<Vec<_>>());

    let stage = Stage::Decode { first_token: Some(tokens[0].token), lease };
    let events = engine.submit(request, stage).unwrap();
    gate.pass(&[1]);
    assert_eq!(Reply::read(events).tokens.len(), 1);
    assert_nothing_stays_pinned(&engine);
}

#[test]
fn load_counts_what_runs_and_what_waits_until_its_reader_leaves() {
    let (engine, gate) = gated("token=1e-4", 10);
    let running = engine.submit(request(&random_tokens(5 * B, 1), 9), Stage::Whole).unwrap();
    assert_eq!(gate.next_step(), [5 * B]);
    let waiting = engine.submit(request(&random_tokens(7 * B, 2), 9), Stage::Whole).unwrap();
    let load = engine.load();
    assert_eq!((load.prefills, load.decodes), (2, 0));
    assert_eq!((load.capacity_tokens, load.committed_tokens), (10 * B, 12 * B));
    assert!((load.backlog_seconds / (12.0 * B as f64 * 1e-4) - 1.0).abs() < 0.01, "{load:?}");

    drop(waiting);
    eventually("the queue is empty", || engine.load().prefills == 1);
    gate.end_step(Ok(()));
    assert_eq!(gate.next_step(), [1]);
    let load = engine.load();
    assert_eq!((load.prefills, load.decodes, load.decode_context_tokens), (0, 1, 5 * B + 1));
    assert_eq!((load.backlog_seconds, load.committed_tokens), (0.0, 6 * B));

    let _again = engine.submit(request(&random_tokens(5 * B + 1, 1), 1), Stage::Whole).unwrap();
    let load = engine.load();
    assert!(load.backlog_seconds < 10.0 * load.rates.token + load.rates.step, "{load:?}");
    drop((running, gate));
    assert_nothing_stays_pinned(&engine);
}

#[test]
fn running_sessions_overtake_new_ones_but_not_for_ever() {
    let (pool, root) = (sim::pool(4096, 8), sim::runner("").spec().key_root);
    let (mut admission, census, start) = (Admission::default(), Census::default(), Instant::now());
    let arrivals = [
        (Lane::New, Duration::ZERO),
        (Lane::Continuing, HEAD_START / 2),
        (Lane::Continuing, HEAD_START * 2),
        (Lane::Resuming, HEAD_START * 3),
    ];
    let mut readers = Vec::new();
    for (length, (lane, delay)) in (1..).zip(arrivals) {
        let request = request(&random_tokens(length, 1), 1);
        let (sequence, reader) = Sequence::new(request, Stage::Whole, root, &census);
        admission.push(sequence.unwrap(), lane, start + delay);
        readers.push(reader);
    }
    let admitted = std::iter::from_fn(|| admission.admit::<Pool>(&pool, &census));
    assert_eq!(admitted.map(|active| active.pending()).collect::<Vec<_>>(), [4, 2, 1, 3]);
}

#[test]
fn a_turn_that_continues_gets_the_room_first() {
    let (engine, gate) = gated("", 8);
    let submit = |tokens, continuing| {
        let request = Request { continuing, ..request(&random_tokens(tokens, tokens as u64), 1) };
        engine.submit(request, Stage::Whole).unwrap()
    };
    let _first = submit(200, false);
    assert_eq!(gate.next_step(), [200]);
    let _waiting = [submit(201, false), submit(202, true)];
    gate.end_step(Ok(()));
    gate.pass(&[202]);
    gate.pass(&[201]);
}

#[test]
fn forks_short_enough_to_share_a_step_still_compute_their_prefix_once() {
    let (engine, gate) = gated("", 32);
    let _first = engine.submit(request(&[0], 1), Stage::Whole).unwrap();
    assert_eq!(gate.next_step(), [1]);
    let fork = |last| request(&[&random_tokens(2 * B, 1)[..], &[last; 5]].concat(), 1);
    let forks = [1, 2, 3].map(|last| engine.submit(fork(last), Stage::Whole).unwrap());
    drop(gate);
    assert_eq!(forks.map(|events| Reply::read(events).cached()), [0, 2 * B, 2 * B]);
}

#[test]
fn a_step_out_of_memory_is_retried_smaller_and_a_failed_one_publishes_nothing() {
    let (engine, gate) = gated("", 16);
    let fitting = request(&random_tokens(4 * B, 1), 1);
    let events = engine.submit(fitting.clone(), Stage::Whole).unwrap();
    assert_eq!(gate.next_step(), [4 * B]);
    gate.end_step(Err(StepError::OutOfMemory));
    gate.pass(&[2 * B]);
    gate.pass(&[2 * B]);
    assert_eq!(Reply::read(events).tokens, run(&sim::engine("", 16), &fitting).tokens);

    for error in [StepError::Failed("a fault".into()), StepError::Lost("no device".into())] {
        let used = engine.pool().usage();
        let events = engine.submit(request(&random_tokens(3 * B, 2), 1), Stage::Whole).unwrap();
        assert_eq!(gate.next_step(), [3 * B]);
        gate.end_step(Err(error));
        assert_eq!(Reply::read(events).finish, None);
        assert_eq!(engine.pool().usage(), used);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(engine.failed());
}

#[test]
fn a_prefill_that_is_aborted_leaves_only_what_it_had_computed() {
    let (engine, gate) = gated("chunk=50", 16);
    let request = request(&random_tokens(200, 1), 8);
    let events = engine.submit(request.clone(), Stage::Prefill).unwrap();
    gate.pass(&[50]);
    assert_eq!(gate.next_step(), [50]);
    drop((events, gate));
    assert_nothing_stays_pinned(&engine);
    let reply = run(&engine, &request);
    assert_eq!(reply.cached(), 100);
    assert_eq!(reply.tokens, run(&sim::engine("", 16), &request).tokens);
}

#[test]
fn a_full_queue_refuses_new_requests_and_takes_one_that_has_begun() {
    let (engine, gate) = gated("", 8);
    let submit = |stage| engine.submit(request(&random_tokens(200, 1), 9), stage);
    let running = engine.submit(request(&random_tokens(200, 2), 9), Stage::Whole).unwrap();
    gate.next_step();
    let waiting: Vec<_> = (0..1024).map(|_| submit(Stage::Whole).unwrap()).collect();
    assert!(matches!(submit(Stage::Whole), Err(Refusal::Busy)));
    assert!(submit(Stage::Decode { first_token: Some(1), lease: Lease::default() }).is_ok());
    drop((running, waiting, gate));
    assert_nothing_stays_pinned(&engine);
}

#[test]
fn decodes_out_of_memory_preempt_the_newest_which_resumes_with_the_same_tokens() {
    let (engine, gate) = gated("", 64);
    let requests = [1, 2].map(|seed| request(&random_tokens(10, seed), 900));
    let streams = requests.clone().map(|request| engine.submit(request, Stage::Whole).unwrap());
    while gate.next_step() != [1, 1] {
        thread::sleep(Duration::from_millis(50));
        gate.end_step(Ok(()));
    }
    gate.end_step(Err(StepError::OutOfMemory));
    gate.pass(&[1]);
    drop(gate);
    for (events, request) in streams.into_iter().zip(&requests) {
        assert_eq!(Reply::read(events).tokens, run(&sim::engine("", 64), request).tokens);
    }
}

#[test]
fn idle_work_takes_short_steps_and_gives_a_live_request_its_room_and_every_step() {
    let (engine, gate) = gated("chunk=256", 10);
    let background = Request { idle: true, ..request(&random_tokens(6 * B, 1), 3) };
    let idle = engine.submit(background.clone(), Stage::Whole).unwrap();
    (0..3).for_each(|_| gate.pass(&[B]));
    assert_eq!(gate.next_step(), [B]);
    let load = engine.load();
    assert_eq!((load.prefills, load.committed_tokens, load.backlog_seconds), (0, 0, 0.0));

    let live = engine.submit(request(&random_tokens(7 * B, 2), 3), Stage::Whole).unwrap();
    gate.end_step(Ok(()));
    [7 * B, 1, 1].into_iter().for_each(|tokens| gate.pass(&[tokens]));
    assert_eq!(Reply::read(live).tokens.len(), 3);
    drop(gate);
    assert_eq!(Reply::read(idle).tokens, run(&sim::engine("", 10), &background).tokens);
    assert_nothing_stays_pinned(&engine);
}
