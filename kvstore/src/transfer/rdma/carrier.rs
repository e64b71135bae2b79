//! The rounds of an RDMA connection. Blocks are read in slices, which the rails take in turn, and
//! each slice is checksummed while later ones are under way.
//!
//! A round that fails destroys the rails before it returns, so no read outlives its buffers.

#![allow(unsafe_code)]

use std::{slice, sync::Arc, thread};

use super::{
    rail::{DEPTH, Place, Rail},
    region::{Region, RegisteredArena, Staging},
};
use crate::{
    Checksum,
    transfer::{
        TransferError,
        carrier::{Carrier, Incoming, Outgoing},
        checksums::Checksums,
        lease::{self, Leases},
        message::{Handle, Message},
        wire::Wire,
    },
};

const SLICE_BYTES: usize = 128 << 10;

pub struct Rdma {
    // Fields drop in order, so the rails go before the memory that they use.
    rails: Vec<Rail>,
    /// What a server lends.
    arena: Option<Arc<RegisteredArena>>,
    staging: Option<Staging>,
    leases: Leases,
}

/// One read.
struct Slice<'a> {
    from: u64,
    into: u64,
    /// Where its bytes belong. The NIC writes here, unless the round is staged.
    bytes: &'a mut [u8],
}

impl Rdma {
    pub fn new(rails: Vec<Rail>, arena: Option<Arc<RegisteredArena>>) -> Self {
        Self { rails, arena, staging: None, leases: Leases::default() }
    }
}

impl Carrier for Rdma {
    fn send(&mut self, wire: &mut Wire, blocks: &[Outgoing<'_>]) -> Result<(), TransferError> {
        let (region, handles) = match &self.arena {
            Some(arena) => (&arena.region, lease::in_place(blocks)),
            None => {
                let bytes = blocks.iter().map(|block| block.bytes.len()).sum();
                let Staging { region, memory } =
                    Staging::fit(&mut self.staging, bytes).map_err(TransferError::Rdma)?;
                (&*region, lease::stage(blocks, memory))
            }
        };
        let keys = self.rails.iter().map(|rail| region.keys(rail.nic).1);
        wire.queue(&Message::Keys(keys.collect()));
        self.leases.lend(wire, handles)
    }

    fn receive(
        &mut self,
        wire: &mut Wire,
        blocks: &mut [Incoming<'_>],
    ) -> Result<Vec<Option<Checksum>>, TransferError> {
        let keys = match wire.receive()? {
            Message::Keys(keys) if !keys.is_empty() && keys.len() == self.rails.len() => keys,
            _ => return Err(TransferError::OUT_OF_TURN),
        };
        let handles = self.leases.borrow(wire, blocks.len())?;
        let mut checksums = Checksums::new(blocks.iter().map(|(id, buffer)| (*id, buffer.len())));

        let arena = {
            let mut pieces = blocks.iter_mut().flat_map(|(_, buffer)| buffer.steps(usize::MAX));
            let arena = pieces.next().and_then(RegisteredArena::containing);
            arena.filter(|arena| pieces.all(|piece| arena.region.offset_of(piece).is_some()))
        };
        let (region, staged) = match &arena {
            Some(arena) => (&arena.region, None),
            None => {
                let bytes = blocks.iter().map(|(_, buffer)| buffer.len()).sum();
                let Staging { region, memory } =
                    Staging::fit(&mut self.staging, bytes).map_err(TransferError::Rdma)?;
                (&*region, Some(memory.as_mut_ptr()))
            }
        };
        let mut slices = slices(blocks, &handles, region);
        let landed = |slice: &mut Slice<'_>| {
            if let Some(staging) = staged {
                let (offset, length) = (slice.into as usize, slice.bytes.len());
                // SAFETY: this slice's read has completed, no other writes to its part of the
                // staging area, and that area holds the whole round.
                slice
                    .bytes
                    .copy_from_slice(unsafe { slice::from_raw_parts(staging.add(offset), length) });
            }
            checksums.update(slice.bytes);
        };
        // The rails come back only after a whole round. An error or a panic drops them.
        self.rails =
            read(std::mem::take(&mut self.rails), &keys, region, &mut slices, wire, landed)?;
        self.leases.give_back(wire, checksums, &handles)
    }
}

/// Buffers that are not in `region` are given places in it, end to end.
fn slices<'a>(
    blocks: &'a mut [Incoming<'_>],
    handles: &[Handle],
    region: &Region,
) -> Vec<Slice<'a>> {
    let (mut slices, mut staged_bytes) = (Vec::new(), 0);
    for ((_, buffer), handle) in blocks.iter_mut().zip(handles) {
        let mut from = handle.offset;
        for bytes in buffer.steps(SLICE_BYTES) {
            let length = bytes.len() as u64;
            let into = region.offset_of(bytes).unwrap_or(staged_bytes);
            slices.push(Slice { from, into, bytes });
            (from, staged_bytes) = (from.wrapping_add(length), staged_bytes + length);
        }
    }
    slices
}

/// Calls `landed` for each slice, in order.
fn read(
    mut rails: Vec<Rail>,
    remote_keys: &[u32],
    region: &Region,
    slices: &mut [Slice<'_>],
    wire: &Wire,
    mut landed: impl FnMut(&mut Slice<'_>),
) -> Result<Vec<Rail>, TransferError> {
    let (width, mut posted) = (rails.len(), 0);
    for awaited in 0..slices.len() {
        while posted < slices.len().min(awaited + DEPTH * width) {
            let (slice, rail) = (&slices[posted], &mut rails[posted % width]);
            let from = Place { key: remote_keys[posted % width], offset: slice.from };
            let into = Place { key: region.keys(rail.nic).0, offset: slice.into };
            // SAFETY: slices do not overlap, and are borrowed until this function returns. By then
            // every read has been collected, or `rails` has been dropped.
            unsafe { rail.read(from, into, slice.bytes.len() as u32) }
                .map_err(TransferError::Rdma)?;
            posted += 1;
        }
        // A slice takes microseconds, which is less than being woken would.
        while !rails[awaited % width].collect().map_err(TransferError::Rdma)? {
            wire.patience.check()?;
            thread::yield_now();
        }
        landed(&mut slices[awaited]);
    }
    Ok(rails)
}
