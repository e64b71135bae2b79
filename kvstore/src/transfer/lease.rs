//! The rounds of the transports on which the receiver reads the sender's memory.
//!
//! ```text
//! sender ──Handles(lease)──▶ receiver   copies, then checksums its copy
//!        ◀─Release(lease)───
//! ```
//!
//! A server lends blocks where they lie in its arena, and a client from a staging area. A receiver
//! that outlasts its lease may copy from reused memory, and then its checksum fails.

use super::{
    TransferError,
    carrier::Outgoing,
    checksums::Checksums,
    message::{Handle, Message},
    wire::Wire,
};
use crate::Checksum;

/// The bytes between a copy and their checksum. They must stay in a core's own cache.
pub(super) const STEP_BYTES: usize = 64 << 10;

/// Each side counts the rounds, so a handle is good for one only.
#[derive(Default)]
pub(super) struct Leases {
    latest: u64,
}

impl Leases {
    /// Returns once the receiver has released the handles.
    pub fn lend(&mut self, wire: &mut Wire, handles: Vec<Handle>) -> Result<(), TransferError> {
        self.latest += 1;
        wire.queue(&Message::Handles { lease: self.latest, handles });
        match wire.receive()? {
            Message::Release(lease) if lease == self.latest => Ok(()),
            _ => Err(TransferError::OUT_OF_TURN),
        }
    }

    pub fn borrow(&mut self, wire: &mut Wire, blocks: usize) -> Result<Vec<Handle>, TransferError> {
        self.latest += 1;
        let handles = match wire.receive()? {
            Message::Handles { lease, handles } if lease == self.latest => handles,
            _ => return Err(TransferError::OUT_OF_TURN),
        };
        if handles.len() != blocks {
            return Err(TransferError::Protocol("a wrong number of handles"));
        }
        Ok(handles)
    }

    /// Ends a borrow, and gives the checksum of each copy that matches its handle's.
    pub fn give_back(
        &self,
        wire: &mut Wire,
        copied: Checksums,
        handles: &[Handle],
    ) -> Result<Vec<Option<Checksum>>, TransferError> {
        wire.queue(&Message::Release(self.latest));
        copied.verify(&handles.iter().map(|handle| handle.checksum).collect::<Vec<_>>())
    }
}

/// The handles of a server's own blocks.
pub(super) fn in_place(blocks: &[Outgoing<'_>]) -> Vec<Handle> {
    let handle =
        |block: &Outgoing<'_>| Some(Handle { offset: block.offset?, checksum: block.checksum? });
    blocks.iter().filter_map(handle).collect()
}

/// Copies `blocks` to where the server can read them.
pub(super) fn stage(blocks: &[Outgoing<'_>], staging: &mut [u8]) -> Vec<Handle> {
    let mut offset = 0;
    let stage_block = |block: &Outgoing<'_>| {
        let start = offset;
        let mut checksums = Checksums::new([(block.id, block.bytes.len())]);
        for step in block.bytes.steps(STEP_BYTES) {
            staging[offset..][..step.len()].copy_from_slice(step);
            offset += step.len();
            if block.checksum.is_none() {
                checksums.update(step);
            }
        }
        let checksum = block.checksum.unwrap_or_else(|| checksums.finish()[0]);
        Handle { offset: start as u64, checksum }
    };
    blocks.iter().map(stage_block).collect()
}
