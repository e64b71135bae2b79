//! When a turn tries another worker and when it gives up, as a synchronous state machine.
//!
//! A turn that no worker has run is refused soon, since its client can retry as well as we can. One
//! that has lost its worker waits for another.

use std::time::{Duration, Instant};

use crate::error::Error;

/// Covers a worker that has registered, and that the gateway is about to hear of.
pub const NEW_TURN_PATIENCE: Duration = Duration::from_secs(2);
const LOST_TURN_PATIENCE: Duration = Duration::from_secs(30);

/// A request that crashes its worker must not go on to crash the whole cluster.
const MOST_LOSSES: usize = 3;
/// If this many workers are full or too small, the others will be too.
const MOST_REFUSALS: usize = 3;

#[derive(Default)]
pub struct Retry {
    avoid: Vec<String>,
    last_error: Option<Error>,
    /// A worker has written a token, or was lost while it ran the turn.
    has_begun: bool,
    /// This and the next two fields are reset by each new token.
    losses: usize,
    refusals: usize,
    waiting_since: Option<Instant>,
}

/// How far an attempt got before it failed.
#[derive(Clone, Copy, PartialEq)]
pub enum Reached {
    Call,
    Stream,
}

impl Retry {
    /// The workers that have failed this turn.
    pub fn avoid(&self) -> &[String] {
        &self.avoid
    }

    pub fn is_resuming(&self) -> bool {
        self.has_begun
    }

    pub fn progressed(&mut self) {
        self.has_begun = true;
        self.losses = 0;
        self.refusals = 0;
        self.waiting_since = None;
    }

    /// The worker at `address` failed. `Ok` means that another is to be tried.
    pub fn failed(&mut self, address: &str, reached: Reached, error: Error) -> Result<(), Error> {
        match error {
            Error::Invalid(_) => return Err(error),
            Error::Exhausted(_) if self.has_begun => {}
            Error::Exhausted(_) | Error::TooLong(_) => self.refusals += 1,
            Error::Unavailable(_) if reached == Reached::Stream => {
                self.has_begun = true;
                self.losses += 1;
                self.waiting_since = None;
            }
            _ => {}
        }
        if self.losses == MOST_LOSSES || self.refusals == MOST_REFUSALS {
            return Err(error);
        }
        self.avoid.push(address.to_owned());
        self.last_error = Some(error);
        Ok(())
    }

    /// Nobody is left to try, which `absence` explains. `Ok` means to look again shortly, and then
    /// at all workers: one that failed may have restarted or made room.
    pub fn found_nobody(&mut self, absence: Error, now: Instant) -> Result<(), Error> {
        let error = self.last_error.clone().unwrap_or(absence);
        let patience = match error {
            Error::TooLong(_) => Duration::ZERO,
            _ if self.has_begun => LOST_TURN_PATIENCE,
            Error::Unavailable(_) => NEW_TURN_PATIENCE,
            _ => Duration::ZERO,
        };
        if now - *self.waiting_since.get_or_insert(now) >= patience {
            return Err(error);
        }
        self.avoid.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn down() -> Error {
        Error::Unavailable("down".into())
    }

    fn full() -> Error {
        Error::exhausted("full")
    }

    #[test]
    fn only_a_turn_that_lost_its_worker_waits_long() {
        let start = Instant::now();
        let cases = [(Reached::Call, NEW_TURN_PATIENCE), (Reached::Stream, LOST_TURN_PATIENCE)];
        for (reached, patience) in cases {
            let mut retry = Retry::default();
            retry.failed("a", reached, down()).unwrap();
            assert_eq!(retry.avoid(), ["a"]);
            retry.found_nobody(down(), start).unwrap();
            assert!(retry.avoid().is_empty());
            retry.found_nobody(down(), start + patience - Duration::from_millis(1)).unwrap();
            assert_eq!(retry.found_nobody(down(), start + patience), Err(down()));
        }
    }

    #[test]
    fn an_earlier_wait_does_not_shorten_the_wait_after_a_loss() {
        let (mut retry, start) = (Retry::default(), Instant::now());
        retry.found_nobody(down(), start).unwrap();
        // The worker that then appeared dies late in a long prompt.
        retry.failed("a", Reached::Stream, down()).unwrap();
        retry.found_nobody(down(), start + LOST_TURN_PATIENCE).unwrap();
        assert_eq!(retry.found_nobody(down(), start + 2 * LOST_TURN_PATIENCE), Err(down()));
    }

    #[test]
    fn a_full_cluster_refuses_a_new_turn_at_once_and_keeps_a_running_one() {
        let (mut new, mut running, now) = (Retry::default(), Retry::default(), Instant::now());
        new.failed("a", Reached::Call, full()).unwrap();
        assert_eq!(new.found_nobody(down(), now), Err(full()));

        running.failed("a", Reached::Stream, down()).unwrap();
        for _ in 0..2 * MOST_REFUSALS {
            running.failed("b", Reached::Call, full()).unwrap();
            running.found_nobody(down(), now).unwrap();
        }
    }

    #[test]
    fn a_turn_survives_any_number_of_losses_only_while_it_advances() {
        let mut retry = Retry::default();
        for _ in 0..2 * MOST_LOSSES {
            retry.failed("a", Reached::Stream, down()).unwrap();
            retry.progressed();
        }
        let endings = [(); MOST_LOSSES].map(|()| retry.failed("a", Reached::Stream, down()));
        assert_eq!(endings, [Ok(()), Ok(()), Err(down())]);
    }
}
