//! Receives vLLM's batches of KV events, each once and in order, and says when some are lost.
//!
//! vLLM binds its publisher only to a wildcard address, where anybody could read the tokens of every
//! prompt. So this end binds, on loopback, and vLLM connects. A gap in the numbers is filled from
//! vLLM's replay socket.

use std::{net::SocketAddr, time::Duration};

use tokio::time::timeout;
use zeromq::{
    DealerSocket, Socket, SocketRecv, SocketSend, SubSocket, ZmqError, ZmqMessage, ZmqResult,
};

use super::events::{self, Event};

/// vLLM looks for a request to replay every 100 ms.
const REPLAY_PATIENCE: Duration = Duration::from_secs(2);
const END_OF_REPLAY: u64 = u64::MAX;

/// What a feed passes on.
pub enum News {
    Event(Event),
    /// Some events before the next will never be known.
    Loss,
}

/// The numbers have gone back, so this is another run of vLLM.
pub struct Restarted;

pub struct Feed {
    subscriber: SubSocket,
    replay: SocketAddr,
    next: u64,
    /// The latest number from the publisher. A replay may be ahead of it.
    published: Option<u64>,
}

/// One batch, still encoded.
pub struct Batch {
    number: u64,
    message: ZmqMessage,
}

impl Feed {
    pub async fn bind(address: SocketAddr, replay: SocketAddr) -> ZmqResult<Self> {
        let mut subscriber = SubSocket::new();
        subscriber.subscribe("").await?;
        subscriber.bind(&format!("tcp://{address}")).await?;
        Ok(Self { subscriber, replay, next: 0, published: None })
    }

    /// Expects the numbers of a new run.
    pub fn rewind(&mut self) {
        self.next = 0;
        self.published = None;
    }

    /// The next batch that is published. Dropping the future loses none.
    pub async fn receive(&mut self) -> Batch {
        loop {
            match self.subscriber.recv().await.and_then(Batch::new) {
                Ok(batch) => return batch,
                Err(error) => tracing::debug!(%error, "cannot read from vLLM's publisher"),
            }
        }
    }

    /// Passes on a batch that was received, after any that it shows to be missing.
    pub async fn take(&mut self, batch: Batch, hear: impl Fn(News)) -> Result<(), Restarted> {
        if self.published.replace(batch.number) >= Some(batch.number) {
            return Err(Restarted);
        }
        if batch.number > self.next {
            self.catch_up(&hear).await;
        }
        self.pass_on(batch, &hear);
        Ok(())
    }

    /// Passes on the batches that vLLM has sent since the last one here.
    pub async fn catch_up(&mut self, hear: &impl Fn(News)) {
        match timeout(REPLAY_PATIENCE, self.replay(hear)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!(%error, "cannot replay vLLM's KV events"),
            Err(_) => tracing::warn!(address = %self.replay, "vLLM did not replay its KV events"),
        }
    }

    async fn replay(&mut self, hear: &impl Fn(News)) -> ZmqResult<()> {
        let mut dealer = DealerSocket::new();
        dealer.connect(&format!("tcp://{}", self.replay)).await?;
        let mut request = ZmqMessage::from("");
        request.push_back(self.next.to_be_bytes().to_vec().into());
        dealer.send(request).await?;
        loop {
            match Batch::new(dealer.recv().await?)? {
                Batch { number: END_OF_REPLAY, .. } => return Ok(()),
                batch => self.pass_on(batch, hear),
            }
        }
    }

    fn pass_on(&mut self, batch: Batch, hear: &impl Fn(News)) {
        if batch.number < self.next {
            return;
        }
        if batch.number > self.next {
            hear(News::Loss);
        }
        self.next = batch.number.saturating_add(1);
        match events::decode(batch.message.iter().last().map_or(&[], |payload| payload)) {
            Ok(events) => events.into_iter().map(News::Event).for_each(hear),
            Err(error) => {
                tracing::warn!(%error, "cannot read a batch of vLLM's KV events");
                hear(News::Loss);
            }
        }
    }
}

impl Batch {
    /// The last two frames are the number and the payload. Those before differ between versions.
    fn new(message: ZmqMessage) -> ZmqResult<Self> {
        let frame = message.len().checked_sub(2).and_then(|index| message.get(index));
        let number = frame.and_then(|frame| frame[..].try_into().ok()).map(u64::from_be_bytes);
        Ok(Self { number: number.ok_or(ZmqError::Other("a batch has no number"))?, message })
    }
}
