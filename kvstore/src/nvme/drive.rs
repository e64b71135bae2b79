//! The files on one drive. A drive describes itself fully, so drives can be added, removed or named
//! in another order between runs.

use std::{
    collections::HashSet,
    io::{self, IoSliceMut},
    path::Path,
};

use parking_lot::Mutex;

use super::{
    MOST_DRIVES, NvmeTier, Place, Record, Removal, folder::Folder, index::Index,
    slab_file::SlabFile,
};
use crate::{
    BlockId, BlockKey, Checksum, NvmeConfig, OpenError,
    dram::Frame,
    space::{PAGE_BYTES, Pages},
};

pub(crate) struct Drive {
    pub slab: SlabFile,
    index: Index,
    /// Keeps commits in the order of the removals that they carry.
    commit_turn: Mutex<()>,
    /// Last, so that it stays locked until the files are closed.
    _folder: Folder,
}

/// The siblings on either side of a key. The key itself may be either.
#[derive(Default)]
pub(crate) struct Neighbours {
    pub before: Option<BlockKey>,
    pub after: Option<BlockKey>,
}

impl Drive {
    /// Locks every folder, and resumes from whatever is readable in them.
    pub fn open_all(config: &NvmeConfig) -> Result<(Vec<Self>, NvmeTier), OpenError> {
        let count = config.dirs.len();
        if !(1..=MOST_DRIVES).contains(&count)
            || HashSet::<_>::from_iter(&config.dirs).len() < count
        {
            return Err(OpenError::Drives);
        }
        let share_pages = config.capacity_bytes / (count * PAGE_BYTES) as u64;
        let share_pages = Pages::try_from(share_pages).map_err(|_| OpenError::Drives)?;
        let drives =
            config.dirs.iter().map(|dir| Self::open(dir)).collect::<Result<Vec<_>, _>>()?;
        // A scan that fails erases its index, so this repeats at most once for each drive.
        loop {
            let mut tier = NvmeTier::new(config.capacity_bytes, share_pages, count);
            let resumed = drives.iter().enumerate().try_for_each(|(number, drive)| {
                let file_pages = drive.slab.cut_to(share_pages);
                let scanned = drive.index.scan(|record| tier.resume(number, file_pages, record));
                scanned.map(|()| tier.end_growth(number, Some(file_pages)))
            });
            if resumed.is_ok() {
                return Ok((drives, tier));
            }
        }
    }

    fn open(dir: &Path) -> Result<Self, OpenError> {
        let folder = Folder::open(dir)?;
        Ok(Self {
            slab: SlabFile::new(folder.slab_path()),
            index: Index::open(folder.index_dir())?,
            commit_turn: Mutex::new(()),
            _folder: folder,
        })
    }

    /// Reads blocks that lie back to back. Each frame that now holds the very bytes that were written
    /// for its id gets its record.
    pub fn read(&self, blocks: &mut [(BlockId, Place, &mut Frame)]) -> Vec<Option<Record>> {
        let Some(page) = blocks.first().map(|(_, place, _)| place.page) else { return Vec::new() };
        let buffers = blocks.iter_mut().map(|(.., frame)| IoSliceMut::new(frame.padded_mut()));
        // The blocks before the failure may be whole. The checksums will tell.
        if let Err(error) = self.slab.read(page, &mut buffers.collect::<Vec<_>>()) {
            tracing::warn!(%error, "cannot read from the NVMe tier");
        }
        let check = |(id, place, frame): &(BlockId, Place, &mut Frame)| {
            let record = self.index.record(place.page).filter(|record| record.key.id() == *id)?;
            (Checksum::of(id, frame.block()) == record.checksum).then_some(record)
        };
        blocks.iter().map(check).collect()
    }

    /// Rewrites the index, so that its files keep no token of a removed block.
    pub fn compact(&self) {
        self.index.compact();
    }

    pub fn neighbours(&self, key: &BlockKey, current: impl Fn(&BlockKey) -> bool) -> Neighbours {
        self.index.neighbours(key, current)
    }

    /// Adds `records` to the index, after the removals that are `pending` by then. `done` learns how
    /// many those were.
    pub fn commit(
        &self,
        records: &[Record],
        pending: impl FnOnce() -> Vec<Removal>,
        done: impl FnOnce(usize),
    ) -> io::Result<()> {
        let _turn = self.commit_turn.lock();
        let removals = pending();
        self.index.commit(&removals, records)?;
        done(removals.len());
        Ok(())
    }
}
