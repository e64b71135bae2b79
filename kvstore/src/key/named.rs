//! Keys for outside clients, which hash their own tokens and give each block a name.

use super::{BlockId, BlockKey, Digest, Link, Owner, TenantId};

/// Raise this with any change to the encoding. Old blocks then miss, and age out.
const NAME_VERSION: u64 = 1;

/// The blocks of one model, in one layout, for one tenant. Equal names in two namespaces are two
/// blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Namespace([u8; 32], TenantId);

/// Which piece of a block's KV an object holds. The default is all layers and all heads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Part {
    /// For models whose layers differ, such as those with sliding windows.
    pub layer_group: u16,
    /// Which device's share it is, for a model that is split over several.
    pub shard: u16,
}

impl Namespace {
    /// `model` must change whenever the weights do, and `layout` with the number format and the
    /// order of a block's bytes.
    pub fn new(model: &str, layout: &str, tenant: &str) -> Self {
        let mut digest = Digest::new("hearth.namespace");
        digest.number(NAME_VERSION).text(model).text(layout).text(tenant);
        Self(digest.finish(), TenantId::of(tenant))
    }

    /// The key of one part of the block called `name`.
    pub fn key(&self, name: &[u8], part: Part) -> BlockKey {
        let mut digest = Digest::new("hearth.name");
        digest.bytes(&self.0).bytes(name).number(part.layer_group.into()).number(part.shard.into());
        let link = Link { anchor: digest.finish(), parent: BlockId(self.0), depth: 0 };
        BlockKey::new(link, &[]).owned_by(Owner::of(self.1))
    }
}

impl BlockKey {
    /// Says that a named block is useless without `parent`, which is then evicted after it. The id
    /// stays the same, so a reader need not know the parent. A key from a chain has its parent
    /// already, and does not change.
    #[must_use]
    pub fn with_parent(mut self, parent: BlockId) -> Self {
        if !self.has_tokens() {
            self.link = Link { parent, depth: 1, ..self.link };
        }
        self
    }

    /// The key of one part of this block. The default part has this very key. Each other part
    /// follows the same part of the block before, so that its chain too is evicted from the end.
    pub fn part(&self, part: Part) -> Self {
        if part == Part::default() {
            return self.clone();
        }
        let key = self.id.part_key(part).owned_by(self.owner);
        match self.parent() {
            Some(parent) => key.with_parent(parent.part(part)),
            None => key,
        }
    }
}

impl BlockId {
    /// The id of the key that [`BlockKey::part`] gives.
    pub fn part(self, part: Part) -> Self {
        if part == Part::default() { self } else { self.part_key(part).id }
    }

    fn part_key(self, part: Part) -> BlockKey {
        Namespace(self.0, TenantId::UNKNOWN).key(&[], part)
    }
}
