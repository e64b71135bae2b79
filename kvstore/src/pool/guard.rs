//! Block states as types. A block is mutable while nobody else can see it, and visible only once
//! it is immutable.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use smallvec::SmallVec;

use super::shared::Shared;
use crate::{
    BlockId, BlockKey, Checksum,
    dram::{Block, Hold, Room},
    ledger::Origin,
};

const HELD: &str = "a guard has its memory until it ends";

/// Memory being filled: as long as was asked for, and aligned to 4,096. Dropping it frees the memory.
pub struct Writing {
    shared: Arc<Shared>,
    room: Option<Room>,
}

impl Writing {
    pub(super) fn new(shared: &Arc<Shared>, room: Room) -> Self {
        Self { shared: shared.clone(), room: Some(room) }
    }

    /// Makes the block visible under `key`. If that key is there already, this memory is freed and
    /// the block that came first is pinned.
    pub fn publish(mut self, key: BlockKey) -> Pinned {
        let room = self.room.take().expect(HELD);
        let block = self.shared.update(|ledger| ledger.publish(room, key, None, Origin::New));
        Pinned::new(&self.shared, block)
    }

    /// Where the bytes start in the pool's [`Arena`](crate::Arena).
    pub fn offset(&self) -> usize {
        self.room.as_ref().expect(HELD).frame.offset()
    }

    pub(super) fn into_room(mut self, shared: &Arc<Shared>) -> Room {
        assert!(Arc::ptr_eq(&self.shared, shared), "memory of another pool");
        self.room.take().expect(HELD)
    }
}

impl Deref for Writing {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.room.as_ref().expect(HELD).frame.block()
    }
}

impl DerefMut for Writing {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.room.as_mut().expect(HELD).frame.block_mut()
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if let Some(room) = self.room.take() {
            self.shared.state.lock().ledger.dram.give_back(room);
        }
    }
}

impl fmt::Debug for Writing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Writing").finish_non_exhaustive()
    }
}

/// A published block, which stays in DRAM until the last clone is dropped. The blocks of one
/// [`pin_leading`](crate::Pool::pin_leading) stay until all of them have been.
#[derive(Clone)]
pub struct Pinned {
    pins: Arc<Pins>,
    index: usize,
}

/// Blocks that are let go of together.
struct Pins {
    shared: Arc<Shared>,
    holds: SmallVec<[Hold; 1]>,
}

impl Pinned {
    pub(super) fn new(shared: &Arc<Shared>, hold: Hold) -> Self {
        Self { pins: Arc::new(Pins { shared: shared.clone(), holds: [hold].into() }), index: 0 }
    }

    /// One allocation serves them all, and one taking of the lock ends them.
    pub(super) fn together(shared: &Arc<Shared>, holds: Vec<Hold>) -> Vec<Self> {
        let pins = Arc::new(Pins { shared: shared.clone(), holds: holds.into() });
        (0..pins.holds.len()).map(|index| Self { pins: Arc::clone(&pins), index }).collect()
    }

    /// The id of its [`key`](Self::key).
    pub fn id(&self) -> BlockId {
        self.key().id()
    }

    /// The key that the block was published under.
    pub fn key(&self) -> &BlockKey {
        &self.block().key
    }

    /// Known already for a block from the disk or from another process. Otherwise the first call
    /// reads the block, and the result is kept with it.
    pub fn checksum(&self) -> Checksum {
        self.block().checksum()
    }

    /// Where the bytes start in the pool's [`Arena`](crate::Arena).
    pub fn offset(&self) -> usize {
        self.block().frame.offset()
    }

    /// What the caller must now unpin: nothing if a clone is left, or if the pool is another.
    pub(super) fn into_holds(self, shared: &Arc<Shared>) -> SmallVec<[Hold; 1]> {
        let pins = Arc::into_inner(self.pins).filter(|pins| Arc::ptr_eq(&pins.shared, shared));
        pins.map(|mut pins| std::mem::take(&mut pins.holds)).unwrap_or_default()
    }

    #[inline]
    fn block(&self) -> &Block {
        &self.pins.holds[self.index].block
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.block().frame.block()
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        if !self.holds.is_empty() {
            self.shared.state.lock().ledger.unpin(self.holds.drain(..));
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Pinned").field(&self.id()).finish()
    }
}
