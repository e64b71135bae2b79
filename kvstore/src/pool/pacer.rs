//! Bounds the rate of writes to disk. Over any stretch of time, the bytes written exceed the bound
//! by at most two bursts and a block.

use std::{
    num::NonZeroU64,
    time::{Duration, Instant},
};

/// How much idle time is saved up, and the most time's worth of bytes in one batch.
const BURST: Duration = Duration::from_millis(50);

pub(super) struct Pacer {
    bytes_per_second: f64,
    paid_until: Instant,
}

impl Pacer {
    pub fn new(bytes_per_second: NonZeroU64, now: Instant) -> Self {
        Self { bytes_per_second: bytes_per_second.get() as f64, paid_until: now }
    }

    pub fn batch_bytes(&self) -> usize {
        (self.bytes_per_second * BURST.as_secs_f64()).ceil() as usize
    }

    /// When the next write may begin, if not now.
    pub fn blocked_until(&self, now: Instant) -> Option<Instant> {
        (self.paid_until > now).then_some(self.paid_until)
    }

    pub fn charge(&mut self, bytes: u64, now: Instant) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        self.paid_until = self.paid_until.max(now.checked_sub(BURST).unwrap_or(now)) + cost;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_buys_one_burst_and_then_writes_go_at_the_rate() {
        let start = Instant::now();
        let mut pacer = Pacer::new(NonZeroU64::new(1_000_000).unwrap(), start);
        let busy_from = start + Duration::from_secs(100);
        let (mut now, mut written) = (busy_from, 0);
        while now < busy_from + Duration::from_secs(10) {
            pacer.charge(10_000, now);
            written += 10_000;
            now = pacer.blocked_until(now).unwrap_or(now);
        }
        assert!((10_040_000..=10_060_000).contains(&written), "{written}");
    }
}
