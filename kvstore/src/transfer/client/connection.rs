//! The client's half of each round. A server that is short of room answers only the leading blocks
//! of a request, and is asked again for the rest.

use super::{Loaded, traffic::Meter};
use crate::{
    BlockId, BlockKey,
    transfer::{
        MAX_BLOCK_BYTES, SMALL_BYTES, Sink, Stored, TransferError, Transport,
        carrier::{Carrier, Incoming, Outgoing},
        message::Message,
        wire::Wire,
    },
};

pub(super) struct Connection {
    pub wire: Wire,
    pub transport: Transport,
    pub carrier: Box<dyn Carrier>,
    pub meter: Meter,
}

impl Connection {
    pub fn exists(&mut self, ids: &[BlockId]) -> Result<Vec<bool>, TransferError> {
        self.wire.is_brisk = true;
        self.wire.queue(&Message::Exists(ids.to_vec()));
        match self.wire.receive()? {
            Message::Found(found) if found.len() == ids.len() => Ok(found),
            _ => Err(TransferError::OUT_OF_TURN),
        }
    }

    /// A failure zeroes what it had written, because the round's next try may find fewer blocks.
    pub fn get(&mut self, blocks: &mut [Incoming<'_>]) -> Result<Vec<Loaded>, TransferError> {
        let mut loaded = Vec::with_capacity(blocks.len());
        let mut outcome = Ok(());
        while outcome.is_ok() && loaded.len() < blocks.len() {
            let more = self.get_leading(&mut blocks[loaded.len()..]);
            outcome = more.map(|more| loaded.extend(more));
        }
        if let Err(error) = outcome.and_then(|()| self.wire.flush()) {
            for ((_, buffer), loaded) in blocks.iter_mut().zip(loaded) {
                if let Loaded::Hit { bytes, .. } = loaded {
                    buffer.leading(bytes).zero();
                }
            }
            return Err(error);
        }
        Ok(loaded)
    }

    fn get_leading(&mut self, blocks: &mut [Incoming<'_>]) -> Result<Vec<Loaded>, TransferError> {
        let room = |buffer: &Sink<'_>| buffer.len().min(MAX_BLOCK_BYTES);
        self.wire.is_brisk = matches!(blocks, [(_, only)] if only.len() <= SMALL_BYTES);
        let wanted = blocks.iter().map(|(id, buffer)| (*id, room(buffer) as u32));
        self.wire.queue(&Message::Get(wanted.collect()));
        let lengths = match self.wire.receive()? {
            Message::Lengths(lengths) if (1..=blocks.len()).contains(&lengths.len()) => lengths,
            _ => return Err(TransferError::OUT_OF_TURN),
        };
        let (mut loaded, mut incoming) = (Vec::new(), Vec::new());
        for ((id, buffer), length) in blocks.iter_mut().zip(lengths) {
            loaded.push(match length as usize {
                0 => Loaded::Miss,
                bytes if bytes > room(buffer) => Loaded::TooLarge { bytes },
                bytes => {
                    incoming.push((*id, buffer.leading(bytes)));
                    // Until its checksum says otherwise.
                    Loaded::Damaged
                }
            });
        }
        if incoming.is_empty() {
            return Ok(loaded);
        }
        let checksums = self
            .carrier
            .receive(&mut self.wire, &mut incoming)
            .inspect_err(|_| incoming.iter_mut().for_each(|(_, buffer)| buffer.zero()))?;
        let unproven = loaded.iter_mut().filter(|loaded| **loaded == Loaded::Damaged);
        for ((loaded, (_, mut buffer)), checksum) in unproven.zip(incoming).zip(checksums) {
            match checksum {
                Some(checksum) => *loaded = Loaded::Hit { bytes: buffer.len(), checksum },
                // These may be the bytes of whichever block has taken its place.
                None => buffer.zero(),
            }
            self.meter.count(self.transport, |traffic| match *loaded {
                Loaded::Hit { bytes, .. } => {
                    traffic.received_blocks += 1;
                    traffic.received_bytes += bytes as u64;
                }
                _ => traffic.damaged_blocks += 1,
            });
        }
        Ok(loaded)
    }

    pub fn put(
        &mut self,
        blocks: &[(&BlockKey, Outgoing<'_>)],
    ) -> Result<Vec<Stored>, TransferError> {
        let mut stored = Vec::with_capacity(blocks.len());
        while stored.len() < blocks.len() {
            stored.extend(self.put_leading(&blocks[stored.len()..])?);
        }
        Ok(stored)
    }

    fn put_leading(
        &mut self,
        blocks: &[(&BlockKey, Outgoing<'_>)],
    ) -> Result<Vec<Stored>, TransferError> {
        let eager = matches!(blocks, [(_, only)] if only.bytes.len() <= SMALL_BYTES);
        self.wire.is_brisk = eager;
        let offered = blocks.iter().map(|(key, block)| ((*key).clone(), block.bytes.len() as u32));
        self.wire.queue(&Message::Offer { eager, blocks: offered.collect() });
        let wanted = if eager { vec![true] } else { self.wanted(blocks.len())? };

        let chosen = blocks.iter().zip(&wanted).filter(|(_, wanted)| **wanted);
        let outgoing: Vec<_> = chosen.map(|((_, block), _)| block.clone()).collect();
        if !outgoing.is_empty() {
            self.carrier.send(&mut self.wire, &outgoing)?;
        }
        let outcome = match self.wire.receive()? {
            Message::Outcome(outcome) if outcome.len() == wanted.len() => outcome,
            _ => return Err(TransferError::OUT_OF_TURN),
        };
        let damaged = outcome.iter().filter(|stored| **stored == Stored::Damaged).count();
        self.meter.count(self.transport, |traffic| {
            traffic.sent_blocks += outgoing.len() as u64;
            traffic.sent_bytes +=
                outgoing.iter().map(|block| block.bytes.len() as u64).sum::<u64>();
            traffic.damaged_blocks += damaged as u64;
        });
        Ok(outcome)
    }

    fn wanted(&mut self, offered: usize) -> Result<Vec<bool>, TransferError> {
        match self.wire.receive()? {
            Message::Wanted(wanted) if (1..=offered).contains(&wanted.len()) => Ok(wanted),
            _ => Err(TransferError::OUT_OF_TURN),
        }
    }
}
