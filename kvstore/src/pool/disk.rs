//! The life of a pool's NVMe tier. The folder stays locked until the last write has ended.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;

use super::{shared::Shared, write_behind::WriteBehind};
use crate::{
    NvmeConfig, OpenError,
    dram::Frame,
    nvme::{Folder, Index, NvmeTier, Slabs},
};

pub(super) struct Disk {
    pub shared: Arc<Shared>,
    pub slabs: Slabs,
    /// Restores take turns. One already fills the disk's bandwidth, and the next finds in DRAM
    /// the blocks that they have in common.
    pub restore_turn: Mutex<()>,
    writer: Option<JoinHandle<()>>,
    _folder: Folder,
}

impl Disk {
    /// Gives the ledger its NVMe tier, and starts write-behind.
    pub fn attach(
        shared: &Arc<Shared>,
        config: &NvmeConfig,
        block_bytes: usize,
    ) -> Result<Self, OpenError> {
        let folder = Folder::open(&config.dir, block_bytes)?;
        let slot_bytes = Frame::padded_bytes(block_bytes) as u64;
        let slots = config.capacity_bytes / slot_bytes;
        let slabs = Slabs::new(folder.slabs_dir(), slot_bytes);
        if let Err(error) = slabs.truncate(slots) {
            tracing::warn!(%error, "cannot cut the NVMe tier's files to its capacity");
        }
        let (index, records) = Index::load(folder.index_dir());
        shared.state.lock().ledger.nvme = Some(NvmeTier::new(slots, records));

        let write_behind = WriteBehind {
            shared: shared.clone(),
            slabs: slabs.clone(),
            index,
            warned_of_room: false,
        };
        let writer = thread::Builder::new()
            .name("kv-write-behind".into())
            .spawn(|| write_behind.run())
            .map_err(OpenError::Thread)?;
        Ok(Self {
            shared: shared.clone(),
            slabs,
            restore_turn: Mutex::new(()),
            writer: Some(writer),
            _folder: folder,
        })
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.state.lock().closing = true;
        self.shared.work.notify_one();
        if let Some(Err(_)) = self.writer.take().map(JoinHandle::join) {
            tracing::error!("write-behind panicked");
        }
    }
}
