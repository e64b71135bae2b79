//! A published block. Its pins and its write to disk all share this one value.

use std::sync::OnceLock;

use super::Frame;
use crate::{
    BlockKey, Checksum,
    space::{Pages, pages_for},
};

pub(crate) struct Block {
    pub key: BlockKey,
    pub frame: Frame,
    checksum: OnceLock<Checksum>,
}

impl Block {
    pub fn new(key: BlockKey, frame: Frame, checksum: Option<Checksum>) -> Self {
        Self { key, frame, checksum: checksum.map_or_else(OnceLock::new, OnceLock::from) }
    }

    pub fn pages(&self) -> Pages {
        pages_for(self.frame.block().len())
    }

    /// The first call may read the whole block, so it is never made under the pool's lock.
    pub fn checksum(&self) -> Checksum {
        *self.checksum.get_or_init(|| Checksum::of(&self.key.id(), self.frame.block()))
    }
}
