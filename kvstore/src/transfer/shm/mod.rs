//! Carries blocks through shared memory. The receiver pulls: neither side can write to the other's
//! memory, so a peer that is paused for any length of time can spoil nothing.

mod window;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use socket2::SockAddr;
pub(super) use window::Windows;
use window::{Staging, Window};

use super::{
    TransferError,
    carrier::{Carrier, Incoming, Outgoing},
    checksums::Checksums,
    lease::{self, Leases, STEP_BYTES},
    wire::Wire,
};
use crate::Checksum;

/// A name in the abstract namespace: it needs no folder, and goes with its process.
pub(super) fn socket_address(name: [u8; 16]) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0hearth-transfer-{:032x}", u128::from_le_bytes(name)))
}

pub(super) struct Shm {
    theirs: Arc<Window>,
    /// A server has none.
    staging: Option<Staging>,
    leases: Leases,
}

impl Shm {
    pub fn client(wire: &mut Wire, windows: &Windows) -> Result<Self, TransferError> {
        let (staging, descriptor) = Staging::new()?;
        wire.send_descriptor(descriptor.as_fd())?;
        let theirs = windows.map(wire.receive_descriptor()?)?;
        Ok(Self { theirs, staging: Some(staging), leases: Leases::default() })
    }

    pub fn server(wire: &mut Wire, arena: BorrowedFd<'_>) -> Result<Self, TransferError> {
        let theirs = Arc::new(Window::map(&wire.receive_descriptor()?)?);
        wire.send_descriptor(arena)?;
        Ok(Self { theirs, staging: None, leases: Leases::default() })
    }
}

impl Carrier for Shm {
    fn send(&mut self, wire: &mut Wire, blocks: &[Outgoing<'_>]) -> Result<(), TransferError> {
        let handles = match &mut self.staging {
            Some(staging) => lease::stage(blocks, staging.bytes()),
            None => lease::in_place(blocks),
        };
        self.leases.lend(wire, handles)
    }

    fn receive(
        &mut self,
        wire: &mut Wire,
        blocks: &mut [Incoming<'_>],
    ) -> Result<Vec<Option<Checksum>>, TransferError> {
        let handles = self.leases.borrow(wire, blocks.len())?;
        let mut checksums = Checksums::new(blocks.iter().map(|(id, buffer)| (*id, buffer.len())));
        for ((_, buffer), handle) in blocks.iter_mut().zip(&handles) {
            let mut offset = handle.offset;
            for piece in buffer.steps(STEP_BYTES) {
                self.theirs.copy(offset, piece)?;
                checksums.update(piece);
                offset += piece.len() as u64;
            }
        }
        self.leases.give_back(wire, checksums, &handles)
    }
}
