//! Timing an engine's prefill and decode through its own queue, with no server.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use hearth_engine::{Engine, Event, Request, Stage};
use hearth_kvstore::{Scope, Token};
use tokio::sync::mpsc::Receiver;

/// Decode steps that are timed, and the ones before them in which the batch fills.
pub const TIMED_STEPS: usize = 64;
pub const WARM_STEPS: usize = 4;

pub struct Stopwatch {
    pub engine: Engine,
    requests_made: u64,
}

/// A greedy request for one token. It shares blocks only with those of the same `epoch`.
pub fn request(engine: &Engine, tokens: usize, epoch: u64) -> Request {
    let vocabulary = engine.spec().vocabulary;
    let prompt = (0..tokens).map(|position| (position * 7919 % vocabulary) as Token).collect();
    Request::new(prompt, Scope { purge_epoch: epoch, ..Scope::new("bench") }, 1)
}

/// The middle one of several runs, in seconds.
pub fn median(
    repeats: usize,
    mut time: impl FnMut() -> anyhow::Result<Duration>,
) -> anyhow::Result<f64> {
    let mut times = (0..repeats).map(|_| time()).collect::<Result<Vec<_>, _>>()?;
    times.sort_unstable();
    Ok(times[repeats / 2].as_secs_f64())
}

impl Stopwatch {
    pub fn new(engine: Engine) -> Self {
        Self { engine, requests_made: 0 }
    }

    /// A request that shares no block with any before it.
    pub fn fresh_request(&mut self, tokens: usize) -> Request {
        self.requests_made += 1;
        request(&self.engine, tokens, self.requests_made)
    }

    /// Fresh requests whose prompts have been computed.
    pub fn warm_batch(&mut self, batch: usize, tokens: usize) -> anyhow::Result<Vec<Request>> {
        let warm = |_| {
            let request = self.fresh_request(tokens);
            self.time_first_token(request.clone()).map(|_| request)
        };
        (0..batch).map(warm).collect()
    }

    pub fn time_prefill(&mut self, tokens: usize) -> anyhow::Result<Duration> {
        let request = self.fresh_request(tokens);
        self.time_first_token(request)
    }

    fn time_first_token(&self, request: Request) -> anyhow::Result<Duration> {
        let started = Instant::now();
        skip_tokens(&mut self.engine.submit(request, Stage::Whole)?, 1)?;
        Ok(started.elapsed())
    }

    /// Times [`TIMED_STEPS`] of the last sequence to join, while all the others are still running.
    pub fn time_decode(&self, requests: &[Request]) -> anyhow::Result<Duration> {
        let unending = |request: &Request| Request { max_tokens: usize::MAX, ..request.clone() };
        let submit = |request| self.engine.submit(unending(request), Stage::Whole);
        let mut streams = requests.iter().map(submit).collect::<Result<Vec<_>, _>>()?;
        // Requests may join in any order, and a step counts only if all of them are in it.
        streams.iter_mut().try_for_each(|stream| skip_tokens(stream, 1))?;
        let last = streams.last_mut().context("the batch is empty")?;
        while last.try_recv().is_ok() {}
        skip_tokens(last, WARM_STEPS - 1)?;
        let started = Instant::now();
        skip_tokens(last, TIMED_STEPS)?;
        Ok(started.elapsed())
    }
}

fn skip_tokens(events: &mut Receiver<Event>, count: usize) -> anyhow::Result<()> {
    let tokens = std::iter::from_fn(|| events.blocking_recv())
        .filter(|event| matches!(event, Event::Token(_)));
    if tokens.take(count).count() < count {
        bail!("the engine ended a reply early");
    }
    Ok(())
}
