//! Derives the keys of a token sequence, block by block. Along a chain the scope only narrows.

use super::{
    BLOCK_TOKENS, BlockId, BlockKey, Digest, Edit, KeyRoot, Link, Owner, TenantId, Token, Writer,
};

/// Who may reuse a chain's blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// The authenticated tenant.
    pub tenant: String,
    /// Raised to make all of the tenant's earlier blocks unreachable.
    pub purge_epoch: u64,
    /// This many leading blocks are shared by all tenants. The rest are the tenant's.
    pub global_blocks: usize,
    /// The cache edits that the chain has been through, by depth.
    pub edits: Vec<Edit>,
    /// Who is writing. It is in no id.
    pub writer: Writer,
}

impl Scope {
    /// For a tenant that shares nothing and has never been purged.
    pub fn new(tenant: impl Into<String>) -> Self {
        let (edits, writer) = (Vec::new(), Writer::default());
        Self { tenant: tenant.into(), purge_epoch: 0, global_blocks: 0, edits, writer }
    }

    /// Adds an edit, which replaces those at its depth or below. Edited blocks are never shared.
    pub fn record(&mut self, edit: Edit) {
        self.edits.retain(|earlier| earlier.depth < edit.depth);
        self.edits.push(edit);
        self.global_blocks = self.global_blocks.min(edit.depth as usize);
    }

    /// Whether the same tokens have the same ids in both.
    pub fn has_same_ids(&self, other: &Self) -> bool {
        (&self.tenant, self.purge_epoch, self.global_blocks, &self.edits)
            == (&other.tenant, other.purge_epoch, other.global_blocks, &other.edits)
    }

    /// The owner of the private blocks that are written in this scope.
    pub fn owner(&self) -> Owner {
        Owner { tenant: TenantId::of(&self.tenant), writer: self.writer }
    }

    fn key(&self, link: Link, tokens: &[Token]) -> BlockKey {
        let is_global = link.depth < self.global_blocks as u64;
        let owner = if is_global { Owner::of(TenantId::SHARED) } else { self.owner() };
        BlockKey::new(link, tokens).owned_by(owner)
    }

    fn link(&self, parent: BlockId, depth: u64) -> Link {
        let private = depth >= self.global_blocks as u64;
        let mut digest = Digest::new("hearth.anchor");
        digest.bytes(parent.as_bytes()).present(private);
        if private {
            digest.text(&self.tenant).number(self.purge_epoch);
        }
        let edit = self.edits.iter().rfind(|edit| edit.depth == depth);
        digest.present(edit.is_some());
        if let Some(edit) = edit {
            digest.bytes(&edit.digest);
        }
        Link { anchor: digest.finish(), parent, depth }
    }
}

/// A position between two blocks of a sequence.
#[derive(Clone, Debug)]
pub struct Chain {
    scope: Scope,
    next: Link,
}

impl Chain {
    /// The position before the first token.
    pub fn new(root: KeyRoot, scope: Scope) -> Self {
        Self { next: scope.link(BlockId(root.0), 0), scope }
    }

    /// The position after the whole blocks that have these `ids`, root first.
    pub fn after(root: KeyRoot, scope: Scope, ids: &[BlockId]) -> Self {
        let parent = ids.last().copied().unwrap_or(BlockId(root.0));
        Self { next: scope.link(parent, ids.len() as u64), scope }
    }

    /// The key of the next block, if it holds `tokens`.
    ///
    /// # Panics
    /// Unless there are 1 to [`BLOCK_TOKENS`] tokens.
    pub fn key(&self, tokens: &[Token]) -> BlockKey {
        assert!((1..=BLOCK_TOKENS).contains(&tokens.len()), "a block of {} tokens", tokens.len());
        self.scope.key(self.next, tokens)
    }

    /// Moves past `key`, a whole block made at this position.
    pub fn advance(&mut self, key: &BlockKey) {
        debug_assert!(key.link == self.next && key.is_whole());
        self.next = self.link_after(key);
    }

    /// Moves past `count` whole blocks that follow this position, the last of which is `last`.
    pub fn skip(&mut self, count: usize, last: BlockId) {
        self.next = self.scope.link(last, self.next.depth + count as u64);
    }

    /// The keys of `tokens` from this position on, a partial last block included.
    pub fn keys(&self, tokens: &[Token]) -> Vec<BlockKey> {
        self.derive_keys(tokens).collect()
    }

    /// As [`keys`](Self::keys), but a block is hashed only when its key is asked for.
    pub(crate) fn derive_keys(&self, tokens: &[Token]) -> impl Iterator<Item = BlockKey> {
        let mut link = self.next;
        tokens.chunks(BLOCK_TOKENS).map(move |block| {
            let key = self.scope.key(link, block);
            link = self.link_after(&key);
            key
        })
    }

    /// The ids of the whole blocks of `tokens`, from this position on.
    pub fn block_ids(&self, tokens: &[Token]) -> Vec<BlockId> {
        let whole = tokens.len() - tokens.len() % BLOCK_TOKENS;
        self.keys(&tokens[..whole]).iter().map(BlockKey::id).collect()
    }

    fn link_after(&self, key: &BlockKey) -> Link {
        self.scope.link(key.id, key.link.depth + 1)
    }
}
