//! The state of the DRAM tier. Each page is free, being written, pinned or cached:
//!
//! ```text
//! free ──take──▶ writing ──insert──▶ cached ◀──unpin / pin──▶ pinned
//!   ▲──give_back──┘   ▲──────take──────┘
//! ```
//!
//! The engine's blocks always lie on their grid. Every cell of it that no guard touches can be had,
//! so their count is a promise that admission can rely on.

mod arena;
mod backlog;
mod block;

use std::{hint::black_box, io, mem, sync::Arc};

pub(crate) use arena::Frame;
pub use arena::{Arena, POISON};
use backlog::{Backlog, Saving};
pub(crate) use block::Block;

use crate::{
    BlockId, BlockKey, Checksum, Departure, MAX_BLOCK_BYTES, OpenError, PoolConfig, Tier,
    TierUsage,
    catalog::{Catalog, Entry, Footprint, Standing, Tree},
    slab::Handle,
    space::{Extent, PAGE_BYTES, Pages, Shape, Space, Trend, bytes_of, cheapest_window, pages_for},
};

/// A cached tail, its copy, and room to go on.
const FEWEST_BLOCKS: u64 = 4;

/// Memory that is being written.
pub(crate) struct Room {
    pub frame: Frame,
    extent: Extent,
}

pub(crate) struct Resident {
    /// Shared only with pins and with the save in flight.
    block: Arc<Block>,
    extent: Extent,
    pins: u32,
    /// One of the pins since it was last unpinned counts as a use.
    in_use: bool,
    saving: Saving,
}

impl Resident {
    fn standing(&self) -> Standing {
        match self.saving {
            Saving::No if self.pins == 0 => Standing::Spare,
            Saving::Queued { .. } if self.pins == 0 => Standing::Unsaved,
            _ => Standing::Held,
        }
    }
}

impl Footprint for Resident {
    fn bytes(&self) -> u64 {
        bytes_of(self.block.pages())
    }
}

/// One pin of a block.
pub(crate) struct Hold {
    pub block: Arc<Block>,
    pub handle: Handle,
}

/// Why a block is pinned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Use,
    /// To copy it elsewhere, which should not keep it here any longer.
    Peek,
}

pub(crate) struct DramTier {
    pub catalog: Catalog<Resident>,
    arena: Arena,
    capacity_bytes: u64,
    space: Space,
    trend: Trend,
    backlog: Backlog,
    engine_pages: Option<Pages>,
    guarded_pages: Pages,
    /// Cells of the engine's grid, counted once for each guarded block that touches them.
    guarded_cells: usize,
}

