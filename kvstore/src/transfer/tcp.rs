//! Carries blocks on the connection itself: their bytes, then their checksums. The kernel copies
//! straight from and into their memory.

use std::io;

use socket2::{SockAddr, Socket};

use super::{
    TransferError,
    carrier::{Carrier, Incoming, Outgoing},
    checksums::Checksums,
    message::Message,
    wire::Wire,
};
use crate::Checksum;

/// The bytes between a system call and their checksum. They must stay in a core's own cache.
const STEP_BYTES: usize = 256 << 10;
/// Linux takes at most 1,024 slices in one call.
const STEP_PIECES: usize = 1000;

pub(super) struct Tcp;

impl Tcp {
    pub fn new(socket: &Socket) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let ip = |address: SockAddr| address.as_socket().map(|address| address.ip());
        if ip(socket.peer_addr()?) == ip(socket.local_addr()?) {
            // Within a host there is no congestion, and BBR's pacing halves the rate. Any process
            // may choose Reno, though a sandbox may not let it.
            let _ = socket.set_tcp_congestion(b"reno");
            socket.set_send_buffer_size(STEP_BYTES)?;
        }
        Ok(Self)
    }
}

impl Carrier for Tcp {
    fn send(&mut self, wire: &mut Wire, blocks: &[Outgoing<'_>]) -> Result<(), TransferError> {
        if let Some(checksums) = blocks.iter().map(|block| block.checksum).collect() {
            let pieces: Vec<_> =
                blocks.iter().flat_map(|block| block.bytes.steps(usize::MAX)).collect();
            return wire.write(&pieces, Some(&Message::Checksums(checksums)));
        }
        let mut checksums =
            Checksums::new(blocks.iter().map(|block| (block.id, block.bytes.len())));
        let mut pieces = blocks.iter().flat_map(|block| block.bytes.steps(STEP_BYTES)).peekable();
        while let Some(step) = next_step(&mut pieces) {
            step.iter().for_each(|piece| checksums.update(piece));
            let trailer = pieces.peek().is_none().then(|| Message::Checksums(checksums.finish()));
            wire.write(&step, trailer.as_ref())?;
        }
        Ok(())
    }

    fn receive(
        &mut self,
        wire: &mut Wire,
        blocks: &mut [Incoming<'_>],
    ) -> Result<Vec<Option<Checksum>>, TransferError> {
        let mut checksums = Checksums::new(blocks.iter().map(|(id, buffer)| (*id, buffer.len())));
        let mut pieces = blocks.iter_mut().flat_map(|(_, buffer)| buffer.steps(STEP_BYTES));
        while let Some(mut step) = next_step(&mut pieces) {
            wire.read(&mut step)?;
            step.iter().for_each(|piece| checksums.update(piece));
        }
        match wire.receive()? {
            Message::Checksums(expected) => checksums.verify(&expected),
            _ => Err(TransferError::OUT_OF_TURN),
        }
    }
}

/// Gathers small blocks into one system call.
fn next_step<Piece: AsRef<[u8]>>(pieces: &mut impl Iterator<Item = Piece>) -> Option<Vec<Piece>> {
    let (mut step, mut step_bytes) = (Vec::new(), 0);
    while step_bytes < STEP_BYTES
        && step.len() < STEP_PIECES
        && let Some(piece) = pieces.next()
    {
        step_bytes += piece.as_ref().len();
        step.push(piece);
    }
    (!step.is_empty()).then_some(step)
}
