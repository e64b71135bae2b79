//! Reads and writes another process's pool. A batch is cut into rounds, which run side by side on
//! a few connections.

mod connection;
mod dial;
mod endpoint;
mod traffic;

use std::{fmt, mem, num::NonZeroUsize, sync::Arc, thread, time::Duration};

use endpoint::Endpoint;
use parking_lot::Mutex;
pub use traffic::Traffic;

use super::{
    Cancel, MAX_BLOCK_BYTES, ROUND_BYTES, ROUND_IDS, Secret, Sink, Source, Stored, TransferError,
    Transport,
    carrier::{Incoming, Outgoing},
    round_length,
};
use crate::{BlockId, BlockKey, Checksum};

/// How to reach peers.
#[derive(Clone, Debug)]
pub struct ClientOptions {
    /// Must be the server's.
    pub secret: Option<Secret>,
    /// Insists on one. By default it is the first that works of shared memory, RDMA and TCP.
    pub transport: Option<Transport>,
    /// For each round: 4 MiB, or one block if that is more.
    pub timeout: Duration,
    /// How many connections, each with a thread, one batch may use.
    pub lanes: NonZeroUsize,
}

impl Default for ClientOptions {
    fn default() -> Self {
        const MAX_LANES: NonZeroUsize = NonZeroUsize::new(4).expect("it is not zero");
        let lanes = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN).min(MAX_LANES);
        Self { secret: None, transport: None, timeout: Duration::from_secs(2), lanes }
    }
}

/// What a get left in one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loaded {
    /// The block, checked.
    Hit {
        /// How much of the buffer it fills.
        bytes: usize,
        /// The checksum of those bytes and of the block's id.
        checksum: Checksum,
    },
    /// Nothing, or zeros if a try was cut short: the pool does not have the block.
    Miss,
    /// Nothing: the block is longer than the buffer, or than [`MAX_BLOCK_BYTES`].
    TooLarge {
        /// Its length.
        bytes: usize,
    },
    /// Zeros: the block failed its checksum. Treat it as a miss.
    Damaged,
}

impl Loaded {
    /// Whether the buffer holds the block.
    pub fn is_hit(self) -> bool {
        matches!(self, Self::Hit { .. })
    }
}

/// One server's pool. Any number of threads may use it at once, and clones share its connections.
///
/// ```
/// use hearth_kvstore::transfer::{Client, ClientOptions, Server, ServerOptions};
/// use hearth_kvstore::{Namespace, Part, Pool, PoolConfig};
///
/// let pool = Pool::open(PoolConfig::store(64 << 20))?;
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let server = Server::start(pool, listener, ServerOptions::default())?;
///
/// let client = Client::new(&server.address().to_string(), ClientOptions::default());
/// let key = Namespace::new("model", "layout", "tenant").key(b"first", Part::default());
/// assert!(client.put(&[(key.clone(), &[7; 16384])])?[0].is_readable());
///
/// let mut buffer = [0; 16384];
/// assert!(client.get(&mut [(key.id(), &mut buffer)])?[0].is_hit());
/// assert_eq!(buffer, [7; 16384]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Client {
    endpoint: Arc<Endpoint>,
    cancel: Option<Cancel>,
}

impl Client {
    /// A client of the server at `host:port`. It connects when it is first used, and again when
    /// it must.
    pub fn new(address: &str, options: ClientOptions) -> Self {
        Self { endpoint: Arc::new(Endpoint::new(address, options)), cancel: None }
    }

    /// A clone whose calls `cancel` stops.
    pub fn with_cancel(&self, cancel: &Cancel) -> Self {
        Self { endpoint: self.endpoint.clone(), cancel: Some(cancel.clone()) }
    }

    /// Whether the pool has each block, on any tier.
    pub fn exists(&self, ids: &[BlockId]) -> Result<Vec<bool>, TransferError> {
        let mut found = Vec::with_capacity(ids.len());
        for ids in ids.chunks(ROUND_IDS) {
            found.extend(
                self.endpoint.call(self.cancel.as_ref(), |connection| connection.exists(ids))?,
            );
        }
        Ok(found)
    }

    /// Stores the blocks that the pool lacks. After an error, any of them may have been stored.
    pub fn put(&self, blocks: &[(BlockKey, &[u8])]) -> Result<Vec<Stored>, TransferError> {
        self.put_pieces(blocks.iter().map(|(key, bytes)| (key, Source::whole(bytes))))
    }

