//! The prefixes that are being computed now, and so are in no index yet.
//!
//! Block ids are chained, so two prompts that agree on one id agree on everything before it. A few
//! ids from each prompt therefore tell how much of it another one shares.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use hearth_kvstore::BlockId;

const MOST_FLIGHTS: usize = 512;
/// A shared prefix is found to within this fraction of the blocks in flight.
const MARKS: usize = 32;
/// How long after its predicted end a flight may still be missing from the index.
const GRACE: Duration = Duration::from_secs(1);

struct Flight {
    address: String,
    /// The position of the first block that is computed, and its id.
    start: usize,
    first: BlockId,
    stride: usize,
    /// The id of every `stride`-th block from `start` on.
    marks: Vec<BlockId>,
    lands: Instant,
}

/// The part of a prompt that a worker is computing for another request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shared {
    /// Counted from the start of the prompt.
    pub blocks: usize,
    /// The time until the other request's prompt is done.
    pub seconds: f64,
}

#[derive(Default)]
pub struct Flights {
    /// Oldest first.
    flights: VecDeque<Flight>,
}

impl Flights {
    /// Notes that the worker at `address` will have computed `blocks[start..]` by `lands`.
    pub fn add(&mut self, address: &str, blocks: &[BlockId], start: usize, lands: Instant) {
        let Some(&first) = blocks.get(start) else { return };
        let stride = (blocks.len() - start).div_ceil(MARKS);
        let marks = blocks[start..].iter().step_by(stride).copied().collect();
        if self.flights.len() == MOST_FLIGHTS {
            self.flights.pop_front();
        }
        let address = address.to_owned();
        self.flights.push_back(Flight { address, start, first, stride, marks, lands });
    }

    /// Each worker that is computing some of `blocks`, once for each such flight.
    pub fn sharing<'a>(
        &'a mut self,
        blocks: &'a [BlockId],
        now: Instant,
    ) -> impl Iterator<Item = (&'a str, Shared)> {
        let landed = now.checked_sub(GRACE);
        self.flights.retain(|flight| Some(flight.lands) > landed);
        let sharing = self.flights.iter();
        sharing.filter(|flight| blocks.get(flight.start) == Some(&flight.first)).map(
            move |flight| {
                let own_marks = blocks[flight.start..].iter().step_by(flight.stride);
                let agreed =
                    own_marks.zip(&flight.marks).take_while(|(own, mark)| own == mark).count();
                let shared = Shared {
                    blocks: flight.start + (agreed - 1) * flight.stride + 1,
                    seconds: flight.lands.saturating_duration_since(now).as_secs_f64(),
                };
                (flight.address.as_str(), shared)
            },
        )
    }
}
