//! The server's half of each round. A round owns its pins and slots until its last byte has moved
//! or its connection has failed, and a put is answered only after it is published.

use std::time::Duration;

use rustix::{net::sockopt::socket_peercred, process::geteuid};

use super::{Shared, roster::Seat};
use crate::{
    BlockId, BlockKey, Pinned, Writing,
    transfer::{
        MAX_BLOCK_BYTES, SMALL_BYTES, Sink, Source, Stored, TransferError, Transport,
        carrier::{Carrier, Outgoing},
        handshake,
        message::{Message, RailAddress},
        shm::Shm,
        tcp::Tcp,
        wire::{Patience, Wire},
    },
};

/// Longer than a client keeps a connection that it does not use.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

struct Session<'a> {
    shared: &'a Shared,
    wire: Wire,
    carrier: Box<dyn Carrier>,
}

/// Answers one connection until it fails or falls idle.
pub(super) fn serve(
    shared: &Shared,
    seat: &Seat<'_>,
    transport: Transport,
) -> Result<(), TransferError> {
    let mut session = Session::open(shared, seat, transport)?;
    while session.wire.stirs_within(IDLE_LIMIT) {
        session.wire.patience = Patience::new(shared.options.timeout, None);
        match session.wire.receive()? {
            Message::Exists(ids) => session.exists(&ids),
            Message::Get(wanted) => session.get(&wanted)?,
            Message::Offer { eager, blocks } => session.put(blocks, eager)?,
            Message::Rails(rails) => session.move_to_rdma(&rails)?,
            _ => return Err(TransferError::OUT_OF_TURN),
        }
        session.wire.flush()?;
        // Small requests come in runs.
        session.wire.spin();
    }
    Ok(())
}

impl<'a> Session<'a> {
    fn open(
        shared: &'a Shared,
        seat: &Seat<'_>,
        transport: Transport,
    ) -> Result<Self, TransferError> {
        let secret = shared.options.secret.as_ref();
        let mut wire = Wire::new(seat.socket.clone(), Patience::new(shared.options.timeout, None))?;
        // The arena shows every block, to one who knows no id. Loopback alone does not earn that.
        if transport == Transport::Shm
            && secret.is_none()
            && !socket_peercred(wire.socket()).is_ok_and(|peer| peer.uid == geteuid())
        {
            return Err(TransferError::NoSharedMemory);
        }
        handshake::answer(&mut wire, secret, transport, shared.local_name, || seat.admit())?;
        let carrier: Box<dyn Carrier> = match transport {
            Transport::Tcp | Transport::Rdma => Box::new(Tcp::new(wire.socket())?),
            Transport::Shm => {
                let arena = shared.pool.arena();
                let descriptor = arena.memfd().ok_or(TransferError::NoSharedMemory)?;
                Box::new(Shm::server(&mut wire, descriptor)?)
            }
        };
        Ok(Self { shared, wire, carrier })
    }

    fn move_to_rdma(&mut self, theirs: &[RailAddress]) -> Result<(), TransferError> {
        match &self.shared.lender {
            None => self.wire.queue(&Message::Rails(Vec::new())),
            Some(lender) => {
                if let Some(carrier) = lender.accept(&mut self.wire, theirs)? {
                    self.carrier = carrier;
                }
            }
        }
        Ok(())
    }

    fn holds(&self, ids: &[BlockId]) -> Vec<bool> {
        self.shared.pool.locate(ids).iter().map(Option::is_some).collect()
    }

    fn exists(&mut self, ids: &[BlockId]) {
        self.wire.is_brisk = true;
        self.wire.queue(&Message::Found(self.holds(ids)));
    }