    /// As [`put`](Self::put), for blocks that lie in several places each.
    pub fn put_pieces<'a>(
        &self,
        blocks: impl IntoIterator<Item = (&'a BlockKey, Source<'a>)>,
    ) -> Result<Vec<Stored>, TransferError> {
        let blocks = blocks.into_iter().map(|(key, bytes)| {
            (key, Outgoing { id: key.id(), bytes, checksum: None, offset: None })
        });
        self.send(blocks.collect())
    }

    pub(super) fn send(
        &self,
        mut blocks: Vec<(&BlockKey, Outgoing<'_>)>,
    ) -> Result<Vec<Stored>, TransferError> {
        let size = |(_, block): &(&BlockKey, Outgoing<'_>)| block.bytes.len();
        if let Some(bytes) =
            blocks.iter().map(size).find(|size| !(1..=MAX_BLOCK_BYTES).contains(size))
        {
            return Err(TransferError::BlockSize { bytes });
        }
        self.in_rounds(&mut blocks, size, |round| {
            self.endpoint.call(self.cancel.as_ref(), |connection| connection.put(round))
        })
    }

    /// Copies each block to the start of its buffer. After an error, no buffer is to be believed.
    pub fn get(&self, blocks: &mut [(BlockId, &mut [u8])]) -> Result<Vec<Loaded>, TransferError> {
        let whole = blocks.iter_mut().map(|(id, buffer)| (*id, Sink::whole(&mut **buffer)));
        self.get_pieces(&mut whole.collect::<Vec<_>>())
    }

    /// As [`get`](Self::get), for blocks that go to several places each.
    pub fn get_pieces(
        &self,
        blocks: &mut [(BlockId, Sink<'_>)],
    ) -> Result<Vec<Loaded>, TransferError> {
        self.in_rounds(blocks, |(_, buffer)| buffer.len(), |round| self.get_round(round))
    }

    pub(super) fn get_round(
        &self,
        round: &mut [Incoming<'_>],
    ) -> Result<Vec<Loaded>, TransferError> {
        self.endpoint.call(self.cancel.as_ref(), |connection| connection.get(round))
    }

    /// What has moved so far, for each transport that has been tried.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.endpoint.meter.read()
    }

    /// The answers come in the order of `blocks`. The first error stops all lanes.
    fn in_rounds<Block: Send, Answer: Send>(
        &self,
        mut blocks: &mut [Block],
        size: impl Fn(&Block) -> usize,
        run: impl Fn(&mut [Block]) -> Result<Vec<Answer>, TransferError> + Sync,
    ) -> Result<Vec<Answer>, TransferError> {
        let mut rounds = Vec::new();
        while !blocks.is_empty() {
            let length = round_length(blocks.iter().map(&size), ROUND_BYTES);
            let (round, rest) = mem::take(&mut blocks).split_at_mut(length);
            rounds.push((round, Ok(Vec::new())));
            blocks = rest;
        }
        let lanes = self.endpoint.options.lanes.get().min(rounds.len());
        let queue = Mutex::new(rounds.iter_mut());
        let next = || queue.lock().next();
        side_by_side(0..lanes, |_| {
            while let Some((round, answers)) = next() {
                *answers = run(round);
                if answers.is_err() {
                    queue.lock().by_ref().for_each(drop);
                }
            }
        });
        let answers: Result<Vec<_>, _> = rounds.into_iter().map(|(_, answers)| answers).collect();
        Ok(answers?.into_iter().flatten().collect())
    }
}

/// Runs `work` on every lane, the first on this thread. Lanes must take their work from a shared
/// queue: one whose thread does not start leaves its share to the others.
pub(super) fn side_by_side<Lane: Send>(
    lanes: impl IntoIterator<Item = Lane>,
    work: impl Fn(Lane) + Sync,
) {
    let (mut lanes, work) = (lanes.into_iter(), &work);
    let Some(first) = lanes.next() else { return };
    thread::scope(|scope| {
        for lane in lanes {
            let _ =
                thread::Builder::new().name("kv-lane".into()).spawn_scoped(scope, || work(lane));
        }
        work(first);
    });
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Client").field(&self.endpoint.address).finish()
    }
}
