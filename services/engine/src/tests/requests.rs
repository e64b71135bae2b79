//! Sending requests to a running engine, and reading its replies.

use std::{
    thread,
    time::{Duration, Instant},
};

use hearth_kvstore::{BLOCK_TOKENS, Token};
use tokio::sync::mpsc::Receiver;

use super::serving::scope;
use crate::{Engine, Event, Finish, Lease, Load, Request, Sampled, Sampling, Stage, Usage};

pub const B: usize = BLOCK_TOKENS;

pub fn request(prompt: &[Token], max_tokens: usize) -> Request {
    let sampling =
        Sampling { temperature: 1.0, seed: 3, top_logprobs: Some(3), ..Sampling::GREEDY };
    Request { sampling, ..Request::new(prompt.to_vec(), scope("a"), max_tokens) }
}

#[derive(Default)]
pub struct Reply {
    pub usage: Usage,
    pub tokens: Vec<Sampled>,
    pub lease: Lease,
    pub progress: Vec<usize>,
    pub finish: Option<Finish>,
}

impl Reply {
    pub fn read(mut events: Receiver<Event>) -> Self {
        let mut reply = Self::default();
        while let Some(event) = events.blocking_recv() {
            match event {
                Event::Prompt(usage) => reply.usage = usage,
                Event::Token(token) => reply.tokens.push(token),
                Event::Progress(blocks) => reply.progress.push(blocks),
                Event::HandOff(lease) => reply.lease = lease,
                Event::Finished(finish) => reply.finish = Some(finish),
                Event::DeadEnd(cause) => panic!("{cause}"),
            }
        }
        reply
    }

    pub fn cached(&self) -> usize {
        self.usage.cached_tokens.values().sum()
    }
}

pub fn run(engine: &Engine, request: &Request) -> Reply {
    Reply::read(engine.submit(request.clone(), Stage::Whole).unwrap())
}

pub fn run_apart(prefiller: &Engine, decoder: &Engine, request: &Request) -> Vec<Sampled> {
    let Reply { mut tokens, lease, .. } =
        Reply::read(prefiller.submit(request.clone(), Stage::Prefill).unwrap());
    assert_eq!(lease.ids().len(), request.prompt.len().div_ceil(B));
    let stage = Stage::Decode { first_token: Some(tokens[0].token), lease };
    tokens.extend(Reply::read(decoder.submit(request.clone(), stage).unwrap()).tokens);
    tokens
}

pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never true: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn assert_nothing_stays_pinned(engine: &Engine) {
    eventually("nothing is pinned or counted", || {
        let Load { prefills, decodes, committed_tokens, .. } = engine.load();
        let is_free = engine.pool().usage().iter().all(|tier| tier.pinned_bytes == 0);
        is_free && prefills + decodes + committed_tokens == 0
    });
}