impl DramTier {
    pub fn open(config: &PoolConfig) -> Result<Self, OpenError> {
        let &PoolConfig { block_bytes, dram_bytes, .. } = config;
        if let Some(block_bytes) = block_bytes.filter(|bytes| !is_block_size(*bytes)) {
            return Err(OpenError::BlockSize { block_bytes });
        }
        let engine_pages = block_bytes.map(pages_for);
        let needed_bytes = FEWEST_BLOCKS * bytes_of(engine_pages.unwrap_or(1));
        if dram_bytes < needed_bytes {
            return Err(OpenError::DramTooSmall { dram_bytes, needed_bytes });
        }
        let pages = Pages::try_from(dram_bytes / PAGE_BYTES as u64).map_err(|_| {
            OpenError::Memory { dram_bytes, source: io::Error::other("the limit is 16 TiB") }
        })?;
        let mut space = Space::default();
        space.grow_to(pages);
        Ok(Self {
            catalog: Catalog::new(Tier::Dram),
            arena: Arena::map(pages, config)?,
            capacity_bytes: dram_bytes,
            space,
            trend: Trend::default(),
            backlog: Backlog::default(),
            engine_pages,
            guarded_pages: 0,
            guarded_cells: 0,
        })
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    pub fn usage(&self) -> TierUsage {
        TierUsage {
            tier: Tier::Dram,
            capacity_bytes: self.capacity_bytes,
            used_bytes: bytes_of(self.space.used()),
            pinned_bytes: bytes_of(self.guarded_pages),
        }
    }

    pub fn capacity_blocks(&self) -> usize {
        self.engine_pages.map_or(0, |pages| (self.space.pages() / pages) as usize)
    }

    pub fn available_blocks(&self) -> usize {
        self.capacity_blocks().saturating_sub(self.guarded_cells)
    }

    /// False if no eviction could make room for such a block.
    pub fn may_fit(&self, block_bytes: usize) -> bool {
        is_block_size(block_bytes)
            && pages_for(block_bytes) <= self.space.pages() - self.guarded_pages
    }

    pub fn is_in_use(&self, id: &BlockId) -> bool {
        self.catalog.get(id).is_some_and(|entry| entry.value.in_use)
    }

    /// Free memory, or that of blocks whose standing is at most `limit`.
    pub fn take(&mut self, block_bytes: usize, limit: Standing) -> Option<Room> {
        let pages = self.may_fit(block_bytes).then(|| pages_for(block_bytes))?;
        let mut shape = self.trend.shape(pages, self.space.pages().into());
        shape.on_grid |= self.engine_pages == Some(pages);
        let extent = self.space.take(shape).or_else(|| self.evict(shape, limit))?;
        self.trend.record(pages);
        self.guard(extent);
        Some(Room { frame: self.arena.lend(self.space.range(extent).start, block_bytes), extent })
    }

    pub fn give_back(&mut self, room: Room) {
        self.unguard(room.extent);
        self.space.give_back(room.extent);
    }

    /// Caches `room` and returns true, unless the block is here already.
    pub fn insert(&mut self, room: Room, key: BlockKey, checksum: Option<Checksum>) -> bool {
        if self.catalog.contains(&key.id()) {
            self.give_back(room);
            return false;
        }
        let Room { frame, extent } = room;
        self.unguard(extent);
        let block = Arc::new(Block::new(key.clone(), frame, checksum));
        let resident = Resident { block, extent, pins: 0, in_use: false, saving: Saving::No };
        // The caller pins it next.
        let handle = self.catalog.insert(key, resident, Standing::Held);
        self.space.assign(extent, handle);
        true
    }

    pub fn pin(&mut self, id: &BlockId, purpose: Purpose) -> Option<Hold> {
        let handle = self.catalog.tree().find(id)?;
        let resident = &mut self.catalog.tree_mut().value_mut(handle).value;
        resident.pins += 1;
        resident.in_use |= purpose == Purpose::Use;
        let (block, extent) = (resident.block.clone(), resident.extent);
        if resident.pins == 1 {
            self.guard(extent);
            self.catalog.tree_mut().set_standing(handle, Standing::Held);
        }
        Some(Hold { block, handle })
    }

    /// Takes back what [`pin`](Self::pin) gave. Returns whether that ended a use of the block.
    pub fn unpin(&mut self, Hold { handle, .. }: Hold) -> bool {
        let resident = &mut self.catalog.tree_mut().value_mut(handle).value;
        resident.pins -= 1;
        if resident.pins > 0 {
            return false;
        }
        let used = mem::take(&mut resident.in_use);
        let (extent, standing) = (resident.extent, resident.standing());
        self.unguard(extent);
        if used {
            self.catalog.tree_mut().touch(handle);
        }
        self.catalog.tree_mut().set_standing(handle, standing);
        used
    }

    /// Brings what a pin reads of these blocks into the CPU's cache, with many misses in flight.
    pub fn prefetch(&self, handles: impl Iterator<Item = Handle>) {
        for handle in handles {
            let Resident { block, extent, .. } = &self.catalog.tree().value(handle).value;
            black_box((Arc::strong_count(block), block.pages(), self.space.range(*extent)));
        }
    }

    pub fn tree_mut(&mut self) -> &mut Tree<Entry<Resident>> {
        self.catalog.tree_mut()
    }

    /// Drops a block, unless it is pinned or being saved.
    pub fn discard(&mut self, id: &BlockId, why: Departure) {
        if self.catalog.get(id).is_some_and(|entry| entry.value.standing() != Standing::Held)
            && let Some(extent) = self.forget(id, why)
        {
            self.space.give_back(extent);
        }
    }

    fn evict(&mut self, shape: Shape, limit: Standing) -> Option<Extent> {
        let tree = self.catalog.tree();
        let victims = tree.victims().take_while(|rank| rank.standing <= limit);
        let home = |entry: &Entry<Resident>| (&self.space, entry.value.extent);
        let (_, window) = cheapest_window(tree, victims, home, shape, limit)?;
        let (extent, evicted) = self.space.seize(window);
        for (handle, _) in evicted {
            self.forget(&self.catalog.tree().id(handle), Departure::Evicted);
        }
        Some(extent)
    }

    /// Removes a block from everything but the space.
    fn forget(&mut self, id: &BlockId, why: Departure) -> Option<Extent> {
        let resident = self.catalog.remove(id, why)?.value;
        if let Saving::Queued { ticket } = resident.saving {
            self.backlog.queue.remove(&ticket);
        }
        Some(resident.extent)
    }

    fn guard(&mut self, extent: Extent) {
        let (pages, cells) = self.footprint(extent);
        self.guarded_pages += pages;
        self.guarded_cells += cells;
    }

    fn unguard(&mut self, extent: Extent) {
        let (pages, cells) = self.footprint(extent);
        self.guarded_pages -= pages;
        self.guarded_cells -= cells;
    }

    fn footprint(&self, extent: Extent) -> (Pages, usize) {
        let range = self.space.range(extent);
        let cells =
            self.engine_pages.map_or(0, |cell| range.end.div_ceil(cell) - range.start / cell);
        (range.end - range.start, cells as usize)
    }
}

fn is_block_size(bytes: usize) -> bool {
    (1..=MAX_BLOCK_BYTES).contains(&bytes)
}
