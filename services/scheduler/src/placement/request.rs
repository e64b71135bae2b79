//! What placement is asked, and what it answers.

use std::time::Duration;

use hearth_kvstore::{BLOCK_TOKENS, BlockId, KeyRoot};

use super::Holder;
use crate::{Overload, Targets, Worker};

/// When a prompt is prefilled by another worker than the one that decodes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Disaggregate {
    /// When much of the prompt must be computed, and two workers cost less than one.
    #[default]
    Auto,
    /// Whenever there is another worker that prefills.
    Always,
    /// Decoders prefill for themselves.
    Never,
}

/// What an operator sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Whether one turn may use two workers.
    pub disaggregate: Disaggregate,
    /// The latencies beyond which requests are refused.
    pub targets: Targets,
}

/// One prompt to place.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The id of each whole block of the prompt.
    pub blocks: &'a [BlockId],
    /// How many tokens an id stands for. A simulation may use larger blocks than the pool does.
    pub block_tokens: u64,
    /// Zero asks only whether any worker decodes.
    pub prompt_tokens: u64,
    /// The most tokens in the reply.
    pub max_tokens: u64,
    /// `None` takes any model.
    pub key_root: Option<KeyRoot>,
    /// Whose share it uses.
    pub tenant: &'a str,
    /// The id under which workers will report the job.
    pub attempt_id: &'a str,
    /// A later turn of a running session.
    pub continuing: bool,
    /// A reply that has begun and lost its worker.
    pub resuming: bool,
    /// Work that yields to all other. It is neither split, refused nor counted.
    pub idle: bool,
    /// The addresses of workers that have failed this turn.
    pub avoid: &'a [String],
}

impl<'a> Request<'a> {
    /// The first turn of a session, for any model.
    pub fn new(blocks: &'a [BlockId], prompt_tokens: u64) -> Self {
        Self {
            blocks,
            block_tokens: BLOCK_TOKENS as u64,
            prompt_tokens,
            max_tokens: u64::MAX,
            key_root: None,
            tenant: "",
            attempt_id: "",
            continuing: false,
            resuming: false,
            idle: false,
            avoid: &[],
        }
    }

    pub(super) fn tokens(&self, blocks: usize) -> u64 {
        blocks as u64 * self.block_tokens
    }

    pub(super) fn avoids(&self, worker: &Worker) -> bool {
        self.avoid.contains(&worker.member.address)
    }

    pub(super) fn is_for_model_of(&self, worker: &Worker) -> bool {
        match (&self.key_root, &worker.member.model) {
            (Some(root), Some(model)) => *root == model.key_root,
            (Some(_), None) => false,
            (None, _) => true,
        }
    }
}

/// Where a prompt goes.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// The address of the worker that decodes.
    pub decoder: String,
    /// The address of the worker that prefills, unless that is the decoder.
    pub prefiller: Option<String>,
    /// The leading blocks held by whichever of them prefills.
    pub matched_blocks: usize,
    /// Where it should fetch further blocks, longest first.
    pub holders: Vec<Holder>,
    /// The predicted time to the first token.
    pub ttft: Duration,
}

/// Why a prompt goes nowhere. Both are worth a retry.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// None serves its model, or all that do are draining or to be avoided.
    #[error("no worker can decode")]
    NoWorker,
    /// It would miss a target.
    #[error(transparent)]
    Overload(#[from] Overload),
}
