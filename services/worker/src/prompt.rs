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
    use hearth_fuzz::{Fuzz, Protobuf};
    use hearth_kvstore::{Splice, Stretch};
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

    #[test]
    fn a_fuzzed_job_is_refused_or_has_the_ids_of_its_tokens() {
        let (root, passages) = (KeyRoot::from_bytes([7; 32]), Passages::default());
        let tokens: Vec<Token> = (1000..2100).collect();
        let mut scope = Scope { global_blocks: 2, purge_epoch: 3, ..Scope::new("red") };
        let source = Chain::new(root, scope.clone()).block_ids(&tokens[..128]);
        let splice =
            Splice::new(source.into(), vec![Stretch { from: 96, to: 64, tokens: 32 }]).unwrap();
        scope.edits.push(splice.edit());
        let ids = Chain::new(root, scope.clone()).block_ids(&tokens);
        let samples = [0, 32].map(|skipped| {
            let rest = tokens[skipped * BLOCK_TOKENS..].to_vec();
            let prompt = Some(v1::Prompt::without(skipped, root, &scope, &ids, rest));
            Protobuf::of(&v1::Job { prompt, splice: Some((&splice).into()), ..Default::default() })
        });

        Fuzz::new(200).run(&samples, |bytes| {
            let (job, cause) = (bytes.read::<v1::Job>()?, |it: Status| it.message().to_owned());
            if let Some(splice) = job.splice.as_ref().map(v1::Splice::read) {
                let splice = splice.map_err(cause)?;
                assert_eq!(v1::Splice::from(&splice).read().unwrap().edit(), splice.edit());
            }
            let prompt = Prompt::read(&passages, root, &job.prompt.unwrap_or_default());
            let Prompt { scope: claimed, tokens, ids, .. } = prompt.map_err(cause)?;
            // A start that was left out keeps the edits and the global blocks that it came with.
            assert_eq!((&claimed.tenant, claimed.purge_epoch), (&scope.tenant, scope.purge_epoch));
            assert_eq!(Chain::new(root, scope.clone()).block_ids(&tokens), *ids);
            Ok::<_, String>(())
        });
    }
}
