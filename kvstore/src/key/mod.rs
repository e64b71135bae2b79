//! Block keys. Everything that can change a block's bytes, or who may see them, is in its id.
//!
//! ```text
//! root   = H(key version, block size, model identity)
//! anchor = H(parent id or root, scope, edit record)
//! id     = H(anchor, tokens)
//! ```
//!
//! A block that an outside client names has no tokens, and its name is in its anchor.

mod chain;
mod digest;
mod edit;
mod named;
mod owner;
mod root;
mod wire;

use std::{cmp::Ordering, fmt, sync::Arc};

pub use chain::{Chain, Scope};
use digest::Digest;
pub use edit::{Edit, Splice, Stretch};
pub use named::{Namespace, Part};
pub use owner::{Owner, Purged, TenantId, Writer};
pub use root::{KeyRoot, ModelIdentity};
pub(crate) use wire::take;

/// The tokens in a whole block.
pub const BLOCK_TOKENS: usize = 32;

/// An index into a model's vocabulary.
pub type Token = u32;

/// Names a block, and with it the whole prefix that the block ends.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId([u8; 32]);

impl BlockId {
    /// Reverses [`as_bytes`](Self::as_bytes).
    pub const fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// The form that is stored and sent.
    pub const fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for BlockId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

impl fmt::Debug for BlockId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "BlockId({self:.12})")
    }
}

/// The place in a chain where a block attaches. Blocks that share it are siblings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Link {
    pub anchor: [u8; 32],
    /// The block before, or the root at depth 0.
    pub parent: BlockId,
    pub depth: u64,
}

impl Link {
    /// What a block hangs from. For the first block of a chain that is the root, so that its
    /// siblings can be counted too.
    pub fn attachment(&self, has_tokens: bool) -> Option<BlockId> {
        (has_tokens || self.depth > 0).then_some(self.parent)
    }
}

/// What a block is published under. Its id is always derived, by a [`Chain`], a [`Namespace`] or
/// [`decode`](Self::decode), so no part can be left out.
///
/// Keys sort by anchor, then by tokens: the sibling that shares the most tokens with a key is
/// next to it. Their owners are not compared.
#[derive(Clone)]
pub struct BlockKey {
    link: Link,
    tokens: Arc<[Token]>,
    id: BlockId,
    owner: Owner,
}

impl BlockKey {
    pub(crate) fn new(link: Link, tokens: &[Token]) -> Self {
        let id = Digest::new("hearth.block").bytes(&link.anchor).tokens(tokens).finish();
        Self { link, tokens: tokens.into(), id: BlockId(id), owner: Owner::default() }
    }

    pub(crate) fn owned_by(self, owner: Owner) -> Self {
        Self { owner, ..self }
    }

    /// Whoever first stored the block.
    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// The name that other processes know this block by.
    pub fn id(&self) -> BlockId {
        self.id
    }

    /// The block's own tokens: 1 to [`BLOCK_TOKENS`] of them, or none if a [`Namespace`] named it.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub(crate) fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.tokens.len() == BLOCK_TOKENS
    }

    pub(crate) fn link(&self) -> &Link {
        &self.link
    }

    /// The block before this one, if there is one.
    pub fn parent(&self) -> Option<BlockId> {
        (self.link.depth > 0).then_some(self.link.parent)
    }

    /// How many leading tokens have the same KV in both blocks.
    pub(crate) fn shared_tokens(&self, other: &Self) -> usize {
        if self.link != other.link {
            return 0;
        }
        let pairs = self.tokens.iter().zip(other.tokens());
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Whether this block holds everything that `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.has_tokens() && self.shared_tokens(other) == other.tokens.len()
    }
}

impl PartialEq for BlockKey {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for BlockKey {}

impl PartialOrd for BlockKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for BlockKey {
    fn cmp(&self, other: &Self) -> Ordering {
        (&self.link, &self.tokens).cmp(&(&other.link, &other.tokens))
    }
}

/// Leaves the tokens out: they are a user's text.
impl fmt::Debug for BlockKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "BlockKey({:.12}, {} tokens)", self.id, self.tokens.len())
    }
}
