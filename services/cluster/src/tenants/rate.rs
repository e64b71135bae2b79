//! A tenant's request rate. A refused request costs nothing, so waiting as told always works.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// How often a tenant may call one gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The sustained rate of requests.
    pub per_minute: NonZeroU32,
    /// How many requests may come at once, after a rest.
    pub burst: NonZeroU32,
}

/// A request that came too soon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverRate {
    /// What the tenant is allowed.
    pub rate: Rate,
    /// How long until the next request is let in.
    pub wait: Duration,
}

/// A token bucket, kept as the time at which it will be full again.
#[derive(Clone, Copy, Default)]
pub struct Meter {
    full_at: Option<Instant>,
}

impl Meter {
    pub fn take(&mut self, rate: Rate, now: Instant) -> Result<(), OverRate> {
        let refill = Duration::from_secs(60) / rate.per_minute.get();
        let missing = self.full_at.map_or(Duration::ZERO, |full_at| full_at.duration_since(now));
        let wait = missing.saturating_sub(refill * (rate.burst.get() - 1));
        if !wait.is_zero() {
            return Err(OverRate { rate, wait });
        }
        self.full_at = Some(now + missing + refill);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn no_stretch_of_time_gets_more_than_its_share_and_the_advised_wait_is_exact(
            per_minute in 1..600_u32,
            burst in 1..8_u32,
            pauses_ms in prop::collection::vec(0..300_u64, 1..60),
        ) {
            let rate =
                Rate { per_minute: per_minute.try_into().unwrap(), burst: burst.try_into().unwrap() };
            let (mut meter, mut now, mut admitted) = (Meter::default(), Instant::now(), Vec::new());
            for pause_ms in pauses_ms {
                now += Duration::from_millis(pause_ms);
                match meter.take(rate, now) {
                    Ok(()) => admitted.push(now),
                    Err(OverRate { wait, .. }) => {
                        prop_assert!(admitted.len() >= burst as usize);
                        let mut patient = meter;
                        let early = now + wait - Duration::from_nanos(1);
                        prop_assert!(patient.take(rate, early).is_err());
                        prop_assert!(patient.take(rate, now + wait).is_ok());
                    }
                }
                for (earlier, since) in admitted.iter().enumerate() {
                    let earned = (now - *since).as_secs_f64() * f64::from(per_minute) / 60.0;
                    let taken = (admitted.len() - earlier) as f64;
                    prop_assert!(taken <= f64::from(burst) + earned + 1e-6);
                }
            }
        }
    }
}