    fn get(&mut self, wanted: &[(BlockId, u32)]) -> Result<(), TransferError> {
        let (ids, rooms): (Vec<_>, Vec<_>) =
            wanted.iter().map(|&(id, room)| (id, MAX_BLOCK_BYTES.min(room as usize))).unzip();
        self.wire.is_brisk = matches!(rooms[..], [..=SMALL_BYTES]);
        let grant = self.shared.budget.grant(&rooms);
        let found = self.shared.pool.get(&ids[..grant.blocks]);
        let length = |block: &Option<Pinned>| block.as_ref().map_or(0, |block| block.len() as u32);
        self.wire.queue(&Message::Lengths(found.iter().map(length).collect()));

        let fitting =
            |(block, room): (Option<Pinned>, _)| block.filter(|block| block.len() <= room);
        let pins: Vec<_> = found.into_iter().zip(rooms).filter_map(fitting).collect();
        let blocks: Vec<_> = pins.iter().map(Outgoing::from).collect();
        if !blocks.is_empty() {
            self.carrier.send(&mut self.wire, &blocks)?;
        }
        drop(blocks);
        self.shared.pool.release(pins);
        Ok(())
    }

    fn put(&mut self, offered: Vec<(BlockKey, u32)>, eager: bool) -> Result<(), TransferError> {
        let (keys, sizes): (Vec<_>, Vec<_>) =
            offered.into_iter().map(|(key, length)| (key, length as usize)).unzip();
        if sizes.iter().any(|size| !(1..=MAX_BLOCK_BYTES).contains(size))
            || (eager && sizes.iter().sum::<usize>() > SMALL_BYTES)
        {
            return Err(TransferError::Protocol("an offer of an impossible size"));
        }
        self.wire.is_brisk = eager;
        let grant = self.shared.budget.grant(&sizes);
        let count = if eager { sizes.len() } else { grant.blocks };
        let ids: Vec<_> = keys[..count].iter().map(BlockKey::id).collect();
        let mut places = self.make_room(&ids, &sizes);
        if eager {
            for (place, size) in places.iter_mut().zip(sizes) {
                if let Place::Unwanted(_, sink) = place {
                    sink.resize(size, 0);
                }
            }
        } else {
            let wanted = places.iter().map(|place| matches!(place, Place::Slot(_)));
            self.wire.queue(&Message::Wanted(wanted.collect()));
        }

        let buffers = ids.into_iter().zip(places.iter_mut().map(Place::bytes));
        let buffers = buffers.filter(|(_, buffer)| !buffer.is_empty());
        let mut incoming: Vec<_> = buffers.map(|(id, buffer)| (id, Sink::whole(buffer))).collect();
        let mut checksums = match incoming.is_empty() {
            true => Vec::new().into_iter(),
            false => self.carrier.receive(&mut self.wire, &mut incoming)?.into_iter(),
        };
        drop(incoming);
        let (mut outcome, mut intact) = (Vec::new(), Vec::new());
        for (mut place, key) in places.into_iter().zip(keys) {
            let checksum = if place.bytes().is_empty() { None } else { checksums.next().flatten() };
            outcome.push(match place {
                Place::Unwanted(stored, _) => stored,
                Place::Slot(_) if checksum.is_none() => Stored::Damaged,
                Place::Slot(slot) => {
                    intact.push((slot, key, checksum));
                    Stored::Written
                }
            });
        }
        self.shared.pool.release(self.shared.pool.publish_many(intact));
        self.wire.queue(&Message::Outcome(outcome));
        Ok(())
    }

    fn make_room(&self, ids: &[BlockId], sizes: &[usize]) -> Vec<Place> {
        let held = self.holds(ids);
        let lacking = sizes.iter().zip(&held).filter(|(_, held)| !**held);
        let lacking: Vec<_> = lacking.map(|(size, _)| *size).collect();
        let mut slots = self.shared.pool.allocate_many(&lacking).into_iter();
        let place = |held| match held {
            true => Place::Unwanted(Stored::Present, Vec::new()),
            false => slots.next().map_or(Place::Unwanted(Stored::NoRoom, Vec::new()), Place::Slot),
        };
        held.into_iter().map(place).collect()
    }
}

/// Where an offered block goes.
enum Place {
    Slot(Writing),
    /// With the reason, and somewhere to discard the bytes if they come unasked.
    Unwanted(Stored, Vec<u8>),
}

impl Place {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Slot(slot) => slot,
            Self::Unwanted(_, sink) => sink,
        }
    }
}

impl<'a> From<&'a Pinned> for Outgoing<'a> {
    fn from(block: &'a Pinned) -> Self {
        let (checksum, offset) = (Some(block.checksum()), Some(block.offset() as u64));
        Self { id: block.id(), bytes: Source::whole(block), checksum, offset }
    }
}
