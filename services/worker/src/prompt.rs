//! Restores a job's whole prompt from the part that was sent, and checks that its block ids are
//! those that this worker derives.
//!
//! Only what is new is hashed. The start was checked when it first came, and its last id names it.

use std::{ops::Range, sync::Arc};

use hearth_kvstore::{BLOCK_TOKENS, BlockId, BlockKey, Chain, KeyRoot, Scope, Token};
use hearth_proto::{Passages, v1};
use tonic::Status;

pub struct Prompt {
    pub root: KeyRoot,
    pub scope: Scope,
    pub tokens: Vec<Token>,
    /// The ids of the whole blocks.
    pub ids: Arc<[BlockId]>,
}

impl Prompt {
    pub fn read(passages: &Passages, root: KeyRoot, sent: &v1::Prompt) -> Result<Self, Status> {
        let (scope, restored) =
            (sent.scope(), passages.restore(&sent.after, &sent.block_ids, &sent.tokens)?);
        // Deriving one remembered block again shows that the start has this job's scope.
        let (checked, claimed) = restored.ids.split_at(restored.skipped.saturating_sub(1));
        let rest = &restored.tokens[checked.len() * BLOCK_TOKENS..];
        let derived = Chain::after(root, scope.clone(), checked).block_ids(rest);
        if sent.key_root != root.as_bytes() || derived != claimed {
            return Err(Status::failed_precondition(
                "the prompt's block ids are not this worker's: it serves other weights or another KV layout",
            ));
        }
        passages.keep(&restored);
        Ok(Self { root, scope, tokens: restored.tokens, ids: restored.ids.into() })
    }

    /// The ids of up to `count` leading blocks, the partial last one included.
    pub fn leading_ids(&self, count: usize) -> Vec<BlockId> {
        let whole = self.ids.len().min(count);
        let tail = self.keys(whole..count);
        self.ids[..whole].iter().copied().chain(tail.iter().map(BlockKey::id)).collect()
    }

    /// Hashes those of `blocks` that it has, which start at a whole block or right after the last.
    pub fn keys(&self, blocks: Range<usize>) -> Vec<BlockKey> {
        let end = self.tokens.len().min(blocks.end * BLOCK_TOKENS);
        let chain = Chain::after(self.root, self.scope.clone(), &self.ids[..blocks.start]);
        chain.keys(&self.tokens[blocks.start * BLOCK_TOKENS..end])
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    const ROOT: KeyRoot = KeyRoot::from_bytes([7; 32]);

    fn scope(tenant: &str) -> Scope {
        Scope::new(tenant)
    }

    #[test]
    fn a_remembered_start_serves_only_its_own_scope_and_tokens() {
        let (passages, tokens) = (Passages::default(), Vec::from_iter(0..1100));
        let keys = Chain::new(ROOT, scope("red")).keys(&tokens);
        let all_ids: Vec<_> = keys.iter().map(BlockKey::id).collect();
        let ids = &all_ids[..34];
        let read = |sent| Prompt::read(&passages, ROOT, &sent).map_err(|status| status.code());
        let rest = v1::Prompt::without(32, ROOT, &scope("red"), ids, tokens[1024..].to_vec());
        assert_eq!(read(rest.clone()).err(), Some(Code::FailedPrecondition));

        let mut altered = v1::Prompt::new(ROOT, &scope("red"), tokens.clone());
        altered.tokens[5] = 0;
        assert_eq!(read(altered).err(), Some(Code::FailedPrecondition));
        assert_eq!(read(rest.clone()).err(), Some(Code::FailedPrecondition));

        read(v1::Prompt::new(ROOT, &scope("red"), tokens.clone())).unwrap();
        let prompt = read(rest).unwrap();
        assert_eq!(prompt.tokens, tokens);
        assert_eq!(prompt.leading_ids(99), all_ids);
        assert_eq!(prompt.leading_ids(3), all_ids[..3]);
        assert_eq!(prompt.keys(33..35), keys[33..]);

        let mut grafted = ids[..32].to_vec();
        grafted.extend(Chain::after(ROOT, scope("blue"), &grafted).block_ids(&tokens[1024..]));
        let other = v1::Prompt::without(32, ROOT, &scope("blue"), &grafted, tokens[1024..].into());
        assert_eq!(read(other).err(), Some(Code::FailedPrecondition));
    }
}
