//! Block states as types. A block is mutable while nobody else can see it, and visible only once
//! it is immutable.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use super::shared::Shared;
use crate::{BlockId, BlockKey, PoolFull, dram::Frame, ledger::Origin};

const HELD: &str = "a guard has its frame until it ends";

/// A slot being filled: `block_bytes` long and aligned to 4,096. Dropping it frees the slot.
pub struct Writing {
    shared: Arc<Shared>,
    frame: Option<Frame>,
}

impl Writing {
    pub(super) fn allocate(shared: &Arc<Shared>) -> Result<Self, PoolFull> {
        Ok(Self { frame: Some(shared.take_frame()?), shared: shared.clone() })
    }

    /// Makes the block visible under `key`. If that key is there already, this slot is freed and
    /// the one that came first is pinned.
    pub fn publish(self, key: BlockKey) -> Pinned {
        self.publish_as(&key, Origin::Computed)
    }

    pub(super) fn publish_as(mut self, key: &BlockKey, origin: Origin) -> Pinned {
        let frame = self.frame.take().expect(HELD);
        let frame = self.shared.update(|ledger| ledger.publish(key, frame, origin));
        Pinned::new(&self.shared, key.id(), frame)
    }

    pub(super) fn frame_mut(&mut self) -> &mut Frame {
        self.frame.as_mut().expect(HELD)
    }
}

impl Deref for Writing {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.frame.as_ref().expect(HELD).block()
    }
}

impl DerefMut for Writing {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.frame_mut().block_mut()
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if let Some(frame) = self.frame.take() {
            self.shared.state.lock().ledger.dram.give_back(frame);
        }
    }
}

impl fmt::Debug for Writing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Writing").finish_non_exhaustive()
    }
}

/// A published block, which stays in DRAM until the last clone is dropped.
#[derive(Clone)]
pub struct Pinned(Arc<Pin>);

struct Pin {
    shared: Arc<Shared>,
    id: BlockId,
    frame: Option<Arc<Frame>>,
}

impl Pinned {
    fn new(shared: &Arc<Shared>, id: BlockId, frame: Arc<Frame>) -> Self {
        Self(Arc::new(Pin { shared: shared.clone(), id, frame: Some(frame) }))
    }

    pub(super) fn find(shared: &Arc<Shared>, id: &BlockId) -> Option<Self> {
        let frame = shared.update(|ledger| ledger.pin(id))?;
        Some(Self::new(shared, *id, frame))
    }

    /// The id of the key that the block was published under.
    pub fn id(&self) -> BlockId {
        self.0.id
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.frame.as_ref().expect(HELD).block()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Some(frame) = self.frame.take() {
            self.shared.state.lock().ledger.unpin(&self.id, frame);
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Pinned").field(&self.0.id).finish()
    }
}
