//! Lets a call leave out the start of a prompt that its callee has seen.
//!
//! A callee remembers recent prompts in passages of 32 blocks, each under the id of its last block.
//! That id names the whole prefix, so forks and rewinds share passages, and none is ever stale. A
//! callee that has forgotten one says so, and is sent the whole prompt.

use std::sync::Arc;

use hearth_kvstore::{BLOCK_TOKENS, BlockId, Token};
use lru::LruCache;
use parking_lot::Mutex;
use tonic::{Code, Status};

use crate::{decode_ids, encode_ids};

const PASSAGE_BLOCKS: usize = 32;
const PASSAGE_TOKENS: usize = PASSAGE_BLOCKS * BLOCK_TOKENS;
/// A worker so remembers 12 million tokens, and a scheduler, which keeps only ids, 55 million.
const CAPACITY_BYTES: usize = 64 << 20;
/// What a passage costs beside its ids and tokens.
const ENTRY_BYTES: usize = 200;

/// Makes `call` without the leading blocks that the callee should know, and again with all of them
/// if it does not. `call` is told how many to leave out.
pub async fn abridged<Answer, Call: Future<Output = Result<Answer, Status>>>(
    seen_blocks: usize,
    mut call: impl FnMut(usize) -> Call,
) -> Result<Answer, Status> {
    // One whole block always stays. A worker that knows nothing of `after` then finds its id wrong,
    // and never mistakes the rest for a prompt.
    let skipped = seen_blocks.saturating_sub(1) / PASSAGE_BLOCKS * PASSAGE_BLOCKS;
    match call(skipped).await {
        Err(status) if skipped > 0 && status.code() == Code::FailedPrecondition => call(0).await,
        answer => answer,
    }
}

/// A message's `after` and `block_ids`, for a chain without its first `skipped` blocks.
pub fn abridge(ids: &[BlockId], skipped: usize) -> (Vec<u8>, Vec<u8>) {
    (encode_ids(&ids[skipped.saturating_sub(1)..skipped]), encode_ids(&ids[skipped..]))
}

/// A callee's memory of recent prompts. Clones share one.
#[derive(Clone)]
pub struct Passages(Arc<Mutex<State>>);

struct State {
    passages: LruCache<BlockId, Arc<Passage>>,
    free_bytes: isize,
}

struct Passage {
    /// How many come before it.
    index: usize,
    /// The last block of the one before.
    after: Option<BlockId>,
    ids: Box<[BlockId]>,
    tokens: Box<[Token]>,
}

/// A prompt that has its start again.
#[derive(Debug, PartialEq)]
pub struct Restored {
    /// The ids of all the prompt's blocks.
    pub ids: Vec<BlockId>,
    /// How many of them were left out.
    pub skipped: usize,
    /// Empty if only the ids were asked for.
    pub tokens: Vec<Token>,
}

impl Default for Passages {
    fn default() -> Self {
        Self::with_capacity(CAPACITY_BYTES)
    }
}

impl Passages {
    fn with_capacity(bytes: usize) -> Self {
        let state = State { passages: LruCache::unbounded(), free_bytes: bytes as isize };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Reverses [`abridge`]. Fails with `FAILED_PRECONDITION` if a passage has been forgotten.
    pub fn restore_ids(&self, after: &[u8], block_ids: &[u8]) -> Result<Restored, Status> {
        join_ids(&self.leading_to(after)?, block_ids)
    }

    /// As [`restore_ids`](Self::restore_ids), with the tokens before `rest` too.
    pub fn restore(
        &self,
        after: &[u8],
        block_ids: &[u8],
        rest: &[Token],
    ) -> Result<Restored, Status> {
        let passages = self.leading_to(after)?;
        // With room for a reply, whose first token would otherwise copy them all.
        let mut tokens = Vec::with_capacity((passages.len() + 1) * PASSAGE_TOKENS + rest.len());
        passages.iter().for_each(|passage| tokens.extend_from_slice(&passage.tokens));
        tokens.extend_from_slice(rest);
        Ok(Restored { tokens, ..join_ids(&passages, block_ids)? })
    }

    /// Remembers the whole passages that were not left out. A worker checks the ids first.
    pub fn keep(&self, prompt: &Restored) {
        let Restored { ids, skipped, tokens } = prompt;
        let (mut state, count) = (self.0.lock(), ids.len() / PASSAGE_BLOCKS);
        // From the end, so that no passage is forgotten before those that need it.
        for index in (skipped / PASSAGE_BLOCKS..count).rev() {
            let (start, end) = (index * PASSAGE_BLOCKS, (index + 1) * PASSAGE_BLOCKS);
            if state.passages.promote(&ids[end - 1]) {
                continue;
            }
            let passage = Passage {
                index,
                after: ids[..start].last().copied(),
                ids: ids[start..end].into(),
                tokens: tokens.get(start * BLOCK_TOKENS..end * BLOCK_TOKENS).unwrap_or(&[]).into(),
            };
            state.free_bytes -= passage.bytes();
            state.passages.put(ids[end - 1], Arc::new(passage));
        }
        while state.free_bytes < 0
            && let Some((_, passage)) = state.passages.pop_lru()
        {
            state.free_bytes += passage.bytes();
        }
    }

    /// Forgets every prompt.
    pub fn clear(&self) {
        let mut state = self.0.lock();
        while let Some((_, passage)) = state.passages.pop_lru() {
            state.free_bytes += passage.bytes();
        }
    }

    /// In order, up to the one that ends with the block `after`.
    fn leading_to(&self, after: &[u8]) -> Result<Vec<Arc<Passage>>, Status> {
        let mut next = decode_ids(after)?.pop();
        let (mut state, mut found) = (self.0.lock(), Vec::<Arc<Passage>>::new());
        while let Some(id) = next {
            // A scheduler cannot check its ids, so they might lead in a circle.
            let precedes = |passage: &&Arc<Passage>| {
                found.last().is_none_or(|later| passage.index + 1 == later.index)
            };
            let passage = state.passages.get(&id).filter(precedes).ok_or_else(|| {
                Status::failed_precondition("the start of the prompt is not known here")
            })?;
            next = passage.after;
            found.push(Arc::clone(passage));
        }
        found.reverse();
        Ok(found)
    }
}

impl Passage {
    fn bytes(&self) -> isize {
        (ENTRY_BYTES + size_of_val(&*self.ids) + size_of_val(&*self.tokens)) as isize
    }
}

fn join_ids(passages: &[Arc<Passage>], block_ids: &[u8]) -> Result<Restored, Status> {
    let (skipped, rest) = (passages.len() * PASSAGE_BLOCKS, decode_ids(block_ids)?);
    let mut ids = Vec::with_capacity(skipped + rest.len());
    passages.iter().for_each(|passage| ids.extend_from_slice(&passage.ids));
    ids.extend(rest);
    Ok(Restored { ids, skipped, tokens: Vec::new() })
}

#[cfg(test)]
mod tests;
