//! Keys, in batches. Python never sees a single key, and cannot make one but by deriving it.

use hearth_kvstore::{
    self as kvstore, BLOCK_TOKENS, BlockId, BlockKey, KeyRoot, ModelIdentity, Part, Scope, Token,
};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyBytes, PySlice},
};

/// The keys of some blocks, in order.
#[pyclass(frozen, eq, module = "hearthkv")]
#[derive(PartialEq)]
pub struct Keys(pub Vec<BlockKey>);

impl Keys {
    pub fn block_ids(&self) -> Vec<BlockId> {
        self.0.iter().map(BlockKey::id).collect()
    }
}

#[pymethods]
impl Keys {
    /// No keys, or those of a pickle.
    #[new]
    #[pyo3(signature = (encoded = None, /))]
    fn new(encoded: Option<&[u8]>) -> PyResult<Self> {
        let (mut rest, mut keys) = (encoded.unwrap_or_default(), Vec::new());
        while !rest.is_empty() {
            let key = BlockKey::decode(&mut rest);
            keys.push(key.ok_or_else(|| PyValueError::new_err("these bytes are not keys"))?);
        }
        Ok(Self(keys))
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyBytes>,) {
        let mut encoded = Vec::new();
        self.0.iter().for_each(|key| key.encode(&mut encoded));
        (PyBytes::new(py, &encoded),)
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__(&self, slice: &Bound<'_, PySlice>) -> PyResult<Self> {
        let range = slice.indices(self.0.len() as isize)?;
        let indices = (0..range.slicelength as isize).map(|step| range.start + step * range.step);
        Ok(Self(indices.map(|index| self.0[index as usize].clone()).collect()))
    }

    fn __add__(&self, others: &Self) -> Self {
        Self([&self.0[..], &others.0].concat())
    }

    fn __repr__(&self) -> String {
        format!("<{} keys>", self.0.len())
    }

    /// The keys of one layer group and shard of the same blocks.
    fn part(&self, layer_group: u16, shard: u16) -> Self {
        Self(self.0.iter().map(|key| key.part(Part { layer_group, shard })).collect())
    }

    /// The blocks' ids, in hexadecimal.
    fn ids(&self) -> Vec<String> {
        self.0.iter().map(|key| key.id().to_string()).collect()
    }
}

/// The blocks of one model, in one layout, for one tenant.
#[pyclass(frozen, module = "hearthkv")]
pub struct Namespace(kvstore::Namespace);

#[pymethods]
impl Namespace {
    #[new]
    #[pyo3(signature = (model, layout, tenant = ""))]
    fn new(model: &str, layout: &str, tenant: &str) -> Self {
        Self(kvstore::Namespace::new(model, layout, tenant))
    }

    /// The keys of unrelated blocks.
    fn keys(&self, names: Vec<PyBackedBytes>) -> Keys {
        Keys(names.iter().map(|name| self.0.key(name, Part::default())).collect())
    }

    /// The keys of blocks that are each useless without the one before, and so are evicted last
    /// to first.
    #[pyo3(signature = (names, after = None))]
    fn chain(&self, names: Vec<PyBackedBytes>, after: Option<&Keys>) -> Keys {
        let mut parent = after.and_then(|keys| keys.0.last()).map(BlockKey::id);
        let link = |key: BlockKey| match parent.replace(key.id()) {
            Some(parent) => key.with_parent(parent),
            None => key,
        };
        Keys(self.keys(names).0.into_iter().map(link).collect())
    }
}

/// Derives keys from tokens, as Hearth's gateway does.
#[pyclass(frozen, module = "hearthkv")]
pub struct Chain {
    root: KeyRoot,
    scope: Scope,
}

#[pymethods]
impl Chain {
    #[classattr]
    const BLOCK_TOKENS: usize = BLOCK_TOKENS;

    #[new]
    #[pyo3(signature = (root, tenant, purge_epoch, global_blocks, session = 0, purge_stamp = 0))]
    fn new(
        root: [u8; 32],
        tenant: String,
        purge_epoch: u64,
        global_blocks: usize,
        session: u64,
        purge_stamp: u64,
    ) -> Self {
        let writer = kvstore::Writer { session, purge_stamp };
        let scope = Scope { purge_epoch, global_blocks, writer, ..Scope::new(tenant) };
        Self { root: KeyRoot::from_bytes(root), scope }
    }

    /// The keys of the whole blocks of `tokens`. `after` has those of all the blocks before them.
    #[pyo3(signature = (tokens, after = None))]
    fn keys(&self, tokens: Vec<Token>, after: Option<&Keys>) -> Keys {
        let before = after.map(Keys::block_ids).unwrap_or_default();
        let whole = &tokens[..tokens.len() - tokens.len() % BLOCK_TOKENS];
        Keys(kvstore::Chain::after(self.root, self.scope.clone(), &before).keys(whole))
    }
}

/// The root of the chains of an outside engine, whose `model` covers its position encoding too.
#[pyfunction]
pub fn key_root(model: &str, layout: String) -> [u8; 32] {
    let weights_digest = blake3::hash(model.as_bytes()).into();
    let (rope, kv_dtype) = Default::default();
    let identity = ModelIdentity { weights_digest, adapter: None, rope, kv_dtype, layout };
    *KeyRoot::new(&identity).as_bytes()
}
