//! Conversions between messages and the pool's types. Whatever comes off the wire is checked.

use hearth_kvstore::{BlockId, Chain, Edit, KeyRoot, Scope, Tier, TierUsage, Token, Writer};
use tonic::Status;

use crate::{abridge, v1};

/// A message that no correct peer sends. As a status it is `INVALID_ARGUMENT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// Block ids of this many bytes in all.
    #[error("{0} bytes are not a whole number of 32-byte block ids")]
    BlockId(usize),
    /// A tier that is unset, or unknown to this version.
    #[error("{0} is not a known tier")]
    Tier(i32),
}

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// Block ids as one `bytes` field, which costs one allocation however long the prompt is.
pub fn encode_ids(ids: &[BlockId]) -> Vec<u8> {
    ids.iter().map(|id| *id.as_bytes()).collect::<Vec<_>>().into_flattened()
}

/// Reverses [`encode_ids`].
pub fn decode_ids(bytes: &[u8]) -> Result<Vec<BlockId>, Malformed> {
    match bytes.as_chunks() {
        (ids, []) => Ok(ids.iter().copied().map(BlockId::from_bytes).collect()),
        _ => Err(Malformed::BlockId(bytes.len())),
    }
}

/// The tier that an enumeration field names.
pub fn decode_tier(number: i32) -> Result<Tier, Malformed> {
    v1::Tier::try_from(number).map_err(|_| Malformed::Tier(number))?.try_into()
}

impl From<Tier> for v1::Tier {
    fn from(tier: Tier) -> Self {
        match tier {
            Tier::Hbm => Self::Hbm,
            Tier::Dram => Self::Dram,
            Tier::Nvme => Self::Nvme,
        }
    }
}

impl TryFrom<v1::Tier> for Tier {
    type Error = Malformed;

    fn try_from(tier: v1::Tier) -> Result<Self, Malformed> {
        match tier {
            v1::Tier::Hbm => Ok(Self::Hbm),
            v1::Tier::Dram => Ok(Self::Dram),
            v1::Tier::Nvme => Ok(Self::Nvme),
            v1::Tier::Unspecified | v1::Tier::Peer => Err(Malformed::Tier(tier.into())),
        }
    }
}

impl v1::Tier {
    /// What labels and tables call it.
    pub fn name(self) -> String {
        self.as_str_name().trim_start_matches("TIER_").to_lowercase()
    }
}

impl From<TierUsage> for v1::TierUsage {
    fn from(usage: TierUsage) -> Self {
        let TierUsage { tier, capacity_bytes, used_bytes, pinned_bytes } = usage;
        Self {
            tier: v1::Tier::from(tier).into(),
            capacity_bytes,
            used_bytes,
            pinned_bytes,
            leased_bytes: 0,
        }
    }
}

impl v1::Prompt {
    /// A prompt with the ids of its whole blocks.
    pub fn new(root: KeyRoot, scope: &Scope, tokens: Vec<Token>) -> Self {
        let ids = Chain::new(root, scope.clone()).block_ids(&tokens);
        Self::without(0, root, scope, &ids, tokens)
    }

    /// The prompt that has `ids`, without its first `skipped` blocks. `rest` is what follows those.
    pub fn without(
        skipped: usize,
        root: KeyRoot,
        scope: &Scope,
        ids: &[BlockId],
        rest: Vec<Token>,
    ) -> Self {
        let (after, block_ids) = abridge(ids, skipped);
        Self {
            after,
            block_ids,
            tokens: rest,
            key_root: root.as_bytes().to_vec(),
            tenant: scope.tenant.clone(),
            purge_epoch: scope.purge_epoch,
            session: scope.writer.session,
            purge_stamp: scope.writer.purge_stamp,
            edits: scope.edits.iter().map(v1::EditRecord::from).collect(),
            // No prompt has that many blocks, so the ids are the same.
            global_blocks: u32::try_from(scope.global_blocks).unwrap_or(u32::MAX),
        }
    }

    /// The scope that the block ids claim to be derived in.
    pub fn scope(&self) -> Scope {
        Scope {
            tenant: self.tenant.clone(),
            purge_epoch: self.purge_epoch,
            global_blocks: self.global_blocks as usize,
            edits: self.edits.iter().map(Edit::from).collect(),
            writer: Writer { session: self.session, purge_stamp: self.purge_stamp },
        }
    }
}

#[cfg(test)]
mod tests {
    use hearth_kvstore::ModelIdentity;

    use super::*;

    #[test]
    fn malformed_fields_are_refused() {
        let status = Status::from(decode_ids(&[0; 63]).unwrap_err());
        assert_eq!(status.code(), tonic::Code::InvalidArgument);
        assert_eq!(status.message(), "63 bytes are not a whole number of 32-byte block ids");
        for tier in [0, 99] {
            assert_eq!(decode_tier(tier), Err(Malformed::Tier(tier)));
        }
    }

    #[test]
    fn a_prompt_carries_all_that_its_ids_depend_on() {
        let root = KeyRoot::new(&ModelIdentity {
            weights_digest: [1; 32],
            adapter: None,
            rope: String::new(),
            kv_dtype: String::new(),
            layout: String::new(),
        });
        let writer = Writer { session: 4, purge_stamp: 5 };
        let scope = Scope {
            tenant: "acme".into(),
            purge_epoch: 3,
            global_blocks: 1,
            edits: vec![Edit { depth: 1, digest: [6; 32] }],
            writer,
        };
        let prompt = v1::Prompt::new(root, &scope, (0..70).collect());
        assert_eq!(prompt.scope(), scope);
        assert_eq!(prompt.block_ids.len(), 2 * 32);
        let derived = Chain::new(root, prompt.scope()).block_ids(&prompt.tokens);
        assert_eq!(decode_ids(&prompt.block_ids), Ok(derived));
    }
}
