//! Admission for the turns that no scheduler has placed.
//!
//! The gateway cannot predict a wait, so it lets only a handful of them wait for their first token
//! on each worker. Otherwise the clients that piled up during a partition would all be queued on
//! the first worker that answers, for minutes.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::Error;

const SEATS_PER_WORKER: usize = 8;
/// Lets a burst through that the worker soon clears.
const PATIENCE: Duration = Duration::from_secs(2);

/// Held until a worker has computed the turn's prompt.
pub type Seat = OwnedSemaphorePermit;

/// By a worker's address, while any turn holds or awaits one of its seats.
#[derive(Default)]
pub struct Seats(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Seats {
    pub async fn take(&self, address: &str) -> Result<Seat, Error> {
        let seat = tokio::time::timeout(PATIENCE, self.of(address).acquire_owned()).await;
        seat.ok().and_then(Result::ok).ok_or_else(|| {
            Error::exhausted(
                "the cluster is overloaded: no scheduler answers, and the worker is busy",
            )
        })
    }

    fn of(&self, address: &str) -> Arc<Semaphore> {
        let mut workers = self.0.lock();
        workers.get(address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let seats = Arc::new(Semaphore::new(SEATS_PER_WORKER));
            workers.retain(|_, seats| seats.strong_count() > 0);
            workers.insert(address.to_owned(), Arc::downgrade(&seats));
            seats
        })
    }
}
