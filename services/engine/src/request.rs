//! What the engine is asked, and what it answers.

use std::{collections::BTreeMap, sync::Arc};

use hearth_kvstore::{BlockId, Scope, Splice, Tier, Token};
use llguidance::Matcher;

use crate::{
    lease::Lease,
    sampler::{Sampled, Sampling},
};

/// One generation.
#[derive(Clone)]
pub struct Request {
    /// The prompt, which has at least one token.
    pub prompt: Vec<Token>,
    /// Whose blocks it reads and writes.
    pub scope: Scope,
    /// The ids of the prompt's leading whole blocks, which are trusted. If there are none, the
    /// engine derives them.
    pub ids: Arc<[BlockId]>,
    /// KV to take from another chain. Its record must be the last of the scope's edits.
    pub splice: Option<Splice>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// 0 only fills the cache. The window and the pool's size may end a reply sooner.
    pub max_tokens: usize,
    /// Tokens that end the reply.
    pub stop_tokens: Vec<Token>,
    /// A later turn of a running session. It goes before new sessions when room is short.
    pub continuing: bool,
    /// Nobody waits for it. It runs, and holds blocks, only while the engine has no other request.
    pub idle: bool,
    /// How many of the prompt's last tokens are the reply's own, written on another worker.
    pub generated_tokens: usize,
    /// The grammar of the reply, standing after those tokens.
    pub grammar: Option<Matcher>,
}

impl Request {
    /// A new session's request for a greedy reply, with no stop tokens and no grammar.
    pub fn new(prompt: Vec<Token>, scope: Scope, max_tokens: usize) -> Self {
        Self {
            prompt,
            scope,
            ids: Arc::default(),
            splice: None,
            sampling: Sampling::GREEDY,
            max_tokens,
            stop_tokens: Vec::new(),
            continuing: false,
            idle: false,
            generated_tokens: 0,
            grammar: None,
        }
    }
}

/// The part of a request that one engine runs.
pub enum Stage {
    /// Sends [`Event::Prompt`], the tokens and [`Event::Finished`].
    Whole,
    /// Sends [`Event::Progress`], [`Event::Prompt`], the first token if any, and [`Event::HandOff`].
    Prefill,
    /// Continues after a [`Stage::Prefill`]. Sends the later tokens and [`Event::Finished`].
    Decode {
        /// The token that the prefill sampled.
        first_token: Option<Token>,
        /// The prompt's blocks, kept from eviction until the request runs. Any that are missing
        /// are computed again.
        lease: Lease,
    },
}

/// A step of an answer. If the events stop before the stage's last one, the engine failed.
pub enum Event {
    /// This many of the prompt's leading whole blocks can be read through the pool. The count only
    /// rises, and starts with the cached prefix.
    Progress(usize),
    /// The prompt has been computed.
    Prompt(Usage),
    /// The next token.
    Token(Sampled),
    /// The prompt's blocks, the partial last one included.
    HandOff(Lease),
    /// The reply is whole, and its blocks are in the pool.
    Finished(Finish),
    /// The reply's grammar allows no next token, for this cause. It would fail on any engine.
    DeadEnd(String),
}

/// Where a prompt's KV came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// The tokens that were not computed, by the tier that held them.
    pub cached_tokens: BTreeMap<Tier, usize>,
    /// How many of the cached tokens the request's splice supplied.
    pub carried_tokens: usize,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model wrote a stop token.
    Stop,
    /// The reply reached `max_tokens`, the window or the pool's size.
    Length,
}

/// Why a request was not accepted.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// It can never be served.
    #[error("{0}")]
    Invalid(String),
    /// It cannot be served unless it is shortened.
    #[error("the prompt has {tokens} tokens, and {bound} leaves room for at most {most}")]
    TooLong {
        /// The prompt's length.
        tokens: usize,
        /// The longest prompt that fits.
        most: usize,
        /// What it does not fit in.
        bound: &'static str,
    },
    /// It may be sent again later.
    #[error("the worker has too many requests waiting")]
    Busy,
}
